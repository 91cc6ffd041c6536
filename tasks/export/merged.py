"""A finished run's model with its adapters merged in. Importing this does not import torch."""

from pathlib import Path

from ...storage.formats.export import is_export
from ...storage.run.folder import Run


def merged_model(run: Run) -> Path:
    """Return its folder. The export's job made one, which is deleted once the model is registered."""
    if not is_export(run.merged_dir):
        from ...modeling.inference import TrainedModel
        from .huggingface import export

        export(TrainedModel.from_export(run.export_dir), run.merged_dir, merge=True)
    return run.merged_dir
