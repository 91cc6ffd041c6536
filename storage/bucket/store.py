"""A Store in a bucket. What happens to a key depends on where it lies.

A run's folder has a mirror. The cache's outputs and deployed recipes are sealed folders. The few other records are
read from the bucket, and written to it, each time.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from .. import files
from ..formats import manifest
from ..formats.manifest import FileEntry
from ..lease import Lease, LeaseHeld
from ..store import LocalStore, Mirror, Store
from ..timing import TIMING
from . import sealed, working_copy
from .client import Bucket, checked_url, in_parallel, is_valid_key
from .lease import BucketLease, require_conditional_writes
from .mirror import BucketMirror
from .records import INIT_MODEL, LOCAL_ONLY
from .sealed import SealedFolders
from .working_copy import WorkingCopy

_SEALED_PARENT = re.compile(r"cache/(?!datasets\b)[^/.]+|recipes")
_IN_SEALED = re.compile(rf"((?:{_SEALED_PARENT.pattern})/[^/]+)/?(.*)")
_IN_RUN = re.compile(r"(runs/[^/]+)/?(.*)")

_opened: dict[tuple[Path, str, Any], "BucketStore"] = {}


def open_store(location: str | Path) -> Store:
    """Return the store at a URL, or in a folder. A folder that is a working copy stands for its bucket."""
    if isinstance(location, Path):
        root = location
        url = working_copy.url_of(root)
        if url is None:
            return LocalStore(root)
    else:
        url = checked_url(location)
        root = working_copy.root_for(url)
    store = BucketStore(url, root)
    # One object in each process, since that knows which runs the process is attached to.
    return _opened.setdefault((root, store.copy.id, store.bucket.connection), store)


@lru_cache(maxsize=2)
def _open_in_worker(url: str, surveyed_at: float) -> "BucketStore":
    """`surveyed_at` is only the cache's key: what a worker has seen of the bucket holds for one stage."""
    return BucketStore(url, working_copy.root_for(url))


class _RunLease(BucketLease):
    """A run's lease, under which its mirror uploads."""

    def __init__(self, store: "BucketStore", mirror: BucketMirror) -> None:
        super().__init__(store.bucket, store.copy, mirror.key, store.check_writable, mirror.held)
        self.inherit = mirror.attach  # type: ignore[method-assign]
        self.join = mirror.joined  # type: ignore[method-assign]


