"""The workspace: the folder or bucket that holds the cache, the runs and the dashboards' databases."""

import os
import posixpath
import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..errors import Damaged, InputError
from . import files, links
from .bucket.store import open_store
from .damage import warn_once
from .formats import manifest
from .formats.dataset import Dataset
from .formats.export import WeightsRef
from .formats.manifest import Manifest
from .json_record import JsonRecord, StopRequest, nothing
from .lease import Lease
from .run.folder import Run
from .run.provenance import Parent
from .stat_cache import StatCache
from .store import Store
from .upgrade import upgrade_dataset

_CHAMPION_SUFFIX = "@champion"
_CACHE_USERS = "flows/.preparing"
"""Holds a lease for each process that is using the cache."""
_CACHE_GATE = f"{_CACHE_USERS}/.lock"
"""Is held to become a user of the cache, and for all of a `gc`."""


class DashboardFiles:
    """The files of a workspace's own Prefect and MLflow servers. They are views of the runs, and always local."""

    def __init__(self, root: Path) -> None:
        self.prefect_home = root / "prefect"
        self.prefect_database = self.prefect_home / "prefect.db"
        self.mlflow_database = root / "mlflow.db"
        self.mlflow_lock = root / ".mlflow.lock"
        self.mlflow_artifacts = root / "mlflow-artifacts"
        self.ui_record = root / "ui.json"  # the addresses of a running `lmkiln ui`
        self.ui_lock = root / ".ui.lock"


class _LooseRecord(JsonRecord):
    """A record whose folder is made when it is first written."""

    def write(self, value: Any, *, durable: bool = True) -> None:
        self.store.path(self.key).parent.mkdir(parents=True, exist_ok=True)
        super().write(value, durable=durable)


def _open(location: str) -> Store:
    if url := re.fullmatch(r"(\w[\w+.-]*)://(.*)|(s3|gs|az):/(.*)", location, re.S):  # a Path drops one slash
        return open_store(f"{url[1] or url[3]}://{url[2] or url[4] or ''}")
    root = Path(location).expanduser().resolve()
    if root.is_file():
        raise InputError(f"the workspace {root} is a file; give a folder")
    return open_store(root)


def _digest(dataset: Dataset) -> str:
    return files.digest(dataset.model_dump())[:12]


def _manifest_damage(run: Run) -> Damaged | None:
    try:
        run.manifest  # noqa: B018
    except Damaged as damage:
        return damage
    return None


def _readable(runs: list[Run]) -> list[Run]:
    """Return the runs whose manifests are whole, and warn of the others."""
    readable = []
    for run in runs:
        if (damage := _manifest_damage(run)) is None:
            readable.append(run)
        elif run.exists():  # or it has just been deleted
            warn_once(str(damage))
    return readable


def _of_model(model_name: str, runs: list[Run]) -> list[Run]:
    own = (run for run in _readable(runs) if run.model_name == model_name)
    return sorted(own, key=lambda run: run.manifest.generation)


def _unreadable_of_model(model_name: str, runs: list[Run]) -> dict[int, Damaged]:
    """Return the damage of each run without a whole manifest that is named like a model's run, by its generation."""
    unreadable = {}
    for run in runs:
        named = re.fullmatch(r"(?:-([0-9]+))?", run.name.removeprefix(model_name))
        if named and (damage := _manifest_damage(run)) and run.exists():
            unreadable[int(named[1] or 1)] = damage
    return unreadable


