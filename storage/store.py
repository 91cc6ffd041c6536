"""The store: where a workspace's files are kept. A key is a path inside the workspace, such as `runs/a/plan.json`."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from . import files
from .lease import Lease


class Mirror:
    """The way of a run's local folder to the store's record of it. A process that holds the run's lease is attached.

    This class is that of a folder which is the record itself, and so has nothing to do.
    """

    def attach(self) -> None:
        """Use the local folder alone from now on, as a process that the lease's holder or a further node started."""

    def joined(self) -> AbstractContextManager[None]:
        """Be attached for the block, as a further node of the attempt that is running."""
        return nullcontext()

    def sync(self) -> None:
        """Try once to exchange the small files now, and not within a few seconds."""

    def flush(self, *, in_haste: bool = False) -> None:
        """Return once the record has all that this machine can give it, or raise. `in_haste` gives up sooner."""

    def settle(self) -> None:
        """Make the local folder and the record alike, before an attempt."""

    def has_unsent(self) -> bool:
        """Whether a holder on this machine has left a checkpoint or an export that the record lacks."""
        return False

    def stored_bytes(self, name: str) -> int | None:
        """Return how much of a journal the record has, or None if it always has all."""
        return None


class Store(Protocol):
    """What runs and the cache need of storage. A key names a file or a folder."""

    @property
    def location(self) -> str:
        """The folder or the URL by which another process opens it."""

    @property
    def is_remote(self) -> bool:
        """Whether `root` is only a working copy, which other machines do not see."""

    @property
    def root(self) -> Path:
        """The workspace's folder on this machine."""

    def path(self, key: str) -> Path:
        """Return where a key lies on this machine, or would. To read it, use `fetch`."""

    def fetch(self, key: str) -> Path:
        """Return a local file or folder with the key's content, so that shards can be memory-mapped."""

    def prefetch(self, keys: Iterable[str]) -> None:
        """Make `fetch` quick for these files of cached outputs."""

    def evict(self, key: str) -> bool:
        """Drop the local copy of a folder that has a manifest, and return True, if `fetch` can bring it again."""

    def exists(self, key: str) -> bool: ...

    def sizes(self, key: str) -> dict[str, int]:
        """Return the size of each file under a folder, by its name there. A file's own has the empty name."""

    def leftovers(self, key: str) -> Sequence[str]:
        """Return the keys of the folders inside one that interrupted writes and deletions left behind."""

    def list(self, key: str, pattern: str = "*") -> list[str]:
        """Return the sorted keys inside a folder that match a glob pattern. Hidden names match too."""

    def read(self, key: str) -> bytes | None:
        """Return a small file's content, or None if there is no such file."""

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        """Replace a small file in an existing folder, atomically. Without `durable`, a power cut may lose it."""

    def append(self, key: str, data: bytes) -> None:
        """Add to the end of a run's file that has one writer."""

    def claim(self, key: str) -> None:
        """Create a folder in a run. Of several processes that try, only one succeeds."""

    def publish(self, key: str) -> AbstractContextManager[Path]:
        """Yield an empty local folder to fill. It appears at the key whole, or not at all."""

    def commit(self, staging_dir: Path, key: str) -> None:
        """Like `publish`, for a checkpoint's folder that the ranks have filled. It does not wait for an upload."""

    def delete(self, key: str) -> None:
        """Delete a file or a folder, if it exists."""

    def lease(self, key: str) -> Lease:
        """Return the lease that gives a folder one writer."""

    def lock(self, key: str) -> AbstractContextManager[object]:
        """Wait until no other process is in a block with this key."""

    def mirror(self, key: str) -> Mirror:
        """Return a run's."""

    def check_writable(self) -> None:
        """Raise an InputError if the store cannot keep two writers apart."""


@dataclass(frozen=True)
class LocalStore:
    """A Store in a folder on a local or shared file system."""

    root: Path
    is_remote = False

    @property
    def location(self) -> str:
        return str(self.root)

    def path(self, key: str) -> Path:
        return self.root / key

    def fetch(self, key: str) -> Path:
        return self.path(key)

    def prefetch(self, keys: Iterable[str]) -> None:
        pass

    def evict(self, key: str) -> bool:
        return False

    def exists(self, key: str) -> bool:
        return self.path(key).exists()

    def sizes(self, key: str) -> dict[str, int]:
        top = self.path(key)
        paths = (path for path in (top, *top.rglob("*")) if path.is_file())
        return {str(path).removeprefix(str(top)).lstrip("/"): path.stat().st_size for path in paths}

    def leftovers(self, key: str) -> Sequence[str]:
        return [hidden for hidden in self.list(key, ".*") if self.path(hidden).is_dir()]

    def list(self, key: str, pattern: str = "*") -> list[str]:
        folder = self.path(key)
        return sorted(f"{key}/{path.relative_to(folder).as_posix()}" for path in folder.glob(pattern))

    def read(self, key: str) -> bytes | None:
        return files.read_bytes(self.path(key))

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        files.write_bytes(self.path(key), data, durable=durable)

    def append(self, key: str, data: bytes) -> None:
        with self.path(key).open("ab") as file:
            file.write(data)

    def claim(self, key: str) -> None:
        self.path(key).mkdir(parents=True)

    def publish(self, key: str) -> AbstractContextManager[Path]:
        return files.atomic_dir(self.path(key))

    def commit(self, staging_dir: Path, key: str) -> None:
        files.replace_dir(staging_dir, self.path(key))

    def delete(self, key: str) -> None:
        files.remove(self.path(key))

    def lease(self, key: str) -> Lease:
        return Lease(self.path(key))

    def lock(self, key: str) -> FileLock:
        return FileLock(self.path(key))

    def mirror(self, key: str) -> Mirror:
        return Mirror()

    def check_writable(self) -> None:
        pass


@dataclass(frozen=True)
class JsonRecord:
    """A small JSON file in a store, which is always replaced whole."""

    store: Store
    key: str

    def read(self, default: Any = None) -> Any:
        """Return the value; `default` if the file is missing or unreadable."""
        return files.decode_json(self.store.read(self.key), default)

    def write(self, value: Any, *, durable: bool = True) -> None:
        self.store.write(self.key, files.encode_json(value), durable=durable)

    def delete(self) -> None:
        self.store.delete(self.key)
