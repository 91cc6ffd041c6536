"""A model as a folder that transformers loads by itself."""

import shutil
from pathlib import Path

import torch
from tokenizers import processors

from ..errors import InputError, KilnError
from ..modeling import stock
from ..modeling.trained import TrainedModel, is_export
from ..storage import files, manifest, tokenizer

_PROBE = "It's a test:  naïve x² = 3.14, <eos> مرحبا\n\n    return 你好"
_TOLERANCE = 1e-4


def export(model: TrainedModel, folder: Path) -> None:
    """The folder appears only after transformers has reloaded it and given the same ids and logits."""
    _require_replaceable(folder)
    with files.built_aside(folder) as aside:
        stock.save(aside, model.replica.model, model.codec)
        _save_tokenizer(model, aside)
        difference = _compare(model, aside)
        about = {"kind": "export", "run": model.facts, "model": model.spec.model_dump(), "start_token": model.start}
        manifest.write(aside, about | {"architecture": stock.architecture(model.spec), "logit_difference": difference})


def _require_replaceable(folder: Path) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file; give a new or empty folder")
    if folder.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise InputError(f"{folder} holds the working directory, and an export replaces its folder; give another")
    ours = {manifest.NAME, *manifest.require(folder)["files"]} if is_export(folder) else set()
    if others := sorted(path.name for path in folder.glob("*") if path.name not in ours):
        raise InputError(f"{folder} already holds {others[0]}; give a new or empty folder")


def _save_tokenizer(model: TrainedModel, folder: Path) -> None:
    """It adds what training put before a document, and nothing else."""
    codec = tokenizer.TextCodec(model.tokenizer_folder)
    opening = [(codec.specials["bos"], model.start)] if model.opens_with_bos else []
    codec.engine.post_processor = processors.TemplateProcessing(
        [*(token for token, _ in opening), "$A"], special_tokens=opening
    )
    codec.engine.save(str(folder / tokenizer.FILES[0]))
    shutil.copyfile(model.tokenizer_folder / tokenizer.FILES[1], folder / tokenizer.FILES[1])


def _compare(model: TrainedModel, folder: Path) -> float:
    import transformers

    transformers.logging.disable_progress_bar()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(_PROBE)["input_ids"]
    if ids != [model.start] * model.opens_with_bos + model.encode(_PROBE):
        raise KilnError("transformers gives other ids than lmkiln for the exported tokenizer")
    tokens = torch.randint(
        model.codec.size, (1, min(model.spec.context, 256)), generator=torch.Generator().manual_seed(0)
    )
    ours = model.logits(tokens[0].tolist())
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits[0]
    difference = float((ours - theirs).abs().max())
    if not difference <= _TOLERANCE * max(1.0, float(ours.abs().max())):
        raise KilnError(f"the export's logits in transformers differ from the model's by {difference:.2g}")
    return difference
