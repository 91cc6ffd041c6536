"""A Store in a bucket. What happens to a key depends on where it lies.

A run's folder has a mirror. The cache's outputs, bases and deployed recipes are sealed folders. The few other records
are read from the bucket, and written to it, each time.
"""

import math
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from ...errors import KilnError
from .. import files
from ..formats import manifest
from ..formats.manifest import FileEntry
from ..lease import RECORD, Lease, LeaseHeld, confirm_lease_of
from ..store import Store
from ..threads import in_parallel
from ..timing import TIMING
from . import multipart, sealed, working_copy
from .client import Bucket, keep_trying
from .connection import checked_url, is_valid_key
from .lease import BucketLease, require_usable
from .mirror import Mirror, RunLease
from .records import INIT_MODEL, LOCAL_ONLY, SEALED
from .sealed import SealedFolders
from .working_copy import WorkingCopy

_SEALED_PARENT = re.compile(r"cache/(?!datasets\b)[^/.]+|recipes|bases")
_IN_SEALED = re.compile(rf"((?:{_SEALED_PARENT.pattern})/[^/]+)/?(.*)")
_IN_RUN = re.compile(r"(runs/[^/]+)/?(.*)")
_ATTEMPT_MARK = ".created-here"  # it is never uploaded, so unlike the records it stays away after a wipe

_opened: dict[tuple[Path, str, Any], "BucketStore"] = {}


def open_store(location: str | Path) -> Store:
    """Return the store at a URL, or in a folder. A folder that is a working copy stands for its bucket."""
    if isinstance(location, Path):
        root = location
        url = working_copy.url_of(root)
        if url is None:
            return Store(root)
    else:
        url = checked_url(location)
        root = working_copy.root_for(url)
    store = BucketStore(url, root)
    # One object in each process, since that knows which runs the process is attached to.
    return _opened.setdefault((root, store.copy.id, store.bucket.connection), store)


@lru_cache(maxsize=2)
def _open_in_worker(url: str, surveyed_at: float) -> "BucketStore":
    """Return a worker's store. `surveyed_at` only keys the cache: what it has seen holds for one stage."""
    return BucketStore(url, working_copy.root_for(url))


