"""A trained model as a folder that other tools load. Importing this package does not import torch."""

from pathlib import Path

from ...storage.formats.export import is_export
from ...storage.run.folder import Run


def merged_model(run: Run) -> Path:
    """Return the folder of a finished run's model with its adapters merged in, for another run to start from."""
    folder = run.fetch_merged()
    if not is_export(folder):
        from ...modeling.inference import TrainedModel
        from .huggingface import export

        export(TrainedModel.from_export(run.fetch_export()), folder, merge=True)
    return folder
