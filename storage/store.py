"""The store: where a workspace's files are kept. A key is a path inside the workspace, such as `runs/a/plan.json`."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from posixpath import basename, dirname
from typing import Literal

from filelock import FileLock

from ..errors import KilnError
from . import files
from .lease import Lease, confirm_lease_of
from .timing import TIMING

_WRITTEN = ".written"


class StorageFault(KilnError):
    """The store has failed, or has lost a file. Another attempt may succeed."""


class Unreachable(StorageFault):
    """The store does not answer, or answers with a server error."""


class Store:
    """A workspace's files, in a folder on a local or shared file system. A key names a file or a folder.

    This class is also the interface. `BucketStore` overrides it, and uses the folder as its working copy.
    """

    holds_whole_cache = True
    """Whether every cached output can be read at once, so that there is nothing to read ahead."""
    takes_over_quickly = False
    """Whether a process that finds a lease's holder silent waits some seconds and takes over, and is not refused."""

    def __init__(self, root: Path) -> None:
        self.root = root
        """The workspace's folder on this machine."""
        self.location = str(root)
        """The folder or the URL by which another process opens the store."""

    # Reading

    def path(self, key: str) -> Path:
        """Return where a key lies on this machine, or would. To read it, use `fetch`."""
        return self.root / key

    def fetch(self, key: str) -> Path:
        """Return a local file or folder with the key's content, downloading it if need be."""
        return self.path(key)

    def prefetch(self, keys: Iterable[str]) -> None:
        """Download these files of cached outputs side by side, as far as there is room, so that `fetch` is quick."""

    def prefetch_manifests(self, keys: Iterable[str]) -> None:
        """Download the current manifests of these cached outputs together, so that questions about each are quick."""

    def has_copy(self, key: str) -> bool:
        """Whether a file or a folder of the cache is known to need no download. It makes no request."""
        return True

    def read(self, key: str) -> bytes | None:
        """Return a small file's content, or None if there is no such file."""
        return files.read_bytes(self.path(key))

    def read_ranges(self, key: str, spans: Sequence[range]) -> Sequence[bytes]:
        """Return spans of a cached output's file, without downloading the rest. A damaged file may be an OSError."""
        with self.path(key).open("rb") as file:
            return [os.pread(file.fileno(), len(span), span.start) for span in spans]

    def checked_size(self, key: str) -> int:
        """Return the size of a cached output's file, for `read_ranges`. A damaged file may be an OSError."""
        return self.path(key).stat().st_size

    def exists(self, key: str) -> bool:
        return self.path(key).exists()

    def list(self, key: str, pattern: str = "*") -> list[str]:
        """Return the sorted keys inside a folder that match a glob pattern. Hidden names match too."""
        folder = self.path(key)
        return sorted(f"{key}/{path.relative_to(folder).as_posix()}" for path in folder.glob(pattern))

    def sizes(self, key: str) -> dict[str, int]:
        """Return the size of each file under a folder, by its name there. A single file has the empty name."""
        top = self.path(key)
        paths = (path for path in (top, *top.rglob("*")) if path.is_file())
        return {str(path).removeprefix(str(top)).lstrip("/"): path.stat().st_size for path in paths}

    # Writing

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        """Replace a small file in an existing folder, atomically. Without `durable`, a power cut may lose it."""
        confirm_lease_of(self.path(key))
        files.write_bytes(self.path(key), data, durable=durable)

    def append(self, key: str, data: bytes) -> None:
        """Add to the end of a run's journal, which has one writer."""
        with self.path(key).open("ab") as file:
            file.write(data)

    def publish(self, key: str) -> AbstractContextManager[Path]:
        """Yield an empty local folder to fill. It appears at the key whole, or not at all."""
        return files.atomic_dir(self.path(key))

    def commit(self, staging_dir: Path, key: str) -> None:
        """Like `publish`, for a checkpoint's folder that the ranks have filled. It does not wait for an upload."""
        files.replace_dir(staging_dir, self.path(key))

    def delete(self, key: str) -> None:
        """Delete a file or a folder, if it exists."""
        confirm_lease_of(self.path(key))
        self._mark(key).unlink(missing_ok=True)
        files.remove(self.path(key))

    def _mark(self, key: str) -> Path:
        path = self.path(key)
        return path.with_name(f".{path.name}{_WRITTEN}")

    def mark_written(self, key: str) -> None:
        """Leave an empty, hidden file beside a record, by which its loss shows. `delete` removes both."""
        if not self.was_written(key):
            self._mark(key).touch()

    def was_written(self, key: str) -> bool:
        return self._mark(key).exists()

    def list_written(self, key: str, pattern: str) -> Sequence[str]:
        """Like `list`, with the records that have been lost since they were marked. The pattern names files."""
        folders, slash, names = pattern.rpartition("/")
        marks = Store.list(self, key, f"{folders}{slash}.{names}{_WRITTEN}")
        marked = (f"{dirname(mark)}/{basename(mark)[1:].removesuffix(_WRITTEN)}" for mark in marks)
        return sorted({*self.list(key, pattern), *marked})

    def make_durable(self, key: str, *, in_haste: bool = False) -> None:
        """Return once what this machine has written of a run would outlive it, or raise. `in_haste` gives up sooner."""

    def is_durable(self, key: str) -> bool:
        """Whether a run's checkpoints and export on this machine would outlive it."""
        return True

    def durable_bytes(self, key: str) -> float:
        """Return how much of a journal would outlive this machine."""
        return math.inf

    # Keeping writers apart

    def lease(self, key: str) -> Lease:
        """Return the lease that gives a folder one writer."""
        return Lease(self.path(key))

    def lock(self, key: str) -> AbstractContextManager[object]:
        """Wait until no other process is in a block with this key."""
        return FileLock(self.path(key))

    def check_writable(self) -> None:
        """Raise an InputError if the store cannot keep two writers apart."""

    # A run's attempts

    def begin_attempt(self, key: str) -> str:
        """Create the next numbered folder in a run's `attempts` or `jobs`, and return its key.

        Of several processes that try for one number, only one succeeds.
        """
        numbers = [int(earlier.rpartition("/")[2]) for earlier in self.list(key, "[0-9]*")]
        attempt_key = f"{key}/{1 + max(numbers, default=0):04d}"
        self.claim(attempt_key)
        return attempt_key

    def claim(self, key: str) -> None:
        """Create a folder in a run, or raise if another process has."""
        self.path(key).mkdir(parents=True)

    def exchange_records(self, key: str) -> None:
        """Show other machines this one's records of a run, and see theirs: now, and not within a few seconds."""

    def has_lost_attempt(self, key: str) -> bool:
        """Whether the local files of an attempt that began on this machine have been deleted under it."""
        return False

    def recover_attempt(self, key: str, record_cause: Callable[[str], None]) -> None:
        """If `has_lost_attempt`, bring back the run's durable files, and call `record_cause` with what happened."""

    def is_fault(self, error: Exception) -> bool:
        """Whether the store is to blame for an error, so that another attempt may succeed."""
        return isinstance(error, StorageFault)

    def explain_missing(self, what: str) -> str | None:
        """Return a harmless reason why none of some written files is there, or None if they can only be lost."""
        return None

    # Other machines

    @property
    def poll_seconds(self) -> float:
        """The pause between two looks at something that another machine may change."""
        return TIMING.poll

    def is_shared(self, path: Path) -> bool:
        """Whether the workspace's other machines can be expected to see a local path as this one does."""
        return True

    def unfit_for(self, place: Literal["cluster", "container"]) -> str | None:
        """Say what processes in such a place would need instead of this store, or return None if they can use it."""
        if place == "container":
            return "a workspace in a bucket, since a container's disk is lost: give --workspace URL"
        return None

    # Disk space

    @property
    def disk_limit(self) -> float:
        """The most bytes that the cache takes on this machine's disk."""
        return math.inf

    def has_room_for(self, keys: Iterable[str], share: float) -> bool:
        """Whether these files of cached outputs take at most a share of the `disk_limit`."""
        return True

    def evict(self, key: str) -> bool:
        """Drop the local copy of a folder that has a manifest, and return True, if `fetch` can bring it again."""
        return False

    def leftovers(self, key: str) -> Sequence[str]:
        """Return the keys of the folders inside one that interrupted writes and deletions left behind."""
        return [hidden for hidden in Store.list(self, key, ".*") if self.path(hidden).is_dir()]

    def never_began(self, key: str) -> bool:
        """Whether a run's folder without a manifest is surely what a creation left when it was cut short."""
        return False

    def abandoned_uploads(self, key: str, *, abort: bool) -> Sequence[tuple[str, int]]:
        """Return the key and size of each upload under an idle folder that never ended. With `abort`, end them."""
        return []
