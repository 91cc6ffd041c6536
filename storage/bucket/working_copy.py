"""A machine's working copy of a workspace: where it is, and which of its files go when it reaches its size limit."""

import fcntl
import os
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, TypeAdapter

from ...errors import InputError
from .. import checksummed, files
from ..store import StorageFault
from ..timing import TIMING

MIRRORS = ".mirrors"
"""The folder with the notes of what has been exchanged of each run."""
_MARKER = ".bucket.json"
_VERIFIED = ".verified"
_SCHEMA = """
    PRAGMA synchronous = OFF;
    PRAGMA journal_mode = TRUNCATE;
    CREATE TABLE IF NOT EXISTS copies (path TEXT PRIMARY KEY, size, used, counts_from, pinned_by);
    CREATE INDEX IF NOT EXISTS by_use ON copies (used);
    CREATE INDEX IF NOT EXISTS by_pin ON copies (pinned_by);
"""


class _Marker(BaseModel, extra="forbid"):
    """What makes a folder a working copy."""

    url: str
    id: str


_MARKER_SHAPE = TypeAdapter(_Marker)


def _stamp(path: Path) -> bytes:
    stat = path.stat()
    return f"{stat.st_size} {stat.st_mtime_ns}".encode()


def root_for(url: str) -> Path:
    """Return the folder of this machine's working copy. The same URL on another server gets another folder."""
    server = [os.environ.get(name) for name in ("AWS_ENDPOINT_URL", "AZURE_STORAGE_ACCOUNT_NAME")]
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    scratch = Path(os.environ.get("LMKILN_SCRATCH") or user_cache / "lmkiln").expanduser().resolve()
    return scratch / f"{files.slug(url)}-{files.digest([url, server])[:8]}"


def url_of(root: Path) -> str | None:
    """Return the workspace that a folder is a working copy of, if it is one."""
    if not any(os.access(root / name, os.R_OK) for name in (_MARKER, MIRRORS)):
        return None
    stored = files.read_bytes(root / _MARKER)
    if marker := checksummed.decode_as(_MARKER_SHAPE, stored):
        return marker.url
    problem = "missing" if stored is None else "damaged"
    raise StorageFault(f"{root / _MARKER} is {problem}. Give the bucket's URL as the workspace, which repairs it")


