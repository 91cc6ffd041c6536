"""`lmkiln gc`: finding and deleting the cached outputs and the leftovers that no run needs."""

from contextlib import suppress
from pathlib import PurePosixPath

from pydantic import BaseModel, Field, computed_field

from ...errors import KilnError
from ...storage.cache import STAGES, Cache, cache_key_of
from ...storage.formats import manifest
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from .. import progress
from ..data.dedup.stage import ORDER_INPUT
from ..runs import status
from ..tracking_record import tracking_lock
from . import prefect_history
from .prefect_history import OldHistory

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
    """What `--verify` found: the problem of each folder, by its path."""
    notes: list[str] = []
    history: OldHistory | None = Field(default=None, exclude_if=lambda history: history is None)
    """What can go of Prefect's history. It is not among the `items`, nor in `bytes`."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def bytes(self) -> int:
        return sum(item.bytes for item in self.items)


def _needed_outputs(workspace: Workspace, cache: Cache) -> set[str]:
    """Return the locations of each run's shards, and of the outputs that they were made from.

    Those outputs keep the data stage cached for forks, refreshes and reruns.
    """
    needed: set[str] = set()
    for run in workspace.runs():
        dataset = run.dataset()
        needed |= {dataset.tokenizer, *dataset.shard_folders()}
        needed |= {unit.folder for source in dataset.sources.values() for unit in source.units}
        needed |= {folder for source in dataset.sources.values() for folder in source.refinement.all_folders()}
        needed |= {packed.folder for packed in (*run.benchmarks().values(), *dataset.decontaminated.values())}
        recipe = run.located_recipe()
        if recipe.tokenizer.path:  # which may point into the cache
            path = recipe.locate(recipe.tokenizer.path).resolve()
            folder = path.parent if path.is_file() else path
            if folder.is_relative_to(workspace.root):
                needed.add(folder.relative_to(workspace.root).as_posix())
    # A dataset does not name these outputs, so keep each one whose inputs are all kept.
    inputs = {
        location: {key for label, key in made.inputs.items() if label != ORDER_INPUT}
        for location in (*cache.locations("dedup"), *cache.locations("overlap"), *cache.locations("reference"))
        if (made := cache.manifest(location))
    }
    while True:  # some are the inputs of others
        cache_keys = set(map(cache_key_of, needed))
        derived = {location for location, keys in inputs.items() if keys <= cache_keys}
        if derived <= needed:
            return needed
        needed |= derived


def _cache_garbage(workspace: Workspace) -> dict[str, str]:
    """Return why each unneeded part of the cache can go, by store key."""
    cache = Cache(workspace)
    needed = _needed_outputs(workspace, cache)
    reasons: dict[str, str] = {}
    for stage in STAGES:
        outputs = [location for location in cache.locations(stage) if workspace.store.path(location).is_dir()]
        reasons |= {location: "no run uses it" for location in outputs if location not in needed}
        reasons |= {location: _UNFINISHED for location in cache.leftovers(stage) if location not in needed}
    return reasons | dict.fromkeys(workspace.saved_datasets(), "a file list that `prepare` can write again")


def is_in_use(run: Run) -> bool:
    """Whether a process is working on the run. A finished one may still be on its way to the registry."""
    try:
        with tracking_lock(run, timeout=0):
            return status.state(run) == "running" or run.lease.holder() is not None
    except TimeoutError:
        return True


def _run_garbage(run: Run) -> dict[str, str] | None:
    """Return why each unneeded part of a run can go, by store key; or None if its folder must be left alone."""
    if not run.exists():
        return {run.key: _UNFINISHED} if run.store.never_began(run.key) and not run.lease.holder() else None
    if is_in_use(run):
        return None
    damaged = dict.fromkeys(run.checkpoints.damaged(), "a damaged checkpoint")
    leftovers = [*run.store.leftovers(f"{run.key}/checkpoints"), *run.store.leftovers(run.key)]
    return dict.fromkeys(leftovers, _UNFINISHED) | damaged


def find_damage(workspace: Workspace) -> dict[str, str]:
    """Hash every file that a manifest lists, whatever its timestamps say. Return each bad folder's problem, by key."""
    store = workspace.store
    keys = [location for stage in STAGES for location in Cache(workspace).locations(stage)]
    for run in workspace.runs():
        keys += [run.key, *store.list(run.key, "checkpoints/step-*")]
        keys += store.list(run.key, "export")
    problems = {}
    with progress.bar("verifying", len(keys), log_every_seconds=10) as update_bar:
        for count, key in enumerate(keys, 1):
            with suppress(FileNotFoundError):  # a live run prunes its checkpoints
                store.evict(key)  # it is the stored files that count, and not this machine's copies
                if (problem := manifest.find_corruption(store.fetch(key))) and store.exists(key):
                    problems[key] = problem
                store.evict(key)
            update_bar(count, f"{count}/{len(keys)}")
    return problems


def collect(workspace: Workspace, *, delete: bool, verify: bool = False, keep_days: int | None = None) -> GcReport:
    """List the workspace's garbage, and Prefect's history from before `keep_days`. With `delete`, delete them."""
    report = GcReport(deleted=delete, damaged=find_damage(workspace) if verify else {})
    if workspace.store.exists("cache"):
        _collect_files(workspace, report)
        if verify and not report.damaged:
            report.notes.append("every stored file has been hashed again, and none is damaged")
        if any(key.endswith("/export") for key in report.damaged):
            report.notes.append("to make a damaged export again, delete its folder and `lmkiln run` that run")
    if keep_days is not None:
        try:
            report.history = prefect_history.trim(workspace.dashboards.prefect_database, keep_days, delete=delete)
        except KilnError as error:
            report.notes.append(str(error))
    return report


def _collect_files(workspace: Workspace, report: GcReport) -> None:
    """Add the files that can go to the report and, if it says so, delete them. What is in use is left alone.

    Damaged outputs in the cache count as garbage too: they are made again when they are needed.
    """
    store = workspace.store
    lists_uploads = True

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

    with workspace.excluding_cache_users() as cache_is_idle:
        if cache_is_idle:
            damaged = {key: problem for key, problem in report.damaged.items() if key.startswith("cache/")}
            dead_users = dict.fromkeys(workspace.dead_cache_users(), _UNFINISHED)
            clear("cache", _cache_garbage(workspace) | damaged | dead_users)
        for key in store.list("runs", "[!.]*"):
            if (run_garbage := _run_garbage(Run(store, key))) is not None:
                clear(key, run_garbage)
        if report.deleted:
            workspace.stat_cache.forget_deleted_files()
            workspace.stat_cache.save()
    report.items.sort(key=lambda item: PurePosixPath(item.path))
    if not cache_is_idle:
        report.notes.append("data is being prepared, so the cache is left alone; run this again afterwards")