class Workspace:
    """Knows where things are in a store. Creating the object writes nothing to it."""

    def __init__(self, location: str | os.PathLike[str] | Store | None = None) -> None:
        """`location` is a folder, a URL or a store. By default it is `$LMKILN_WORKSPACE`, or else `./workspace`."""
        if location is None or isinstance(location, str | os.PathLike):
            location = _open(os.fspath(location or os.environ.get("LMKILN_WORKSPACE") or "workspace"))
        self.store: Store = location
        self.location = location.location
        self.root = location.root
        self.runs_dir = self.root / "runs"
        self.demo_dir = self.root / "demo"
        self.dashboards = DashboardFiles(self.root)

    @cached_property
    def stat_cache(self) -> StatCache:
        return StatCache.of_workspace(self.root)

    def find_corruption(self, key: str) -> str | None:
        """Check a folder against its manifest, hashing only the files whose `stat` has changed."""
        return manifest.check(self.store, key, self.stat_cache)

    def are_intact(self, keys: Collection[str]) -> bool:
        """Whether all of these cached outputs match their manifests."""
        self.store.prefetch_manifests(keys)
        return not any(map(self.find_corruption, keys))

    @contextmanager
    def using_cache(self) -> Iterator[None]:
        """Keep `gc` from deleting outputs that no run names yet. Any number of processes may do so at once."""
        key = f"{_CACHE_USERS}/{secrets.token_hex(8)}"
        with ExitStack() as stack:
            stack.callback(self.store.delete, key)
            with self.store.lock(_CACHE_GATE):
                stack.enter_context(self.store.lease(key).hold())
            yield

    @contextmanager
    def excluding_cache_users(self) -> Iterator[bool]:
        """Keep new users off the cache for the block. Yields whether it has no users now."""
        with self.store.lock(_CACHE_GATE):
            yield self.is_cache_idle()

    def is_cache_idle(self) -> bool:
        return not any(self.store.lease(key).holder() for key in self.store.list(_CACHE_USERS, "[!.]*"))

    def dead_cache_users(self) -> list[str]:
        """While the cache has no users, return the keys of the leases that killed ones have left behind."""
        return [key for key in self.store.leftovers(_CACHE_USERS) if "/." not in key.removeprefix(_CACHE_USERS)]

    def make_exports_durable(self, runs: Iterable[Run]) -> None:
        """Store the exports that this machine wrote and then failed to store. No other work on their runs would."""
        for run in runs:
            if not self.store.is_durable(run.key) and run.is_finished():
                with run.lease.hold():
                    self.store.make_durable(run.key)

    def run(self, name: str) -> Run:
        """Return the run of that name, whether or not it exists. `NAME@champion` is that model's champion."""
        run = Run(self.store, posixpath.join("runs", name))
        if name.endswith(_CHAMPION_SUFFIX) and not run.exists():
            return self.champion(name.removesuffix(_CHAMPION_SUFFIX)) or run
        return run

    def runs_of(self, model_name: str) -> list[Run]:
        """Return the runs of a registered model, oldest first: `NAME`, and its refreshes `NAME-2`, `NAME-3`, …"""
        return _of_model(model_name, self.all_runs(model_name))

    def count_runs_of(self, model_name: str) -> int:
        """Return the number of a model's runs, with those that have lost their manifests."""
        all_runs = self.all_runs(model_name)
        return len(_of_model(model_name, all_runs)) + len(_unreadable_of_model(model_name, all_runs))

    def champion(self, model_name: str) -> Run | None:
        """Return the run of a model that is in use: the one that a refresh or `lmkiln promote` promoted last.

        Raise Damaged if that might be a run whose manifest is lost.
        """
        all_runs = self.all_runs(model_name)
        runs = [run for run in reversed(_of_model(model_name, all_runs)) if not run.manifest.trial]
        unreadable = _unreadable_of_model(model_name, all_runs)
        if not (runs or unreadable):  # the name may not even be a valid key
            return None
        promotion = self.promotion(model_name).read({})
        chosen = next((run for run in runs if run.manifest.uid == promotion.get("uid")), None)
        since = (run for run in runs if chosen is None or run.manifest.generation > promotion["generation"])
        champion = next((run for run in since if run.is_finished() and not run.is_declined()), chosen)
        settled = max(promotion.get("generation", 0), champion.manifest.generation) if champion else 0
        if promotion and chosen is None and champion and champion.manifest.generation <= promotion["generation"]:
            settled = 0  # the run that was promoted over it may be among the unreadable ones
        if unreadable and max(unreadable) > settled:
            raise unreadable[max(unreadable)]
        return champion

    def next_generation(self, model_name: str) -> int:
        """Return the number of a model's next run."""
        all_runs = self.all_runs(model_name)
        generations = [run.manifest.generation for run in _of_model(model_name, all_runs)]
        generations += _unreadable_of_model(model_name, all_runs)
        # These records name generations too, whose runs may have been deleted.
        generations.append(self.promotion(model_name).read({}).get("generation", 0))
        generations.append(self.pool(model_name).read({}).get("judged_until", 0))
        return 1 + max(generations)

    def family(self, name: str) -> list[Run]:
        """Return the runs of a recipe's model and of its later stages, oldest first."""
        runs = (run for run in self.runs(name) if run.recipe_name == name)
        return sorted(runs, key=lambda run: run.manifest.created)

    def find(self, reference: Parent | WeightsRef | None) -> Run | None:
        """Return the run that a reference names, unless it has been deleted, or another has taken its name."""
        run = self.run(reference.name) if reference else None
        return (
            run
            if reference and run and run.exists() and _readable([run]) and run.manifest.uid == reference.uid
            else None
        )

    def store_base(self, paths: list[Path]) -> str:
        """Keep one copy of a pretrained model's files, for all runs, and return its key. Call it in `using_cache`."""
        key = f"bases/{files.digest({path.name: self.stat_cache.sha256(path) for path in paths})[:16]}"
        with FileLock(self.store.path("bases/.lock")):
            if self.find_corruption(key):
                with self.store.publish(key) as staging_dir:
                    for path in paths:
                        links.link_or_copy(path, staging_dir / path.name, self.root)
                    manifest.write(staging_dir, Manifest(kind="base"))
        self.stat_cache.save()
        return key

    def runs(self, prefix: str = "") -> list[Run]:
        """Return the runs whose names begin with the prefix. One that has lost its manifest is only warned of."""
        return _readable(self.all_runs(prefix))

    def all_runs(self, prefix: str = "") -> list[Run]:
        """Like `runs`, with those that have lost their manifests."""
        runs = (Run(self.store, key) for key in self.store.list("runs", "[!.]*") if key.startswith(f"runs/{prefix}"))
        return [run for run in runs if run.exists()]

    def existing_run(self, name: str) -> Run:
        """Return the run of that name, or raise an InputError that lists the runs."""
        named = self.run(name)
        if named.folder.parent == self.runs_dir and not named.name.startswith(".") and named.exists():
            return named
        if name.endswith(_CHAMPION_SUFFIX) and self.runs_of(name.removesuffix(_CHAMPION_SUFFIX)):
            raise InputError(f"there is no {name} yet, since none of that model's runs has finished")
        if champion := self.champion(name):
            raise InputError(f"the run {name!r} is gone. That model's champion is {champion.name}, or {name}@champion")
        known = ", ".join(run.name for run in self.all_runs()) or "none"
        raise InputError(f"there is no run called {name!r} in {self.location} (runs there: {known})")

    def _dataset_record(self, key: str) -> JsonRecord:
        return _LooseRecord(self.store, key, derive=nothing)

    def save_dataset(self, dataset: Dataset) -> str:
        """Store a dataset's record under its hash, and return that hash for `load_dataset`."""
        digest = _digest(dataset)
        self._dataset_record(f"cache/datasets/{digest}.json").write(dataset.model_dump())
        return digest

    def load_dataset(self, digest: str) -> Dataset | None:
        record = self._dataset_record(f"cache/datasets/{files.slug(digest)}.json").read()
        return Dataset(**upgrade_dataset(record)) if record else None

    def report_page(self, dataset: Dataset) -> str:
        """Return the key for a dataset's report, as a page."""
        return f"cache/datasets/{_digest(dataset)}.html"

    def saved_datasets(self) -> list[str]:
        """Return the keys of all that `save_dataset` stored, and of their reports."""
        return self.store.list("cache/datasets", "[!.]*")

    def flow_lease(self, recipe_name: str) -> Lease:
        """Return the lease that lets one `pipeline` or `refresh` flow at a time work on a recipe."""
        return self.store.lease(f"flows/{recipe_name}")

    def _model_record(self, model_name: str, name: str, **handling: Any) -> JsonRecord:
        """Return a record that belongs to a model, and to none of its runs. Write it under the `flow_lease`."""
        return _LooseRecord(self.store, f"flows/{model_name}/{name}.json", **handling)

    def last_refresh(self, model_name: str) -> JsonRecord:
        """Return the record of how a model's last refresh ended."""
        return self._model_record(model_name, "last-refresh", derive=nothing)

    def refreshed_names(self) -> list[str]:
        """Return the names of the models that have a `last_refresh`."""
        return [key.split("/")[1] for key in self.store.list_written("flows", "*/last-refresh.json")]

    def pool(self, model_name: str) -> JsonRecord:
        """Return the record of a model's files that are set aside, and of the cached `outputs` of its waiting text."""
        return self._model_record(model_name, "pool", derive=nothing, way_out="`lmkiln repair` mends it")

    def promotion(self, model_name: str) -> JsonRecord:
        """Return the record of the last `lmkiln promote`: its run's `uid`, the latest `generation` then, and `at`."""
        return self._model_record(
            model_name, "promotion", way_out="`lmkiln promote` the run that is to be the champion"
        )

    def flow_stop_request(self, recipe_name: str) -> JsonRecord:
        """Return the record by which `lmkiln stop` reaches the holder of a `flow_lease` between two runs."""
        return StopRequest(self.store, f"flows/{recipe_name}/stop.json")

    def flow_restarts(self, flow_run_id: str) -> JsonRecord:
        """Return the record of how often a deployed flow run came back without progress."""
        return _LooseRecord(self.store, f"flows/{flow_run_id}.json", derive=nothing)

    def records(self) -> list[JsonRecord]:
        """Return the records that belong to no run and no study."""
        of_models = {"last-refresh": self.last_refresh, "pool": self.pool, "promotion": self.promotion}
        records = [
            record(key.split("/")[1])
            for name, record in of_models.items()
            for key in self.store.list_written("flows", f"*/{name}.json")
        ]
        return records + list(map(self._dataset_record, self.store.list_written("cache/datasets", "*.json")))
