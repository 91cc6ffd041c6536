"""`lmkiln gc`: finding and deleting the cached outputs and the leftovers that no run needs."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, Field, computed_field

from ...errors import Damaged, KilnError
from ...storage import links
from ...storage.cache import STAGES, Cache
from ...storage.damage import skipping_damaged
from ...storage.formats import manifest
from ...storage.run.folder import Run
from ...storage.run.study import TEXTS_FOLDER, Study, assigned_text
from ...storage.workspace import Workspace
from ..runs import status
from ..runs.needs import needed_bases, needed_outputs
from ..tracking_record import TrackingRecord, is_being_sent
from . import prefect_history
from .prefect_history import OldHistory
from .verify import find_damage

_UNFINISHED = "left unfinished"


class GcItem(BaseModel):
    """A file or folder that can go. `path` is relative to the workspace."""

    path: str
    bytes: int
    reason: str = ""


class GcReport(BaseModel):
    """The result of `lmkiln gc` and `lmkiln delete`. `deleted` is false for a dry run."""

    items: list[GcItem] = []
    deleted: bool
    damaged: dict[str, str] = {}
    """What `--verify` found: the problem of each folder or file, by its path."""
    notes: list[str] = []
    history: OldHistory | None = Field(default=None, exclude_if=lambda history: history is None)
    """What can go of Prefect's history. It is not among the `items`, nor in `bytes`."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def bytes(self) -> int:
        return sum(item.bytes for item in self.items)


def _cache_garbage(workspace: Workspace) -> dict[str, str]:
    """Return why each unneeded part of the cache can go, by store key."""
    cache = Cache(workspace)
    needed = needed_outputs(workspace, cache)
    reasons: dict[str, str] = {}
    for stage in STAGES:
        outputs = [location for location in cache.locations(stage) if workspace.store.path(location).is_dir()]
        reasons |= {location: "no run uses it" for location in outputs if location not in needed}
        reasons |= {location: _UNFINISHED for location in cache.leftovers(stage) if location not in needed}
    return reasons | dict.fromkeys(workspace.saved_datasets(), "a file list that `prepare` can write again")


def _unused_bases(workspace: Workspace) -> dict[str, str]:
    """Return why each base that no run fine-tunes can go, by store key."""
    used = needed_bases(workspace)
    unused = {key: "no run has this base" for key in workspace.store.list("bases", "[!.]*") if key not in used}
    return unused | dict.fromkeys(workspace.store.leftovers("bases"), _UNFINISHED)


def _unused_studies(workspace: Workspace) -> dict[str, str]:
    """Return why each study without runs, and each text that no run is scored on, can go, by store key."""
    store = workspace.store
    runs = workspace.runs()
    texts = {f"{TEXTS_FOLDER}/{assigned_text(run).read()}.json" for run in runs if run.manifest.trial}
    reasons = {key: "no run is scored on it" for key in store.list(TEXTS_FOLDER, "[!.]*") if key not in texts}
    for study in Study.all(store):
        has_runs = study.run_names() & {run.name for run in runs} or trials_of(study, runs)
        if not has_runs and not workspace.flow_lease(study.name).holder():
            reasons[study.key] = "none of its runs is left"
    return reasons


_FIND_UNUSED = {"cache": _cache_garbage, "bases": _unused_bases, "studies": _unused_studies}


def trials_of(study: Study, runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.manifest.trial and run.manifest.trial.study == study.name]


def _spare_checkpoints(run: Run, *, is_champion: bool) -> list[str]:
    """Return the keys of an ended run's checkpoints, but for milestones and the one that a refresh goes on from."""
    if not run.has_ended() or (run.is_finished() and manifest.check(run.store, f"{run.key}/export")):
        return []
    return run.checkpoints.keys_besides([run.as_parent().step] if is_champion else [])


def _copies(workspace: Workspace) -> dict[Path, Path]:
    """Map each large file that a finished run or MLflow has a second time to its original."""
    if not workspace.store.holds_whole_cache:  # a bucket has no links
        return {}
    runs = [run for run in workspace.runs() if run.is_finished() and not is_in_use(run)]
    sent = {record.run_id for run in runs if (record := TrackingRecord.read(run)).version and record.described}
    artifacts = [folder for folder in workspace.dashboards.mlflow_artifacts.glob("*") if folder.name in sent]
    own = [run.folder / name for name in ("export", "origin", "tokenizer") for run in runs]
    return links.find_copies([*sorted(workspace.root.glob("bases/[!.]*")), *own, *artifacts])


def is_in_use(run: Run) -> bool:
    """Whether a process is working on the run. A finished one may still be on its way to the registry."""
    return is_being_sent(run) or status.is_running(run) or run.lease.holder() is not None