class BucketStore(Store):
    """A Store whose record is a bucket. `root` is this machine's working copy."""

    holds_whole_cache = False
    takes_over_quickly = True

    def __init__(self, url: str, root: Path) -> None:
        super().__init__(root)
        self.location = url
        self.bucket = Bucket(url)
        self.copy = WorkingCopy(url, root)
        self.sealed = SealedFolders(self.bucket, self.copy)
        self.damaged: set[str] = set()
        """The keys that `prefetch` has found missing, or unlike their hashes."""
        self._mirrors: dict[str, Mirror] = {}
        self._is_checked = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is sent the store opens it with its own credentials, and its own working copy."""
        return _open_in_worker, (self.location, self.sealed.surveyed_at)

    def _in_run(self, key: str) -> tuple[Mirror | None, str]:
        """Return the mirror of the run that a key lies in, if there is one, and the key's name in that run."""
        match = _IN_RUN.fullmatch(key)
        if match is None or not is_valid_key(key):
            return None, ""
        if match[1] not in self._mirrors:
            self._mirrors.setdefault(match[1], Mirror(self.bucket, self.copy, match[1]))  # threads may race here
        return self._mirrors[match[1]], match[2]

    def _mirror(self, key: str, *, to_write: bool = False) -> tuple[Mirror, str]:
        """Like `_in_run`, for a key that has to lie in a run. `to_write` also requires the run's lease."""
        mirror, name = self._in_run(key)
        assert mirror, f"{key} is in no run"
        assert mirror.uploader or not to_write, f"{key} is written without its run's lease"
        return mirror, name

    def _entries(self, keys: Iterable[str]) -> dict[str, FileEntry]:
        """Return the manifests' entries for these files of cached outputs. Files that none lists are left out."""
        keys = list(keys)
        folders = [key.rpartition("/")[0] for key in keys]
        listed = zip(keys, in_parallel(self.sealed.entries, folders), strict=True)
        return {key: entry for key, entries in listed if (entry := entries.get(key.rpartition("/")[2]))}

    # Reading

    def fetch(self, key: str) -> Path:
        mirror, name = self._in_run(key)
        if mirror:
            mirror.fetch(name)
        elif match := _IN_SEALED.fullmatch(key):
            self.sealed.fetch(match[1], match[2])
        elif is_valid_key(key) and (stored := self.bucket.get(key)):
            self.path(key).parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(self.path(key), stored.data)
        return self.path(key)

    def prefetch(self, keys: Iterable[str]) -> None:
        entries = self._entries(keys)
        totals = zip(entries, accumulate(entry.size for entry in entries.values()), strict=True)
        wanted = {key: entries[key] for key, total in totals if total <= self.copy.limit and key not in self.damaged}
        self.damaged |= sealed.download(self.bucket, self.copy, wanted)

    def prefetch_manifests(self, keys: Iterable[str]) -> None:
        for parent in {key.rpartition("/")[0] for key in keys}:
            self.sealed.survey(parent)

    def has_copy(self, key: str) -> bool:
        # Each window of tokens asks this, so it has to be quick.
        return key.rpartition("/")[0] in self.sealed.trusted and self.copy.is_verified(key, as_last_seen=True)

    def read(self, key: str) -> bytes | None:
        if self._in_run(key)[0] or _IN_SEALED.fullmatch(key):
            return files.read_bytes(self.fetch(key))
        stored = self.bucket.get(key)
        return stored.data if stored else None

    def read_ranges(self, key: str, spans: Sequence[range]) -> Sequence[bytes]:
        if key in self.damaged:
            raise OSError("it is missing, or has another hash than its manifest says")
        try:
            return self.bucket.get_ranges(key, spans)
        except FileNotFoundError:
            raise OSError("it is missing") from None

    def checked_size(self, key: str) -> int:
        entry = self._entries([key]).get(key)
        if entry is None or entry.size != self.bucket.size(key):
            raise OSError("it is missing, or has another size than its manifest says")
        return entry.size

    def exists(self, key: str) -> bool:
        mirror, name = self._in_run(key)
        if mirror:
            mirror.refresh()
            return super().exists(key) or mirror.has_left_in_bucket(name)
        if match := _IN_SEALED.fullmatch(key):
            return self.sealed.open(match[1]) and (not match[2] or match[2] in self.sealed.sizes(match[1]))
        return is_valid_key(key) and bool(self.bucket.folders(key) or self.bucket.list(key) or self.bucket.get(key))

    def list(self, key: str, pattern: str = "*") -> list[str]:
        if mirror := self._in_run(key)[0]:
            mirror.refresh()
            return super().list(key, pattern)
        if _SEALED_PARENT.fullmatch(key):
            names = [folder.rpartition("/")[2] for folder in self.sealed.survey(key)]
        elif key == "runs":
            names = [*self.bucket.folders(key)]
        else:
            depth = 1 + pattern.count("/")
            names = ["/".join(name.split("/")[:depth]) for name in self.bucket.list(key)]
        return sorted({f"{key}/{name}" for name in names if fnmatchcase(name, pattern)})

    def sizes(self, key: str) -> dict[str, int]:
        in_bucket = self.sealed.sizes(key)
        if not in_bucket and (size := self.bucket.size(key)) is not None:
            return {"": size}
        return in_bucket or super().sizes(key)

    # Writing

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        mirror, name = self._in_run(key)
        if mirror and LOCAL_ONLY.fullmatch(name):
            files.write_bytes(self.path(key), data, durable=durable)
        elif mirror and mirror.uploader:
            mirror.records.writes.write(name, data, durable=durable)
        else:
            confirm_lease_of(self.path(key))
            self.bucket.put(key, data)
            if mirror:
                mirror.refresh(now=True)

    def append(self, key: str, data: bytes) -> None:
        mirror, name = self._mirror(key, to_write=True)
        mirror.append(name, data)

    @contextmanager
    def publish(self, key: str) -> Iterator[Path]:
        folder = self.path(key)
        if self._in_run(key)[0]:
            _, name = self._mirror(key, to_write=True)
            with super().publish(key) as staging_dir:
                yield staging_dir
            init_model_sizes = sealed.upload(self.bucket, folder, key) if name == INIT_MODEL else {}
            for file_key in init_model_sizes:
                self.copy.note_verified(file_key)
            self.make_durable(key)
            self.copy.use(init_model_sizes)
            return
        staging_dir = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}")
        try:
            with files.naming_full_disk(folder):
                staging_dir.mkdir(parents=True)
                yield staging_dir
                self.sealed.commit(staging_dir, key)
            self.damaged = set()
        finally:
            shutil.rmtree(staging_dir, ignore_errors=True)

    def commit(self, staging_dir: Path, key: str) -> None:
        mirror, name = self._mirror(key, to_write=True)
        mirror.require_earlier_writes()
        mirror.records.forget_deletion(name)
        self.copy.forget(key)
        super().commit(staging_dir, key)

    def delete(self, key: str) -> None:
        mirror, name = self._in_run(key)
        if mirror:
            mirror.delete(name)
        else:
            confirm_lease_of(self.path(key))
            sealed.delete(self.bucket, key)
            self.sealed.forget(key)

    def mark_written(self, key: str) -> None:
        """A bucket gets no marks: one could arrive before its record, from a machine that then vanishes."""

    def was_written(self, key: str) -> bool:
        return False

    def make_durable(self, key: str, *, in_haste: bool = False) -> None:
        mirror, _ = self._in_run(key)
        if mirror and mirror.uploader:
            mirror.uploader.flush(in_haste=in_haste)

    def is_durable(self, key: str) -> bool:
        mirror, _ = self._mirror(key)
        mirror.refresh()
        return all(mirror.records.sealed_folders().values())

    def durable_bytes(self, key: str) -> float:
        mirror, name = self._mirror(key)
        mirror.refresh()
        return mirror.records.state().synced(name).stored_bytes

    # Keeping writers apart

    def lease(self, key: str) -> Lease:
        if mirror := self._in_run(key)[0]:
            return RunLease(self, mirror)
        return BucketLease(self, self.bucket, self.copy, key)

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        with ExitStack() as stack:
            keep_trying(lambda: stack.enter_context(self.lease(key).hold()), LeaseHeld, math.inf)
            yield

    def check_writable(self) -> None:
        if not self._is_checked:
            self.copy.limit  # noqa: B018  # a wrong LMKILN_SCRATCH_GB is refused before any work too
            require_usable(self.bucket)
            self._is_checked = True

    # A run's attempts

    def begin_attempt(self, key: str) -> str:
        self._mirror(key)[0].settle()
        return super().begin_attempt(key)

    def claim(self, key: str) -> None:
        mirror, name = self._mirror(key)
        mirror.claim(name)
        self.path(f"{key}/{_ATTEMPT_MARK}").touch()

    def exchange_records(self, key: str) -> None:
        mirror, _ = self._in_run(key)
        if mirror and mirror.uploader:
            with suppress(KilnError, OSError):  # the uploader's thread tries again, and reports a lasting failure
                mirror.uploader.sync()
        elif mirror:
            mirror.refresh(now=True)

    def has_lost_attempt(self, key: str) -> bool:
        return not self.path(f"{key}/{_ATTEMPT_MARK}").exists()

    def recover_attempt(self, key: str, record_cause: Callable[[str], None]) -> None:
        def recover() -> None:
            self._mirror(key)[0].settle()
            record_cause("this machine's working copy was deleted")

        if self.has_lost_attempt(key):
            keep_trying(recover, FileNotFoundError, TIMING.wipe)  # the deletion may still be going on

    def is_fault(self, error: Exception) -> bool:
        # safetensors names the missing file only in its message.
        return super().is_fault(error) or (isinstance(error, FileNotFoundError) and str(self.root) in str(error))

    def explain_missing(self, what: str) -> str:
        return f"none of {what} has reached the bucket"

    # Other machines

    @property
    def poll_seconds(self) -> float:
        return TIMING.bucket_poll

    def is_shared(self, path: Path) -> bool:
        return False

    def unfit_for(self, place: Literal["cluster", "container"]) -> str | None:
        if place == "cluster":
            return "a workspace in a folder that the cluster's nodes share, and not a bucket"
        return None

    # Disk space

    @property
    def disk_limit(self) -> float:
        return self.copy.limit

    def has_room_for(self, keys: Iterable[str], share: float) -> bool:
        return sum(entry.size for entry in self._entries(keys).values()) <= share * self.copy.limit

    def evict(self, key: str) -> bool:
        mirror, name = self._in_run(key)
        if mirror:
            return mirror.evict(name)
        self.sealed.forget(key)
        return True

    def leftovers(self, key: str) -> Sequence[str]:
        """Return the local leftovers, and the bucket's folders that are hidden or lack the manifest that they need."""
        listing = self.bucket.list(key)

        def is_leftover(folder: str) -> bool:
            lacks_manifest = f"{folder}/{manifest.NAME}" not in listing
            mirror, name = self._in_run(f"{key}/{folder}")
            if mirror:
                return bool(LOCAL_ONLY.fullmatch(name) or (SEALED.fullmatch(name) and lacks_manifest))
            return folder.startswith(".") or lacks_manifest

        folders = {name.partition("/")[0] for name in listing if "/" in name}
        return sorted({*super().leftovers(key), *(f"{key}/{folder}" for folder in folders if is_leftover(folder))})

    def never_began(self, key: str) -> bool:
        names = self.sizes(key)  # a run that is being copied into the bucket has no lease, or has attempts
        return RECORD in names and not any(name.startswith("attempts/") for name in names)

    def abandoned_uploads(self, key: str, *, abort: bool) -> Sequence[tuple[str, int]]:
        return multipart.abandoned_uploads(self.bucket, key, abort=abort)
