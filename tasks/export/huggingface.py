"""Export to the Hugging Face format: a folder that transformers loads without lmkiln."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import processors
from torch import Tensor

from ...errors import InputError, KilnError
from ...modeling.distributed.parallel_model import DTYPES
from ...modeling.hf import convert
from ...modeling.hf.sharded_base import base_dtype
from ...modeling.inference import TrainedModel
from ...modeling.models.pretrained import HFCausalLM
from ...recipes.fields import JsonDict
from ...recipes.model import Seq2SeqConfig
from ...storage import files
from ...storage.formats import manifest, tokenizer
from ...storage.formats.export import NATIVE, ExportManifest, is_export
from . import model_card

_PROBE_TEXT = "It's a test:  naïve x² = 3.14, مرحبا\n\n    return 你好"
_LOGIT_TOLERANCE = 1e-4  # relative to the largest logit
_ADAPTER_ARCHITECTURE = "PeftModelForCausalLM"
_GENERATION_CONFIG = "generation_config.json"


def export(model: TrainedModel, folder: Path, *, merge: bool = False, dtype: str | None = None) -> None:
    """Write the weights, the tokenizer and a model card. `merge` adds LoRA adapters into the base's weights.

    The folder appears only after it has been reloaded, and has given the same token ids and logits as the model.
    With a `dtype`, the model's own weights are rounded to it, unless they are merged first.
    """
    _require_replaceable(folder)
    metadata = model.metadata
    if not metadata.run.uid:
        raise InputError(f"{metadata.run.name} is a transformers folder already")
    if merge and not metadata.has_adapters:
        raise InputError(f"--merge: {metadata.run.name} has no adapters")
    module = model.parallel.model
    if dtype and not merge:  # round the model itself, so that the export can be compared with it
        _cast(_exported_parameters(model), DTYPES[dtype])
        _cast(_exported_parameters(model), torch.float32)
    expected = model.logits(*_probe_inputs(model))
    with files.atomic_dir(folder) as staging_dir:
        counts = module.parameter_counts()
        if merge:
            architecture, counts.total, expected = _save_merged(model, staging_dir, expected, dtype)
        else:
            architecture = _save_weights(model, staging_dir, DTYPES[dtype or "fp32"])
        generation = _special_token_ids(model) | model.objective.export_settings().generation
        files.write_json(staging_dir / _GENERATION_CONFIG, generation)
        _save_tokenizer(model, staging_dir)
        is_full_pretrained = isinstance(module, HFCausalLM) and architecture != _ADAPTER_ARCHITECTURE
        exported = _new_manifest(metadata, architecture, is_full_pretrained)
        card = model_card.heading(exported, counts.total, counts.trainable)
        if model.run:
            card += model_card.record(model.run, metadata, final=folder == model.run.export_path)
        else:  # the model was loaded from an export
            card += model_card.record_in(model.tokenizer_dir)
        files.write_text(staging_dir / model_card.NAME, card)
        for weights_file in staging_dir.glob("*.safetensors"):  # safetensors makes them private to their owner
            weights_file.chmod((staging_dir / _GENERATION_CONFIG).stat().st_mode)
        manifest.write(staging_dir, exported)
        manifest.amend(staging_dir, logit_difference=_check_reloaded(model, staging_dir, architecture, expected))


def _special_token_ids(model: TrainedModel) -> JsonDict:
    own = model.tokenizer
    ids = {"bos_token_id": own.bos, "eos_token_id": own.eos, "pad_token_id": own.pad}
    return {**ids, **model.objective.export_settings().token_ids}


def _exported_parameters(model: TrainedModel) -> list[Tensor]:
    """Return the adapters of a model that has some, and else all its parameters."""
    return [p for p in model.parallel.model.parameters() if p.requires_grad or not model.metadata.has_adapters]


def _new_manifest(metadata: ExportManifest, architecture: str, is_full_pretrained: bool) -> ExportManifest:
    """Return the new folder's manifest. `metadata` may be another export's, whose files must not be copied.

    A pretrained model that is saved in full has no adapters and no quantisation any more.
    """
    return ExportManifest(
        run=metadata.run,
        task=metadata.task,
        model=metadata.model | ({"lora": None, "quantize": None} if is_full_pretrained else {}),
        start_token=metadata.start_token,
        beam=metadata.beam,
        base=metadata.base,
        architecture=architecture,
    )


def require_fits_fp16(weight: Tensor) -> None:
    if weight.half().isinf().any():
        raise InputError("--dtype: some weights are too large for fp16; take bf16")


def _cast(parameters: Iterable[Tensor], dtype: torch.dtype) -> None:
    """Change the parameters' type in place. A module's `to` would round its rotary frequencies too."""
    for parameter in parameters:
        parameter.data = parameter.data.to(dtype)
        if dtype == torch.float16:
            require_fits_fp16(parameter)


@torch.no_grad()
def _save_merged(model: TrainedModel, folder: Path, expected: Tensor, dtype: str | None) -> tuple[str, int, Tensor]:
    """Save the base with the adapters added in; by default in the precision in which the base is stored.

    Return its class's name, its number of parameters, and the logits (T, V) that the rounded weights give.
    """
    module = model.parallel.model
    assert isinstance(module, HFCausalLM) and model.base_dir is not None
    merged = module.merge_adapters(model.base_dir).eval()
    tokens, _ = _probe_inputs(model)
    _require_close(model, expected, merged(torch.tensor([tokens])).logits[0])
    _cast(merged.parameters(), DTYPES[dtype] if dtype else base_dtype(model.base_dir))
    merged.save_pretrained(folder)
    _cast(merged.parameters(), torch.float32)
    return type(merged).__name__, merged.num_parameters(), merged(torch.tensor([tokens])).logits[0]


def _save_weights(model: TrainedModel, folder: Path, dtype: torch.dtype) -> str:
    """Save the model's adapters, or else all its weights. Return the name of the class that loads them."""
    module = model.parallel.model
    if not isinstance(module, HFCausalLM):
        convert.save(folder, module, _special_token_ids(model), dtype)
        return convert.architecture(model.config)
    _cast(_exported_parameters(model), dtype)
    if module.config.lora:
        base = model.metadata.base
        assert base is not None
        lora_config = module.inner.peft_config["default"]
        lora_config.base_model_name_or_path = base.name
        lora_config.revision = base.commit
        module.inner.save_pretrained(folder, save_embedding_layers=False)
    else:
        module.inner.save_pretrained(folder)
    _cast(_exported_parameters(model), torch.float32)
    return _ADAPTER_ARCHITECTURE if module.config.lora else type(module.inner).__name__


