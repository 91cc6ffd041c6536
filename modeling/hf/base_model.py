"""The folder of a pretrained base model: what it holds, and how to find it again. This imports no torch."""

from collections import Counter
from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path

from safetensors import safe_open

from ...errors import InputError
from ...storage import files
from ...storage.formats import tokenizer
from ...storage.formats.export import BASE_FOLDER, BaseModelRef
from ...storage.formats.interface import GENERATION_FILE
from ...storage.run.folder import Run

ADAPTER_CONFIG = "adapter_config.json"
"""The file that marks a folder as peft's adapters."""
WEIGHTS = "model*.safetensors"
BASE_FILES = ["config.json", GENERATION_FILE, *tokenizer.FILES, WEIGHTS, "model.safetensors.index.json"]
"""Glob patterns of the files that loading a pretrained model needs."""


def is_transformers_model(folder: Path) -> bool:
    return (folder / "config.json").is_file()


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


def files_of(folder: Path) -> list[Path]:
    """Return those of a pretrained model's files that loading it needs."""
    return [path for pattern in BASE_FILES for path in folder.glob(pattern)]


def _places_of_base(export_dir: Path, base: BaseModelRef) -> Iterator[Path]:
    """Yield the folder inside the export, its run's copy, and the original."""
    yield export_dir / BASE_FOLDER
    yield Run.at(export_dir.resolve().parent).fetch_init_model()
    yield Path(base.name)


def find_base(export_dir: Path, base: BaseModelRef, given: Path | None) -> Path:
    """Return the folder of exported adapters' base: the `given` one, one at hand, or a Hub download.

    Its weights are verified, since adapters mean nothing on other weights of the same shape.
    """
    folder = given or next(filter(Path.is_dir, _places_of_base(export_dir, base)), None)
    if folder is None and base.commit:
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(base.name, revision=base.commit, allow_patterns=BASE_FILES))
    if folder is None:
        raise InputError(f"these adapters need their base, which is not at {base.name}; give its folder with --base")
    if fingerprint(folder) != base.fingerprint:
        raise InputError(f"{folder} is not the base that the adapters in {export_dir} were trained on, {base.name}")
    return folder
