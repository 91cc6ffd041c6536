"""`lmkiln gc`: finding and deleting the cached outputs and the leftovers that no run needs."""

from contextlib import suppress
from pathlib import PurePosixPath
from typing import NotRequired, TypedDict

from filelock import FileLock

from ...errors import KilnError
from ...storage.bucket import lease
from ...storage.bucket.multipart import MultipartUploads
from ...storage.bucket.store import BucketStore
from ...storage.cache import STAGES, Cache, cache_key_of
from ...storage.cache_lock import cache_users, excluding_cache_users
from ...storage.formats import manifest
from ...storage.run.folder import Run
from ...storage.store import Store
from ...storage.workspace import Workspace
from .. import progress
from ..data.dedup.stage import ORDER_INPUT
from ..runs import status
from . import prefect_history
from .prefect_history import OldHistory


class GcItem(TypedDict):
    """A file or folder that can go. `path` is relative to the workspace."""

    path: str
    bytes: int
    reason: str


class GcReport(TypedDict):
    """The result of `lmkiln gc --json`. `deleted` is false for a dry run."""

    items: list[GcItem]
    bytes: int
    deleted: bool
    damaged: dict[str, str]
    """What `--verify` found: the problem of each folder, by its path."""
    notes: list[str]
    history: NotRequired[OldHistory]
    """What can go of Prefect's history. It is not among the `items`, nor in `bytes`."""


def _needed_outputs(workspace: Workspace, cache: Cache) -> set[str]:
    """Return the locations of each run's shards, and of the outputs that they were made from.

    The latter keep the data stage cached for forks, refreshes and reruns.
    """
    needed: set[str] = set()
    for run in workspace.runs():
        dataset = run.dataset()
        needed |= {dataset.tokenizer, *dataset.shard_folders()}
        needed |= {unit.folder for source in dataset.sources.values() for unit in source.units}
        needed |= {folder for source in dataset.sources.values() for folder in source.refinement.all_folders()}
        needed |= {
            packed.folder for records in (run.benchmarks(), dataset.decontaminated) for packed in records.values()
        }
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
        reasons |= {location: "left unfinished" for location in cache.leftovers(stage) if location not in needed}
    return reasons | dict.fromkeys(workspace.saved_datasets(), "a file list that `prepare` can write again")


def is_in_use(run: Run) -> bool:
    """Whether a process is working on the run. A finished one may still be on its way to the registry."""
    try:
        with FileLock(run.tracking_lock, timeout=0):
            return status.state(run) == "running" or run.lease.holder() is not None
    except TimeoutError:
        return True


def _run_garbage(run: Run) -> dict[str, str] | None:
    """Return why each unneeded part of a run can go, by store key; or None if its folder must be left alone."""
    if run.exists():
        if is_in_use(run):
            return None
        damaged = dict.fromkeys(run.checkpoints.damaged(), "a damaged checkpoint")
        return dict.fromkeys(run.leftovers(), "left unfinished") | damaged
    # Only what a creation that was cut short leaves in a bucket, and not a run that is being copied there.
    names = run.store.sizes(run.key) if run.store.is_remote else {}
    never_began = lease.RECORD in names and not any(name.startswith("attempts/") for name in names)
    return {run.key: "left unfinished"} if never_began and not run.lease.holder() else None


def _remove(store: Store, reasons: dict[str, str], *, delete: bool) -> list[GcItem]:
    """Return the keys as items and, with `delete`, delete them."""
    items = [GcItem(path=key, bytes=sum(store.sizes(key).values()), reason=reasons[key]) for key in reasons]
    for key in reasons if delete else ():
        store.delete(key)
    return items


def _abort_uploads(uploads: MultipartUploads, key: str, *, delete: bool) -> list[GcItem]:
    """Return the uploads under a folder that were begun and never finished and, with `delete`, abort them."""
    abandoned = list(uploads.list(key))
    for upload in abandoned if delete else ():
        uploads.abort(upload)
    return [GcItem(path=upload.key, bytes=upload.size, reason="an abandoned upload") for upload in abandoned]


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
                store.evict(key)  # it is the bucket's files that count
                if (problem := manifest.find_corruption(store.fetch(key))) and store.exists(key):
                    problems[key] = problem
                store.evict(key)
            update_bar(count, f"{count}/{len(keys)}")
    return problems


def collect(workspace: Workspace, *, delete: bool, verify: bool = False, keep_days: int | None = None) -> GcReport:
    """List the workspace's garbage, and Prefect's history from before `keep_days`. With `delete`, delete them."""
    report = _collect_files(workspace, delete=delete, verify=verify)
    try:
        if keep_days is not None:
            report["history"] = prefect_history.trim(workspace.dashboards.prefect_database, keep_days, delete=delete)
    except KilnError as error:
        report["notes"].append(str(error))
    return report


def _collect_files(workspace: Workspace, *, delete: bool, verify: bool) -> GcReport:
    """List the files that can go and, with `delete`, delete them. A cache or a run that is in use is left alone.

    With `verify`, damaged outputs in the cache count as garbage too: they are made again when they are needed.
    """
    store = workspace.store
    damaged = find_damage(workspace) if verify else {}
    if not store.exists("cache"):
        return {"items": [], "bytes": 0, "deleted": delete, "damaged": damaged, "notes": []}
    notes = []
    items: list[GcItem] = []
    scheme = store.bucket.scheme if isinstance(store, BucketStore) else None
    uploads = MultipartUploads(store.bucket) if isinstance(store, BucketStore) and scheme == "s3" else None
    if scheme == "gs":
        notes.append("abandoned uploads are not listed here: have a lifecycle rule of the bucket abort them")

    def clear(key: str, reasons: dict[str, str]) -> None:
        """Deal with one idle folder at once, before anything can start to write there."""
        nonlocal uploads
        try:
            items.extend(_abort_uploads(uploads, key, delete=delete) if uploads else ())
        except KilnError as error:  # it takes permissions of its own
            notes.append(str(error))
            uploads = None
        items.extend(_remove(store, reasons, delete=delete))

    with excluding_cache_users(workspace) as cache_is_idle:
        if cache_is_idle:
            reasons = _cache_garbage(workspace) | {key: damaged[key] for key in damaged if key.startswith("cache/")}
            dead_users = cache_users(workspace) if store.is_remote else ()
            clear("cache", reasons | dict.fromkeys(dead_users, "left unfinished"))
        for key in store.list("runs", "[!.]*"):
            if (run_garbage := _run_garbage(Run(store, key))) is not None:
                clear(key, run_garbage)
        if delete:
            workspace.stat_cache.forget_deleted_files()
            workspace.stat_cache.save()
    items.sort(key=lambda item: PurePosixPath(item["path"]))
    if not cache_is_idle:
        notes.append("data is being prepared, so the cache is left alone; run this again afterwards")
    if verify and not damaged:
        notes.append("every stored file has been hashed again, and none is damaged")
    if any(key.endswith("/export") for key in damaged):
        notes.append("to make a damaged export again, delete its folder and `lmkiln run` that run")
    size = sum(item["bytes"] for item in items)
    return {"items": items, "bytes": size, "deleted": delete, "damaged": damaged, "notes": notes}
