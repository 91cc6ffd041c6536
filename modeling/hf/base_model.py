"""The folder of a pretrained base model: what it holds, and how to find it again. This imports no torch."""

from collections import Counter
from collections.abc import Callable
from math import prod
from pathlib import Path

from safetensors import safe_open

from ...errors import InputError
from ...storage import files
from ...storage.formats.export import BaseModelRef
from ...storage.run.folder import Run

ADAPTER_CONFIG = "adapter_config.json"
"""The file that marks a folder as peft's adapters."""
WEIGHTS = "model*.safetensors"
BASE_FILES = ["config.json", "generation_config.json", "tokenizer.json", WEIGHTS, "model.safetensors.index.json"]
"""Glob patterns of the files that loading a pretrained model needs."""


def is_transformers_model(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def max_positions(folder: Path) -> int | None:
    """Return the longest sequence that the model takes, if its configuration says."""
    config = files.read_json(folder / "config.json", {})
    config = config.get("text_config") or config
    return config.get("max_position_embeddings") or config.get("n_positions") or None


def stored_dtype(folder: Path) -> str:
    """Return safetensors' name, such as `BF16`, of the type in which most of the weights are stored."""
    sizes: Counter[str] = Counter()
    for path in folder.glob(WEIGHTS):
        with safe_open(path, framework="numpy") as file:
            for tensor in map(file.get_slice, file.keys()):
                sizes[tensor.get_dtype()] += prod(tensor.get_shape())
    return sizes.most_common(1)[0][0]


def fingerprint(folder: Path, sha256: Callable[[Path], str] = files.sha256) -> str:
    """Return a hash of a pretrained model's weights."""
    return files.digest([sha256(path) for path in sorted(folder.glob(WEIGHTS))])


def find_base(export_dir: Path, base: BaseModelRef, given: Path | None) -> Path:
    """Return the folder of exported adapters' base: the `given` one, the run's copy, the original, or a Hub download.

    Its weights are verified, since adapters mean nothing on other weights of the same shape.
    """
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
