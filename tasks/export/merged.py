"""A finished run's model with its adapters merged in. Importing this does not import torch."""

from pathlib import Path

from ...storage.formats.export import is_export
from ...storage.run.folder import Run


def merged_model(run: Run) -> Path:
    """Return its folder. The export's job made one, which is deleted once the model is registered."""
    if not is_export(run.fetch_merged()):
        from ...modeling.inference import TrainedModel
        from .huggingface import export

        export(TrainedModel.from_export(run.fetch_export()), run.fetch_merged(), merge=True)
    return run.fetch_merged()
