"""A trained model as files that other tools load. Importing this package does not import torch."""

from pathlib import Path

from ...storage import files
from ...storage.formats import manifest
from ...storage.formats.export import is_export
from ...storage.workspace import Workspace

_MERGED = ".merged-"  # hidden, so that a bucket never gets it, and `gc` clears what no run has taken


def merged_model(adapters_dir: Path, workspace: Workspace) -> Path:
    """Return the folder of exported adapters merged into their base, for a run to start from."""
    folder = workspace.root / "bases" / f"{_MERGED}{files.sha256(adapters_dir / manifest.NAME)[:16]}"
    if not is_export(folder):
        from ...modeling.inference import TrainedModel
        from .huggingface import export

        model = TrainedModel.from_export(adapters_dir)
        model.run = workspace.find(model.metadata.run)
        export(model, folder, merge=True)
    return folder


def is_merged_model(folder: Path, workspace: Workspace) -> bool:
    """Whether `merged_model` made this folder."""
    return folder.parent == workspace.root / "bases" and folder.name.startswith(_MERGED)