def _require_replaceable(folder: Path) -> None:
    """Raise an InputError unless the folder is new, is empty, or holds nothing but an earlier export."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; give a new or empty folder")
    if folder.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise InputError(f"{folder} holds the working directory, and an export replaces its folder; give another")
    exported_names = {manifest.NAME, *manifest.require(folder, ExportManifest).files} if is_export(folder) else set()
    if other_names := sorted(path.name for path in folder.glob("*") if path.name not in exported_names):
        raise InputError(f"{folder} already holds {other_names[0]}; give a new or empty folder")


def _save_tokenizer(model: TrainedModel, folder: Path) -> None:
    """Save the tokenizer, with a post-processor that adds just the special tokens that training put around a text."""
    backend = tokenizer.TextTokenizer(model.tokenizer_dir).backend  # a copy, so that the model's stays as it is
    settings = model.objective.export_settings()
    prefix = [(backend.id_to_token(token_id), token_id) for token_id in settings.prefix_ids]
    suffix = [(backend.id_to_token(token_id), token_id) for token_id in settings.suffix_ids]
    template = [*(token for token, _ in prefix), "$A", *(token for token, _ in suffix)]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=prefix + suffix)
    backend.save(str(folder / tokenizer.MODEL_FILE))
    shutil.copyfile(model.tokenizer_dir / tokenizer.CONFIG_FILE, folder / tokenizer.CONFIG_FILE)


def _probe_inputs(model: TrainedModel) -> tuple[list[int], list[int] | None]:
    """Return the fixed random ids on which an export must give the model's logits, and those for an encoder."""
    rng = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.tokenizer.vocab_size, (min(model.config.context, 256),), generator=rng).tolist()
    return tokens, tokens[::-1] if isinstance(model.config, Seq2SeqConfig) else None


@torch.no_grad()
def _check_reloaded(model: TrainedModel, folder: Path, architecture: str, expected: Tensor) -> float:
    """Reload the export, and return how far its logits are from `expected`. Raise if they or its token ids differ."""
    tokens, source = _probe_inputs(model)
    if architecture in (NATIVE, _ADAPTER_ARCHITECTURE):
        reloaded = TrainedModel.from_export(folder, base=model.base_dir)
        return _require_close(model, expected, reloaded.logits(tokens))
    import transformers

    settings = model.objective.export_settings()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(_PROBE_TEXT)["input_ids"]
    if ids != settings.prefix_ids + model.encode(_PROBE_TEXT) + settings.suffix_ids:
        raise KilnError("transformers gives other ids than lmkiln for the exported tokenizer")

    transformers.logging.disable_progress_bar()
    auto_class: Any = transformers.AutoModelForSeq2SeqLM if source else transformers.AutoModelForCausalLM
    theirs = auto_class.from_pretrained(folder, dtype=torch.float32)
    if source:
        output = theirs(input_ids=torch.tensor([source]), decoder_input_ids=torch.tensor([tokens]))
    else:
        output = theirs(input_ids=torch.tensor([tokens]))
    return _require_close(model, expected, output.logits[0])


def _require_close(model: TrainedModel, expected: Tensor, actual: Tensor) -> float:
    """Return the difference between two sets of logits (T, V). Raise if it is more than rounding explains."""
    differences = (expected - actual).abs().amax(-1)  # (T,)
    # Rounding can tip a router's choice between two experts that are all but level, so an MoE gets the median.
    difference = float(differences.median() if getattr(model.config, "moe", None) else differences.max())
    if not difference <= _LOGIT_TOLERANCE * max(1.0, float(expected.abs().max())):  # NaN fails too
        raise KilnError(f"the export's logits differ from the model's by {difference:.2g}")
    return difference
