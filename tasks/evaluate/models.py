"""The models that `eval` and `compare` name, and the runs that they come from."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...modeling.hf import adapter_base
from ...modeling.inference import TrainedModel, load
from ...recipes.tasks import TASKS
from ...storage.formats import pretrained_tokenizer
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..data.read import hub


def locate_model(name: str, workspace: Workspace) -> str:
    """Return what `load` takes for a run, a folder or a Hub name. The last is downloaded."""
    runs = [run.name for run in workspace.runs()]
    # A slip in a run's name is not sent to the Hub.
    is_own = "/" not in name and (get_close_matches(name, runs) or "@" in name)
    if is_own or "://" in name or Path(name).exists():
        return name
    try:
        return str(hub.find_or_download("model", name, Path(), [*adapter_base.BASE_FILES, *pretrained_tokenizer.FILES]))
    except InputError as error:
        raise InputError(f"{error}. Runs in {workspace.location}: {', '.join(runs) or 'none'}") from None


def load_model(name: str, workspace: Workspace, **options: Any) -> TrainedModel:
    """Load a run, a folder or a model of the Hub. The options are those of `load`."""
    model = load(locate_model(name, workspace), workspace.location, **options)
    if not model.metadata.run.uid:
        model.metadata.run.name = name
    return model


def run_of(uid: str, workspace: Workspace) -> Run | None:
    """Return the run with this id, if it is in the workspace."""
    return next((run for run in workspace.runs() if run.manifest.uid == uid), None) if uid else None


def plain_text_task() -> str:
    """Return the task under which any causal model scores documents."""
    return next(name for name, spec in TASKS.items() if "text" in spec.keys)