def _run_garbage(run: Run, spare_checkpoints: Callable[[Run], list[str]]) -> dict[str, str] | None:
    """Return why each unneeded part of a run can go, by store key; or None if its folder must be left alone."""
    if not run.exists():
        return {run.key: _UNFINISHED} if run.store.never_began(run.key) and not run.lease.holder() else None
    if is_in_use(run):
        return None
    run.require_whole()  # a damaged run keeps all that might help to restore it
    damaged = dict.fromkeys(run.checkpoints.damaged(), "a damaged checkpoint")
    spare = dict.fromkeys(spare_checkpoints(run), "training state that only a fork or a first refresh would need")
    leftovers = [*run.store.leftovers(f"{run.key}/checkpoints"), *run.store.leftovers(run.key)]
    return dict.fromkeys(leftovers, _UNFINISHED) | damaged | spare


def collect(
    workspace: Workspace,
    *,
    delete: bool,
    verify: bool = False,
    keep_days: int | None = None,
    keep_checkpoints: bool = False,
) -> GcReport:
    """List the workspace's garbage, and Prefect's history from before `keep_days`. With `delete`, delete them."""
    report = GcReport(deleted=delete, damaged=find_damage(workspace) if verify else {})
    if workspace.store.exists("cache"):
        _collect_files(workspace, report, keep_checkpoints)
        if verify and not report.damaged:
            report.notes.append("every stored file has been hashed again, and none is damaged")
        if any(not key.startswith("cache/") for key in report.damaged):
            report.notes.append("`lmkiln repair` makes again what it can of the damaged files, and says what is left")
    if keep_days is not None:
        try:
            report.history = prefect_history.trim(workspace.dashboards.prefect_database, keep_days, delete=delete)
        except KilnError as error:
            report.notes.append(str(error))
    return report


def _collect_files(workspace: Workspace, report: GcReport, keep_checkpoints: bool) -> None:
    """Add the files that can go to the report and, if it says so, delete them. What is in use is left alone.

    Damaged outputs in the cache count as garbage too: they are made again when they are needed.
    """
    store = workspace.store
    lists_uploads = True
    refreshed_names = workspace.refreshed_names()
    champion_of = lru_cache(workspace.champion)

    def spare_checkpoints(run: Run) -> list[str]:
        if keep_checkpoints:
            return []
        champion = champion_of(run.model_name) if run.model_name in refreshed_names else None
        return _spare_checkpoints(run, is_champion=champion is not None and champion.name == run.name)

    def clear(folder: str, reasons: dict[str, str]) -> None:
        """Deal with one idle folder at once, before anything can start to write there."""
        nonlocal lists_uploads
        try:
            if lists_uploads:
                uploads = store.abandoned_uploads(folder, abort=report.deleted)
                report.items += [GcItem(path=key, bytes=size, reason="an abandoned upload") for key, size in uploads]
        except KilnError as error:  # it takes rights of its own
            report.notes.append(str(error))
            lists_uploads = False
        report.items += [GcItem(path=key, bytes=sum(store.sizes(key).values()), reason=reasons[key]) for key in reasons]
        if report.deleted:
            for key in reasons:
                store.delete(key)

    # A listing takes no lock, so that it works on a workspace that cannot be written to.
    gate = workspace.excluding_cache_users() if report.deleted else nullcontext(workspace.is_cache_idle())
    with gate as cache_is_idle:
        if cache_is_idle:
            damaged = {key: problem for key, problem in report.damaged.items() if key.startswith("cache/")}
            dead_users = dict.fromkeys(workspace.dead_cache_users(), _UNFINISHED)
            try:
                unused = {folder: find(workspace) for folder, find in _FIND_UNUSED.items()}
            except Damaged as damage:
                report.notes.append(f"the cache is left alone, since it is not known what a run needs: {damage}")
                unused = {"cache": {}}
            unused["cache"] |= damaged | dead_users
            for folder, reasons in unused.items():
                clear(folder, reasons)
        for key in store.list("runs", "[!.]*"):
            with skipping_damaged():
                if (run_garbage := _run_garbage(Run(store, key), spare_checkpoints)) is not None:
                    clear(key, run_garbage)
        for copy, original in _copies(workspace).items():
            reason = f"a copy of {original.relative_to(workspace.root)}, which becomes a link to it"
            report.items.append(
                GcItem(path=str(copy.relative_to(workspace.root)), bytes=copy.stat().st_size, reason=reason)
            )
            if report.deleted:
                links.replace_with_link(copy, original)
        if report.deleted:
            workspace.stat_cache.forget_deleted_files()
            with suppress(OSError):  # the disk may still be full
                workspace.stat_cache.save()
    report.items.sort(key=lambda item: PurePosixPath(item.path))
    if not cache_is_idle:
        report.notes.append("data is being prepared, so the cache is left alone; run this again afterwards")