class BucketStore(Store):
    """A Store whose record is a bucket. `root` is this machine's working copy."""

    is_remote = True
    takes_over_quickly = True

    def __init__(self, url: str, root: Path) -> None:
        self.location = url
        self.root = root
        self.bucket = Bucket(url)
        self.copy = WorkingCopy(url, root)
        self.sealed = SealedFolders(self.bucket, self.copy)
        self.damaged: set[str] = set()
        """The keys that `prefetch` has found missing, or unlike their hashes."""
        self._local = LocalStore(root)
        self._mirrors: dict[str, BucketMirror] = {}
        self._is_checked = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is sent the store opens it with its own credentials, and its own working copy."""
        return _open_in_worker, (self.location, self.sealed.surveyed_at)

    def _in_run(self, key: str) -> tuple[BucketMirror, str] | None:
        """Return the mirror of the run that a key lies in, and the key's name there."""
        match = _IN_RUN.fullmatch(key)
        if match is None or not is_valid_key(key):
            return None
        if match[1] not in self._mirrors:
            self._mirrors.setdefault(match[1], BucketMirror(self.bucket, self.copy, match[1]))
        return self._mirrors[match[1]], match[2]

    def mirror(self, key: str) -> Mirror:
        in_run = self._in_run(key)
        return in_run[0] if in_run else Mirror()

    def check_writable(self) -> None:
        if not self._is_checked:
            self.copy.limit  # noqa: B018
            require_conditional_writes(self.bucket)
            self._is_checked = True

    def path(self, key: str) -> Path:
        return self.root / key

    def fetch(self, key: str) -> Path:
        if in_run := self._in_run(key):
            in_run[0].fetch(in_run[1])
        elif match := _IN_SEALED.fullmatch(key):
            self.sealed.fetch(match[1], [match[2]] if match[2] else None)
        elif is_valid_key(key) and (stored := self.bucket.get(key)):
            self.path(key).parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(self.path(key), stored.data)
        return self.path(key)

    def has_copy(self, key: str) -> bool:
        """Whether `fetch` would return a file of a cached output without a request. Each window asks this."""
        return self.sealed.is_trusted(key.rpartition("/")[0]) and os.access(f"{self.root}/{key}", os.F_OK)

    def _entries(self, keys: Iterable[str]) -> dict[str, FileEntry]:
        """Return what the manifests say of those files of cached outputs that they list."""
        keys = list(keys)
        folders = [key.rpartition("/")[0] for key in keys]
        listed = zip(keys, in_parallel(self.sealed.entries, folders), strict=True)
        return {key: entry for key, entries in listed if (entry := entries.get(key.rpartition("/")[2]))}

    def total_bytes(self, keys: Iterable[str]) -> int:
        return sum(entry.size for entry in self._entries(keys).values())

    def prefetch(self, keys: Iterable[str]) -> None:
        """Fetch side by side as many of them as the working copy holds."""
        entries = self._entries(keys)
        totals = zip(entries, accumulate(entry.size for entry in entries.values()), strict=True)
        wanted = {key: entries[key] for key, total in totals if total <= self.copy.limit and key not in self.damaged}
        self.damaged |= sealed.download(self.bucket, self.copy, wanted)

    def evict(self, key: str) -> bool:
        if in_run := self._in_run(key):
            return in_run[0].evict(in_run[1])
        self.sealed.forget(key)
        return True

    def exists(self, key: str) -> bool:
        if in_run := self._in_run(key):
            mirror, name = in_run
            mirror.refresh()
            return self.path(key).exists() or (name == INIT_MODEL and bool(mirror.records.state().init_model))
        if match := _IN_SEALED.fullmatch(key):
            return self.sealed.open(match[1]) and (not match[2] or match[2] in self.sealed.sizes(match[1]))
        return is_valid_key(key) and bool(self.bucket.folders(key) or self.bucket.list(key) or self.bucket.get(key))

    def list(self, key: str, pattern: str = "*") -> list[str]:
        if in_run := self._in_run(key):
            in_run[0].refresh()
            return self._local.list(key, pattern)
        if _SEALED_PARENT.fullmatch(key):
            names = [folder.rpartition("/")[2] for folder in self.sealed.survey(key)]
        elif key == "runs":
            names = [*self.bucket.folders(key)]
        else:
            depth = 1 + pattern.count("/")
            names = ["/".join(name.split("/")[:depth]) for name in self.bucket.list(key)]
        return sorted({f"{key}/{name}" for name in names if fnmatchcase(name, pattern)})

    def sizes(self, key: str) -> dict[str, int]:
        if (match := _IN_SEALED.fullmatch(key)) and not match[2]:
            in_bucket = self.sealed.sizes(key)
        else:
            in_bucket = {name: entry.size for name, entry in self.bucket.list(key).items()}
        if not in_bucket and (size := self.bucket.size(key)) is not None:
            return {"": size}
        return in_bucket or self._local.sizes(key)

    def leftovers(self, key: str) -> Sequence[str]:
        """Return the local ones, and the bucket's folders that are hidden or lack the manifest that they need."""
        listing = self.bucket.list(key)

        def is_leftover(name: str) -> bool:
            has_manifest = f"{name}/{manifest.NAME}" in listing
            if in_run := self._in_run(f"{key}/{name}"):
                return in_run[0].is_leftover(in_run[1], has_manifest=has_manifest)
            return name.startswith(".") or not has_manifest

        names = {name.partition("/")[0] for name in listing if "/" in name}
        return sorted({*self._local.leftovers(key), *(f"{key}/{name}" for name in names if is_leftover(name))})

    def read(self, key: str) -> bytes | None:
        if self._in_run(key) or _IN_SEALED.fullmatch(key):
            return files.read_bytes(self.fetch(key))
        stored = self.bucket.get(key)
        return stored.data if stored else None

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        mirror, name = self._in_run(key) or (None, "")
        if mirror and (mirror.is_attached or LOCAL_ONLY.fullmatch(name)):
            self._local.write(key, data, durable=durable)
            return
        self.bucket.put(key, data)
        if mirror:
            mirror.refresh(now=True)

    def _attached_mirror(self, key: str) -> tuple[BucketMirror, str]:
        """Like `_in_run`, for what only the holder of a run's lease and its processes may do."""
        in_run = self._in_run(key)
        assert in_run is not None and in_run[0].is_attached, f"{key} is written without its run's lease"
        return in_run

    def append(self, key: str, data: bytes) -> None:
        mirror, name = self._attached_mirror(key)
        mirror.append(name, data)

    def claim(self, key: str) -> None:
        in_run = self._in_run(key)
        assert in_run is not None
        in_run[0].claim(in_run[1])
        self.path(f"{key}/.created-here").touch()

    def begin_attempt(self, key: str) -> str:
        self.mirror(key).settle()
        return super().begin_attempt(key)

    def exchange_records(self, key: str) -> None:
        if in_run := self._in_run(key):
            in_run[0].refresh(now=True)
            in_run[0].sync()

    def has_lost_attempt(self, key: str) -> bool:
        return not self.path(f"{key}/.created-here").exists()

    def recover_attempt(self, key: str, record_cause: Callable[[str], None]) -> None:
        deadline = time.monotonic() + TIMING.wipe
        while self.has_lost_attempt(key):
            try:
                self.mirror(key).settle()
                record_cause("this machine's working copy was deleted")
                return
            except FileNotFoundError:  # it is still being deleted
                if time.monotonic() > deadline:
                    raise
                time.sleep(TIMING.poll)

    def is_fault(self, error: Exception) -> bool:
        return super().is_fault(error) or (isinstance(error, FileNotFoundError) and str(self.root) in str(error))

    def explain_missing(self, what: str) -> str:
        return f"none of {what} has reached the bucket"

    def make_durable(self, key: str, *, in_haste: bool = False) -> None:
        self.mirror(key).flush(in_haste=in_haste)

    def is_durable(self, key: str) -> bool:
        return not self.mirror(key).has_unsent()

    def prefetch_manifests(self, keys: Iterable[str]) -> None:
        for parent in {key.rpartition("/")[0] for key in keys}:
            self.sealed.survey(parent)

    @property
    def poll_seconds(self) -> float:
        return TIMING.bucket_poll

    @property
    def disk_limit(self) -> float:
        return self.copy.limit

    def is_shared(self, path: Path) -> bool:
        return False

    def unfit_for(self, place: Literal["cluster", "container"]) -> str | None:
        if place == "cluster":
            return "a workspace in a folder that the cluster's nodes share, and not a bucket"
        return None

    @contextmanager
    def publish(self, key: str) -> Iterator[Path]:
        if self._in_run(key):
            mirror, name = self._attached_mirror(key)
            with files.atomic_dir(self.path(key)) as staging_dir:
                yield staging_dir
            if name == INIT_MODEL:
                mirror.publish_init_model()
            else:
                mirror.flush()
            return
        staging_dir = self.sealed.staging_dir(key)
        try:
            with files.naming_full_disk(self.path(key)):
                staging_dir.mkdir(parents=True)
                yield staging_dir
                self.sealed.commit(staging_dir, key)
            self.damaged = set()
        finally:
            shutil.rmtree(staging_dir, ignore_errors=True)

    def commit(self, staging_dir: Path, key: str) -> None:
        mirror, name = self._attached_mirror(key)
        mirror.require_journals()
        mirror.records.forget_deletion(name)
        self.copy.forget(key)
        self._local.commit(staging_dir, key)

    def delete(self, key: str) -> None:
        if in_run := self._in_run(key):
            in_run[0].delete(in_run[1])
        else:
            sealed.delete(self.bucket, key)
            self.sealed.forget(key)

    def lease(self, key: str) -> Lease:
        in_run = self._in_run(key)
        if in_run:
            return _RunLease(self, in_run[0])
        return BucketLease(self.bucket, self.copy, key, self.check_writable, None)

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        with ExitStack() as stack:
            while True:
                try:
                    stack.enter_context(self.lease(key).hold())
                    break
                except LeaseHeld:
                    time.sleep(1)
            yield
