"""`lmkiln delete`: removing a run's folder, or a study with its runs, unless something still needs them."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from ...errors import Damaged, InputError
from ...storage import files
from ...storage.damage import skipping_damaged
from ...storage.run.folder import Run
from ...storage.run.study import Study
from ...storage.workspace import Workspace
from ..launch import slurm
from .gc import GcItem, GcReport, is_in_use, trials_of

_NOTE = "MLflow keeps its copy of the run, and any registered model. `lmkiln gc` frees the data that it used"
_CHAMPION_NOTE = (
    "If it was a champion, `lmkiln promote` an earlier run: that moves MLflow's alias, and any later stages"
)


def _need_of(run: Run, other: Run) -> str | None:
    """Say how another run needs this one, if it does. A finished fork or refresh has copies of what it took."""
    pinned = other.manifest
    if (
        pinned.base
        and Path(pinned.base.name).parts[-4:] == run.export_path.resolve().parts[-4:]  # working copies lie anywhere
        and other.has_adapters()
    ):
        return f"the adapters of {other.name} name its export as their base"
    if other.has_ended():
        return None
    starts_from_it = (pinned.parent and pinned.parent.uid == run.manifest.uid) or pinned.champion == run.name
    if starts_from_it or other.recipe().model.init_from == run.name:
        return f"{other.name} starts from it, and has not finished"
    return None


def _is_damaged(run: Run) -> bool:
    try:
        run.require_whole()
    except Damaged:
        return True
    return False


def _require_deletable(run: Run, others: list[Run], workspace: Workspace) -> None:
    """Refuse a run that is at work or needed. A champion may go if it is damaged, since nothing can refresh it."""
    if is_in_use(run) or slurm.queued_job(run):
        raise InputError(f"{run.name} is running; `lmkiln stop` it first")
    is_one_of_several = not _is_damaged(run) and workspace.count_runs_of(run.model_name) > 1
    # A later stage is trained again from the stage before, so its champion is not needed.
    champion = workspace.champion(run.model_name) if is_one_of_several and not run.manifest.stage else None
    if champion and champion.name == run.name:
        raise InputError(
            f"{run.name} is still needed: it is the champion of {run.model_name}. `lmkiln promote` another run first"
        )
    for other in others:
        with skipping_damaged():
            if need := _need_of(run, other):
                raise InputError(f"{run.name} is still needed: {need}")


def _delete(run: Run, workspace: Workspace) -> None:
    """Delete a run. With a model's last one go the records of its refreshes, which a new one must not inherit."""
    try:
        name = run.model_name
    except Damaged:
        name = run.name
    with ExitStack() as stack:
        try:
            stack.enter_context(run.lease.hold())
        except OSError as error:
            if not files.is_disk_full(error):  # on a full disk, no other process can take the lease either
                raise
        run.delete()
    if not workspace.count_runs_of(name):
        for record in (workspace.pool(name), workspace.promotion(name), workspace.last_refresh(name)):
            record.delete()


def delete_run(run: Run, workspace: Workspace, *, delete: bool) -> GcReport:
    """List what a run's folder holds and, with `delete`, delete it. A live or needed run is an InputError."""
    _require_deletable(run, [other for other in workspace.runs() if other.name != run.name], workspace)
    sizes = Counter(dict.fromkeys(workspace.store.list(run.key, "[!.]*"), 0))
    for name, size in workspace.store.sizes(run.key).items():
        if not name.startswith("."):
            sizes[f"{run.key}/{name.partition('/')[0]}"] += size
    items = [GcItem(path=key, bytes=sizes[key]) for key in sorted(sizes)]
    notes = [_NOTE, _CHAMPION_NOTE] if _is_damaged(run) and run.is_finished() else [_NOTE]
    if delete:
        _delete(run, workspace)
    return GcReport(items=items, deleted=delete, notes=notes)


def delete_study(study: Study, workspace: Workspace, *, delete: bool) -> GcReport:
    """List a study's folder and its runs, less those that another study has too. With `delete`, delete them."""
    workspace.flow_lease(study.name).require_free()
    runs = workspace.runs()
    shared = {name for other in Study.all(workspace.store) if other.name != study.name for name in other.run_names()}
    trials = [run for run in trials_of(study, runs) if run.name not in shared]
    others = [run for run in runs if run not in trials]
    for run in trials:
        _require_deletable(run, others, workspace)
    keys = [*(run.key for run in trials), study.key]
    items = [GcItem(path=key, bytes=sum(workspace.store.sizes(key).values())) for key in keys]
    if delete:
        for run in trials:
            _delete(run, workspace)
        workspace.store.delete(study.key)
    return GcReport(items=items, deleted=delete, notes=[_NOTE])
