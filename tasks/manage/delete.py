"""`lmkiln delete`: removing a run's folder, unless something still needs it."""

from collections import Counter
from pathlib import Path

from ...errors import InputError
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..launch import slurm
from .gc import GcItem, GcReport, is_in_use


def _need_of(run: Run, other: Run, workspace: Workspace) -> str | None:
    """Say how another run needs this one, if it does. A finished fork or refresh has copies of what it took."""
    pinned = other.manifest
    if (
        pinned.base
        and Path(pinned.base.name).parts[-4:] == run.export_path.resolve().parts[-4:]  # working copies lie anywhere
        and other.has_adapters()
    ):
        return f"the adapters of {other.name} name its export as their base"
    champion = None if run.manifest.stage else workspace.champion(run.model_name)  # no refresh starts from a stage
    if other.model_name == run.model_name and champion and champion.name == run.name:
        return f"it is the champion of {run.model_name}, so it can go only after that model's other runs"
    starts_from_it = (pinned.parent and pinned.parent.uid == run.manifest.uid) or pinned.champion == run.name
    if (starts_from_it or other.recipe().model.init_from == run.name) and not other.is_finished():
        return f"{other.name} starts from it, and has not finished"
    return None


def delete_run(run: Run, workspace: Workspace, *, delete: bool) -> GcReport:
    """List what a run's folder holds and, with `delete`, delete it. A live or needed run is an InputError."""
    if is_in_use(run) or slurm.queued_job(run):
        raise InputError(f"{run.name} is running; `lmkiln stop` it first")
    for other in workspace.runs():
        if other.name != run.name and (need := _need_of(run, other, workspace)):
            raise InputError(f"{run.name} is still needed: {need}")
    sizes = Counter(dict.fromkeys(workspace.store.list(run.key, "[!.]*"), 0))
    for name, size in workspace.store.sizes(run.key).items():
        if not name.startswith("."):
            sizes[f"{run.key}/{name.partition('/')[0]}"] += size
    items = [GcItem(path=key, bytes=sizes[key]) for key in sorted(sizes)]
    if delete:
        with run.lease.hold():
            run.delete()
    notes = ["MLflow keeps its copy of the run, and any registered model. `lmkiln gc` frees the data that it used"]
    return GcReport(items=items, deleted=delete, notes=notes)
