"""Export to the Hugging Face format: a folder that transformers loads without lmkiln."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError, KilnError
from ...modeling.chat.rendering import TEMPLATE_DAY
from ...modeling.distributed.parallel_model import DTYPES
from ...modeling.hf import base_model, convert
from ...modeling.hf.sharded_base import base_dtype
from ...modeling.inference import TrainedModel, read_prompt
from ...modeling.models.pretrained import HFCausalLM
from ...modeling.objectives.causal import CausalObjective
from ...storage import files
from ...storage.formats import manifest
from ...storage.formats.export import BASE_FOLDER, CARD, NATIVE, ExportManifest, Fidelity, is_export
from ...storage.formats.interface import GENERATION_FILE, text_config
from . import model_card
from .fidelity import FidelityCheck
from .usage import Usage

log = logging.getLogger(__name__)

_ADAPTER_ARCHITECTURE = "PeftModelForCausalLM"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def export(
    model: TrainedModel,
    folder: Path,
    *,
    merge: bool = False,
    dtype: str | None = None,
    check: FidelityCheck | None = None,
) -> ExportManifest:
    """Write the weights, the tokenizer and a model card. `merge` adds LoRA adapters into the base's weights.

    The folder appears only after it has been loaded as its users will load it, and compared with the model.
    """
    _require_replaceable(folder)
    if merge and not model.metadata.has_adapters:
        raise InputError(f"--merge: {model.metadata.run.name} has no adapters")
    check = check or FidelityCheck(model)
    with files.atomic_dir(folder) as staging_dir:
        writer = _Writer(model, staging_dir, folder, merge=merge)
        fidelity = check.narrowest([dtype] if dtype else _default_dtypes(model, merge), partial(writer.attempt, check))
        return writer.finish(fidelity)


def _default_dtypes(model: TrainedModel, merge: bool) -> list[str]:
    """Return the types to try, the narrowest first. Trained weights are fp32, and a base has a type of its own."""
    if model.base_dir and (merge or not model.metadata.run.uid):
        return list(dict.fromkeys([_DTYPE_NAMES[base_dtype(model.base_dir)], "fp32"]))
    return ["fp32"]


def _require_replaceable(folder: Path) -> None:
    """Raise an InputError unless the folder is new, is empty, or holds nothing but an earlier export."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; give a new or empty folder")
    if folder.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise InputError(f"{folder} holds the working directory, and an export replaces its folder; give another")
    exported_names = {manifest.NAME, *manifest.require(folder, ExportManifest).files} if is_export(folder) else set()
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path != folder / BASE_FOLDER)
    if other_name := next((name for name in names if name not in exported_names), None):
        raise InputError(f"{folder} already holds {other_name}; give a new or empty folder")


def files_in(folder: Path) -> dict[str, Path]:
    """Return an export's files, by their names inside it."""
    return {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}


def require_fits_fp16(weight: Tensor) -> None:
    if weight.half().isinf().any():
        raise InputError("--dtype: some weights are too large for fp16; take bf16")


@contextmanager
def _rounded(parameters: Iterable[Tensor], dtype: torch.dtype) -> Iterator[None]:
    """Give the parameters another type for a while. A module's `to` would round its rotary frequencies too."""
    originals = [(parameter, parameter.data) for parameter in parameters]
    try:
        for parameter, values in originals:
            if dtype == torch.float16:
                require_fits_fp16(values)
            parameter.data = values.to(dtype)
        yield
    finally:
        for parameter, values in originals:
            parameter.data = values


def transformers_logits(model: Any, tokens: list[int], source: list[int] | None) -> Tensor:
    """Return the logits (T, V) of a model that transformers has loaded."""
    rows = {"input_ids": tokens} if source is None else {"input_ids": source, "decoder_input_ids": tokens}
    logits: Tensor = model(**{name: torch.tensor([row], device=model.device) for name, row in rows.items()}).logits
    return logits[0]


