"""MODEL, wherever a command or a recipe names one: a run, `NAME@champion`, a folder, or a model on the Hub."""

import logging
import os
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import InputError
from ...modeling.hf import base_model
from ...recipes.training import Precision
from ...storage.formats import manifest, pretrained_tokenizer
from ...storage.formats.export import BASE_FOLDER, CARD, is_export
from ...storage.formats.manifest import Manifest
from ...storage.run.folder import Run
from ...storage.workspace import Workspace

if TYPE_CHECKING:
    from ...modeling.inference import TrainedModel

log = logging.getLogger(__name__)

_EXPORT_FILES = [manifest.NAME, CARD, base_model.ADAPTER_CONFIG, "adapter_model.safetensors", "training.*tensors"]
_HUB_FILES = [
    *base_model.BASE_FILES,
    *pretrained_tokenizer.FILES,
    *_EXPORT_FILES,
    *(f"{BASE_FOLDER}/{pattern}" for pattern in base_model.BASE_FILES),
]


def find_model(name: str, workspace: Workspace, folder: Path, key: str, *, weights: bool = True) -> Run | Path:
    """Return the run or the folder that a name stands for. A path starts at `folder`, and `key` is for the messages.

    A Hub model is downloaded; without `weights`, only its configuration and its tokenizer are.
    """
    if "://" in name:
        raise InputError(f"{key}: a model is not named by a URL: give its run's name, and the bucket as the workspace")
    if "/" not in name and (run := workspace.run(name)).exists() and not name.startswith("."):
        return run
    if (path := folder / Path(name).expanduser()).exists():
        owner = Run.at(path.resolve().parent)
        owner.store.fetch(f"{owner.key}/{path.name}")  # a bucket's working copy may hold only the manifest
        if path.name == "export" and owner.exists():
            owner.export_manifest()  # without it, the folder would pass for any transformers model, unchecked
        return path
    if "/" not in name and ("@" in name or workspace.champion(name)):
        return workspace.existing_run(name)  # which says what is wrong

    from ..data.read import hub  # a machine that only trains lacks the data stage's libraries

    patterns = [pattern for pattern in _HUB_FILES if weights or "tensors" not in pattern]
    try:
        return hub.find_or_download(key, name, folder, patterns)
    except InputError as error:
        runs = ", ".join(run.name for run in workspace.runs()) or "none"
        raise InputError(f"{error}. Runs in {workspace.location}: {runs}") from None


def load(
    run: str | os.PathLike[str],
    workspace: str | os.PathLike[str] | None = None,
    *,
    checkpoint: str | int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    base: str | os.PathLike[str] | None = None,
) -> "TrainedModel":
    """Load a run, `NAME@champion`, an export, a transformers folder, or a model on the Hub.

    A finished run gives its export, unless a `checkpoint` is named: `latest`, `best`, or a step. `base` is the folder
    with the base model of exported adapters, if it has moved. The `precision` is by default bf16 on a GPU that has it,
    and else fp32.
    """
    from ...modeling.inference import TrainedModel, placement  # this imports torch

    runs = Workspace(workspace)
    _refuse_a_slip(str(run), runs)
    found = find_model(str(run), runs, Path(), "model")
    if isinstance(found, Run):
        _check_run(found, runs)
        if checkpoint is not None or not found.is_finished():
            which = "latest" if checkpoint is None else str(checkpoint)
            return TrainedModel.from_run(found, which, *placement(device, precision))
        found.export_manifest()
    elif checkpoint is not None:
        raise InputError(f"{run} is no run, so it has no checkpoints to choose from")
    folder = found.fetch_export() if isinstance(found, Run) else found
    if is_export(folder):
        model = TrainedModel.from_export(folder, *placement(device, precision, folder), Path(base) if base else None)
        model.run = found if isinstance(found, Run) else runs.find(model.metadata.run)
        return model
    _require_transformers_model(folder, str(run))
    model = TrainedModel.from_transformers(folder, *placement(device, precision))
    model.metadata.run.name = str(run)
    return model


def _refuse_a_slip(name: str, workspace: Workspace) -> None:
    """Raise an InputError for a name that is nearly a run's, so that a typo is not sent to the Hub."""
    if "/" in name or "@" in name or workspace.run(name).exists() or Path(name).exists() or workspace.champion(name):
        return
    if close := get_close_matches(name, [run.name for run in workspace.runs()]):
        raise InputError(
            f"there is no run called {name!r} in {workspace.location}; did you mean {close[0]}? "
            f"For a model on the Hub, write OWNER/{name}"
        )


def _check_run(run: Run, workspace: Workspace) -> None:
    """Refuse a run that has no weights any more, and warn of one that is not its model's champion."""
    if run.is_declined() and not (run.is_finished() or run.checkpoints.steps()):
        raise InputError(f"{run.name} was declined, and has kept no weights. Use {run.model_name}@champion")
    if (champion := workspace.champion(run.model_name)) and champion.name != run.name:
        log.warning("%s is not the champion. That is %s, or %s@champion", run.name, champion.name, run.model_name)


def _require_transformers_model(folder: Path, name: str) -> None:
    """Raise an InputError that says what a folder is, if it is no whole model or is a damaged export."""
    if (folder / manifest.NAME).exists() and manifest.read(folder, Manifest) is None:
        raise InputError(f"{name}: {manifest.NAME} is damaged")
    if (folder / base_model.ADAPTER_CONFIG).exists():
        raise InputError(f"{name} holds adapters that lmkiln did not make; merge them into their base with peft")
    if not base_model.is_transformers_model(folder):
        raise InputError(f"{name} is neither a run's name nor an export, and has no config.json for transformers")