class WorkingCopy:
    """The local folder `root`. A ledger lists those of its large files that the bucket has too, which may be evicted.

    The ledger and the limit are one for all working copies in a scratch folder. Losing the ledger costs only time.
    """

    def __init__(self, url: str, root: Path) -> None:
        self.root = root
        self._url = url
        self._verified: set[str] = set()  # the keys that `is_verified` has found so
        self.id = secrets.token_hex(8)
        """Tells this copy from those of other machines, and from an earlier one that was wiped."""
        try:
            self.id = self.mark()
        except OSError as error:
            raise InputError(
                f"{root.parent} cannot hold a working copy ({error.strerror}): set LMKILN_SCRATCH"
            ) from None

    def _read_marker(self) -> _Marker | None:
        marker = checksummed.decode_as(_MARKER_SHAPE, files.read_bytes(self.root / _MARKER))
        return marker if marker and marker.url == self._url else None

    def mark(self) -> str:
        """Create the folder and its marker, unless that is there and whole. Return the id in the marker.

        A damaged marker gets this object's id. If that is new, the copy holds no lease, so it uploads nothing old.
        """
        if marker := self._read_marker():
            return marker.id
        with self.lock("marker"):
            if marker := self._read_marker():
                return marker.id
            files.write_bytes(self.root / _MARKER, checksummed.encode({"url": self._url, "id": self.id}))
        return self.id

    def note_verified(self, key: str) -> None:
        """Note that a large file is as the bucket has it, for as long as its size and its time stay the same."""
        note = self.root / _VERIFIED / key
        with suppress(OSError):  # then the file is hashed once more
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(_stamp(self.root / key))

    def is_verified(self, key: str, *, as_last_seen: bool = False) -> bool:
        """Whether a large file is there, and unchanged since `note_verified`. `as_last_seen` is quicker."""
        if as_last_seen and key in self._verified:
            return os.access(f"{self.root}/{key}", os.F_OK)
        self._verified.discard(key)
        with suppress(OSError):
            if _stamp(self.root / key) == (self.root / _VERIFIED / key).read_bytes():
                self._verified.add(key)
        return key in self._verified

    def lock(self, name: str) -> FileLock:
        """Return a lock among the processes and threads that use this copy."""
        return FileLock(self.root / ".locks" / files.digest(name)[:16])

    def share_lock(self, name: str) -> None:
        """Hold a lock for as long as this process lives, together with any others that do so."""
        fcntl.flock(os.open(self.lock(name).lock_file, os.O_RDWR | os.O_CREAT), fcntl.LOCK_SH)

    @cached_property
    def limit(self) -> int:
        """The bytes that evictable files may take: `LMKILN_SCRATCH_GB`, or else half of the disk."""
        text = os.environ.get("LMKILN_SCRATCH_GB")
        if not text:
            return shutil.disk_usage(self.root).total // 2
        try:
            if (limit := int(float(text) * 1e9)) > 0:
                return limit
        except (ValueError, OverflowError):
            pass
        raise InputError(f"LMKILN_SCRATCH_GB: {text!r} is not a number of gigabytes above 0, such as 50 or 0.5")

    def _in_ledger(self, work: Callable[[sqlite3.Connection], object]) -> None:
        """Do one transaction. A ledger that is damaged starts again, and one on a full disk misses this change."""
        path = self.root.parent / ".ledger.db"
        with FileLock(path.with_suffix(".lock")).acquire(poll_interval=0.005):
            try:
                with closing(sqlite3.connect(path)) as ledger, ledger:
                    ledger.executescript(_SCHEMA)
                    work(ledger)
            except sqlite3.OperationalError:
                pass
            except sqlite3.DatabaseError:
                path.unlink(missing_ok=True)

    def use(self, sizes: Mapping[str, int], *, pin: bool = False) -> None:
        """Enter files, by key, as just used, and evict the least recently used others to stay within the limit.

        With `pin`, the files stay until this thread pins others, so that it can open them. A run's own files, such as
        a checkpoint, are opened by several processes in turn, so for some minutes they neither go nor count.
        """
        now = time.time()
        thread = f"{os.getpid()} {threading.get_ident()}"

        def enter_and_evict(ledger: sqlite3.Connection) -> None:
            if pin:
                ledger.execute("UPDATE copies SET pinned_by = NULL WHERE pinned_by = ?", [thread])
            for key, size in sizes.items():
                counts_from = now + TIMING.run_file_pin if key.startswith("runs/") else now
                ledger.execute(
                    "INSERT INTO copies VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (path) DO UPDATE "
                    "SET size = ?2, used = ?3, counts_from = ?4, pinned_by = coalesce(?5, pinned_by)",
                    [f"{self.root.name}/{key}", size, now, counts_from, thread if pin else None],
                )
            (total,) = ledger.execute("SELECT total(size) FROM copies WHERE counts_from <= ?", [now]).fetchone()
            if total <= self.limit:
                return
            oldest_first = ledger.execute(
                "SELECT path, size FROM copies WHERE counts_from <= ?1 AND used < ?1 "
                "AND (pinned_by IS NULL OR used < ?2) ORDER BY used",
                [now, now - TIMING.cache_file_pin],
            )
            evicted = []
            while total > self.limit and (row := oldest_first.fetchone()):
                (self.root.parent / row[0]).unlink(missing_ok=True)
                evicted.append(row[:1])
                total -= row[1]
            ledger.executemany("DELETE FROM copies WHERE path = ?", evicted)

        self._in_ledger(enter_and_evict)

    def forget(self, key: str) -> None:
        """Take a folder's files out of the ledger: they are gone, or the bucket does not have them yet."""
        folder = f"{self.root.name}/{key}"
        bounds = [f"{folder}/", f"{folder}0"]  # all paths inside the folder, since `0` is the character after `/`
        self._in_ledger(lambda ledger: ledger.execute("DELETE FROM copies WHERE path > ? AND path < ?", bounds))

    def remove(self, key: str) -> None:
        """Delete a file or a folder of the copy."""
        path = self.root / key
        if path.is_dir():
            self.forget(key)
            shutil.rmtree(self.root / _VERIFIED / key, ignore_errors=True)
        files.remove(path)