class _Writer:
    """Fills the staging folder of one export."""

    def __init__(self, model: TrainedModel, staging_dir: Path, folder: Path, *, merge: bool) -> None:
        self._model = model
        self._staging_dir = staging_dir
        self._merge = merge
        self._counts = model.parallel.model.parameter_counts()
        metadata = model.metadata
        self._is_runs_own = model.run is not None and folder == model.run.export_path
        base = metadata.base
        if base and model.run and (earlier := model.run.manifest.after):  # format 1 does not say so of the base
            base = base.model_copy(update={"run": earlier.name})
        # A base that a run made exists nowhere but in its workspace, so it goes along.
        needs_base = metadata.has_adapters and not (merge or self._is_runs_own)
        self._has_base = bool(needs_base and base and base.run and not base.commit)
        if base and self._has_base:
            base = base.model_copy(update={"name": str(folder / BASE_FOLDER)})
        self._metadata = ExportManifest(
            run=metadata.run.model_copy(update={"name": Path(metadata.run.name).name}),  # a folder's may be its path
            task=metadata.task,
            model=metadata.model | ({"lora": None, "quantize": None} if merge else {}),
            start_token=metadata.start_token,
            beam=metadata.beam,
            base=base,
            system_prompt=metadata.system_prompt,
        )

    @property
    def _usage(self) -> Usage:
        module = self._model.parallel.model
        grown_rows = None
        if self._metadata.has_adapters and self._model.base_dir:
            assert isinstance(module, HFCausalLM)
            base_rows = text_config(self._model.base_dir).get("vocab_size", 0)
            grown_rows = module.new_tokens.ids.stop if module.new_tokens.ids.stop > base_rows else None
        return Usage(self._metadata, self._model.interface, self._has_base, grown_rows)

    def attempt(self, check: FidelityCheck, dtype: str) -> Fidelity:
        """Write the model in this type, and load it again: as its card says, and as lmkiln and the registry do."""
        model = self._model
        folder = self._staging_dir
        for path in folder.iterdir():
            files.remove(path)
        self._metadata.architecture = self._save_weights(DTYPES[dtype])
        model.interface.write(model.tokenizer_dir, folder)
        manifest.write(folder, self._metadata)

        def as_lmkiln_does() -> Any:
            return TrainedModel.from_export(folder, base=model.base_dir).logits

        def as_the_card_says() -> Any:
            tokenizer, theirs = self._usage.load(folder, model.base_dir)
            self._require_same_tokens(tokenizer, theirs, check.texts)
            return partial(transformers_logits, theirs)

        ways = [as_lmkiln_does] if self._metadata.architecture == NATIVE else [as_the_card_says, as_lmkiln_does]
        return check.measure(dtype, (load() for load in ways))

    def finish(self, fidelity: Fidelity) -> ExportManifest:
        """Add the card, any base that goes along, and the manifest."""
        model = self._model
        folder = self._staging_dir
        self._metadata.fidelity = fidelity
        base = self._metadata.base
        if self._has_base and model.base_dir:
            (folder / BASE_FOLDER).mkdir()
            for path in base_model.files_of(model.base_dir):
                shutil.copyfile(path, folder / BASE_FOLDER / path.name)
        elif base and self._metadata.has_adapters and not (base.commit or self._is_runs_own):
            log.warning("the adapters need their base, %s, wherever they go; --merge writes a whole model", base.name)
        final = self._is_runs_own or bool(model.metadata.architecture)
        files.write_text(folder / CARD, model_card.for_transformers(model, self._usage, self._counts, final=final))
        for weights_file in folder.glob("*tensors"):  # safetensors makes them private to their owner
            weights_file.chmod((folder / GENERATION_FILE).stat().st_mode)
        (folder / manifest.NAME).unlink()
        self._metadata.files = {name: manifest.file_entry(path) for name, path in files_in(folder).items()}
        manifest.write(folder, self._metadata)
        return self._metadata

    def _save_weights(self, dtype: torch.dtype) -> str:
        """Save the adapters, or else all the weights. Return the name of the class that loads them."""
        model = self._model
        module = model.parallel.model
        if not isinstance(module, HFCausalLM):
            own = model.tokenizer
            token_ids = {"bos_token_id": own.bos, "eos_token_id": own.eos, "pad_token_id": own.pad}
            token_ids |= {key: value for key, value in model.interface.generation.items() if key.endswith("_token_id")}
            with _rounded(module.parameters(), dtype):
                convert.save(self._staging_dir, module, token_ids, dtype)
            return convert.architecture(model.config)
        if base := self._metadata.base if self._metadata.has_adapters else None:
            lora_config = module.inner.peft_config["default"]
            lora_config.base_model_name_or_path = base.name
            lora_config.revision = base.commit
            with _rounded((parameter for parameter in module.parameters() if parameter.requires_grad), dtype):
                module.inner.save_pretrained(self._staging_dir, save_embedding_layers=False)
            return _ADAPTER_ARCHITECTURE
        assert model.base_dir is not None
        whole = module.merge_adapters(model.base_dir) if self._merge else module.inner
        self._counts.total = whole.num_parameters()
        whole.generation_config = type(whole.generation_config)()  # transformers loads some that it will not save
        with _rounded(whole.parameters(), dtype):
            whole.save_pretrained(self._staging_dir)
        return type(whole).__name__

    def _require_same_tokens(self, tokenizer: Any, theirs: Any, texts: list[str]) -> None:
        """Raise unless transformers gives lmkiln's ids for the texts and the card's conversation, and stops alike."""
        model = self._model
        interface = model.interface
        for text in texts:
            spells_a_special_token = any(token in text for token in model.tokenizer.special_spellings)
            expected = interface.prefix_ids + model.encode(text) + interface.suffix_ids
            if not spells_a_special_token and tokenizer(text, verbose=False)["input_ids"] != expected:
                raise KilnError(f"transformers gives other ids than lmkiln for the text {text[:60]!r}")
        if (turns := self._usage.turns) and isinstance(model.objective, CausalObjective):
            options = {"add_generation_prompt": True, "return_dict": False, "strftime_now": TEMPLATE_DAY.strftime}
            spells_a_special_token = any(token in str(turns) for token in model.tokenizer.special_spellings)
            expected = model.objective.encode_prompt(read_prompt(turns, None))
            if not spells_a_special_token and tokenizer.apply_chat_template(turns, **options) != expected:
                raise KilnError("transformers gives other ids than lmkiln for a conversation")
        if torch.tensor(theirs.generation_config.eos_token_id).flatten().tolist() != interface.stop_ids:
            raise KilnError("transformers would stop at other tokens than lmkiln")
