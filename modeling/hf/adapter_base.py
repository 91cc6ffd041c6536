"""Finding the base model of exported LoRA adapters. They mean nothing on other weights, however alike in shape."""

from pathlib import Path

from ...errors import InputError
from ...storage import files
from ...storage.formats.export import BaseModelRef
from ...storage.run.folder import Run

ADAPTER_CONFIG = "adapter_config.json"
"""The file that marks a folder as peft's adapters."""
BASE_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "model*.safetensors",
    "model.safetensors.index.json",
]
"""Glob patterns of the files that loading a pretrained model needs."""


def fingerprint(folder: Path) -> str:
    """Return a hash of a pretrained model's weights."""
    return files.digest([files.sha256(path) for path in sorted(folder.glob("model*.safetensors"))])


def find_base(export_dir: Path, base: BaseModelRef, given: Path | None) -> Path:
    """Return the verified folder of the base: the `given` one, the run's copy, the original, or a Hub download."""
    candidates = (Run.at(export_dir.resolve().parent).fetch_init_model(), Path(base.name))
    folder = given or next(filter(Path.is_dir, candidates), None)
    if folder is None and base.commit:
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(base.name, revision=base.commit, allow_patterns=BASE_FILES))
    if folder is None:
        raise InputError(f"the base of these adapters is no longer at {base.name}; give its folder with --base")
    if fingerprint(folder) != base.fingerprint:
        raise InputError(f"{folder} is not the base that the adapters in {export_dir} were trained on, {base.name}")
    return folder
