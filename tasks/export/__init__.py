"""A trained model as files that other tools load. Importing this package does not import torch."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...storage.workspace import Workspace


@contextmanager
def merged_model(adapters_dir: Path, workspace: Workspace) -> Iterator[Path]:
    """Yield a temporary folder with exported adapters merged into their base, for a run to start from."""
    from ...modeling.inference import TrainedModel
    from .huggingface import export

    (workspace.root / "bases").mkdir(parents=True, exist_ok=True)
    # It is hidden, so that a bucket never gets it, and `gc` clears it after a kill.
    with tempfile.TemporaryDirectory(dir=workspace.root / "bases", prefix=".merged-") as scratch:
        model = TrainedModel.from_export(adapters_dir)
        model.run = workspace.find(model.metadata.run)
        export(model, Path(scratch, "model"), merge=True)
        del model
        yield Path(scratch, "model")
