"""A lease on a folder, so that it has one writer at a time.

On one machine the kernel knows at once that a holder has died, through a file lock. From another machine only the
heartbeat tells, so a holder that was frozen for long may wake up to find that it was replaced: see `Lease.lost`.
No decision rests on comparing one machine's clock with another's.
"""

import errno
import fcntl
import logging
import os
import secrets
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple, NotRequired

from filelock import FileLock, Timeout
from pydantic import ConfigDict, TypeAdapter, with_config
from typing_extensions import TypedDict  # before Python 3.12, pydantic cannot read the standard one

from ..errors import KilnError, Stopped
from . import checksummed, files
from .threads import in_background
from .timing import TIMING, Stopwatch

log = logging.getLogger(__name__)

RECORD = "holder.json"
_TURN = ".taking"


class LeaseHeld(KilnError):
    """Another process holds the lease."""


class LeaseLost(Stopped):
    """Another machine has taken the lease, so this one may write nothing more."""


@with_config(ConfigDict(extra="forbid"))
class Holder(TypedDict):
    """The process that holds a lease. `beat` is the time of its last heartbeat, by its own clock."""

    host: str
    pid: int
    token: str
    beat: float
    # Only in a bucket:
    copy: NotRequired[str]  # the id of the holder's working copy
    leaving: NotRequired[bool]  # whether it is only uploading the last of its work
    released: NotRequired[bool]


UNKNOWN = Holder(host="", pid=0, token="", beat=0)
"""Stands for the holder of a damaged record. If that process lives, its next heartbeat repairs the record."""

_HOLDER = TypeAdapter(Holder)
_held: dict[Path, "Lease"] = {}  # by this process, by their folders


def new_holder() -> Holder:
    """Return this process's record, with a new token."""
    return Holder(host=socket.gethostname(), pid=os.getpid(), token=secrets.token_hex(8), beat=time.time())


def decode_holder(data: bytes) -> Holder:
    """Return the holder that a record names, or UNKNOWN if the record is damaged."""
    return checksummed.decode_as(_HOLDER, data) or UNKNOWN


def confirm_lease_of(path: Path) -> None:
    """Raise LeaseLost if this process holds the lease of a record's folder, and has been replaced."""
    if lease := _held.get(path.parent):
        lease.confirm()


def is_locked(lock: FileLock) -> bool:
    """Whether somebody holds the lock. It waits a moment, since another process may be asking too."""
    try:
        with lock.acquire(timeout=0.1, poll_interval=0.02):
            return False
    except Timeout:
        return True
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES):
            raise
    try:  # a process that may not write the lock's file can still ask for a shared lock
        with Path(lock.lock_file).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _file_system_time(folder: Path) -> float:
    """Return the time by the clock that stamps a folder's files, which on NFS is the server's."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".clock-") as probe:
            return os.fstat(probe.fileno()).st_mtime
    except OSError:  # a process that cannot write there can only report what it sees
        return time.time()


def _watch_seconds() -> float:
    """Return for how long a silent holder is watched before it is replaced, whatever the clocks say."""
    return min(TIMING.folder_lease_watch, TIMING.folder_lease_stale)


class _Stored(NamedTuple):
    """A folder's record. `modified` is by the file system's clock."""

    holder: Holder
    modified: float


class Lease:
    """The right to write one folder. The constructor acquires nothing: call `hold`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._record = folder / RECORD
        self._identity: Holder | None = None  # while this object holds the lease
        self._renewed = Stopwatch()
        self._lost = False

    def _read(self) -> _Stored | None:
        try:
            with self._record.open("rb") as file:  # NFS caches a `stat`, and asks the server at an `open`
                return _Stored(decode_holder(file.read()), os.fstat(file.fileno()).st_mtime)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _local_lock(self) -> FileLock:
        # A lock for each host: a network file system may keep a vanished machine's lock for a long time.
        return FileLock(self._folder / f".lock-{files.slug(socket.gethostname())}")

    def _locked_here(self) -> AbstractContextManager[object]:
        try:
            return self._local_lock().acquire(timeout=2)  # another process's `holder` may be probing the lock
        except Timeout:
            raise LeaseHeld(f"{self._folder.name} is already running on this machine") from None

    def _is_here(self, record: Holder) -> bool:
        """Whether the holder is, or was, a process that takes the `_local_lock`."""
        return is_locked(self._local_lock()) if record is UNKNOWN else record["host"] == socket.gethostname()

    def _held_by(self, holder: Holder) -> LeaseHeld:
        process = "" if holder is UNKNOWN else f", as process {holder['pid']} on {holder['host']}"
        return LeaseHeld(f"{self._folder.name} is already running{process}")

    def _announce_wait(self, holder: Holder) -> None:
        process = "a process" if holder is UNKNOWN else f"process {holder['pid']} on {holder['host']}"
        log.info("%s was held by %s; waiting to see whether it still is", self._folder.name, process)

    def _seconds_until_stale(self, stored: _Stored) -> float:
        return stored.modified + TIMING.folder_lease_stale - _file_system_time(self._folder)

    def holder(self) -> Holder | None:
        """Return the live holder, if there is one. It does not wait."""
        stored = self._read()
        if stored is None:
            return None
        is_here = self._is_here(stored.holder)
        is_live = is_locked(self._local_lock()) if is_here else self._seconds_until_stale(stored) > 0
        return stored.holder if is_live else None

    def _wait_until_free(self) -> _Stored | None:
        """Return the record of a holder that is gone, or None if there is no record. Raise LeaseHeld for a live one."""
        stored = self._read()
        if stored is None:
            return None
        if self._is_here(stored.holder):
            if is_locked(self._local_lock()):
                raise self._held_by(stored.holder)
            return stored
        seconds_left = self._seconds_until_stale(stored)
        if seconds_left > 0 and abs(time.time() - stored.holder["beat"]) < TIMING.folder_lease_stale:
            raise self._held_by(stored.holder)
        self._announce_wait(stored.holder)
        # Some file systems, such as Lustre, stamp a file with its writer's clock. So only silence that is seen counts.
        free_at = time.monotonic() + max(_watch_seconds(), min(seconds_left, TIMING.folder_lease_stale))
        while True:
            is_due = time.monotonic() >= free_at
            current = self._read()
            if current and current != stored:
                raise self._held_by(current.holder)
            if current is None or is_due:
                return current
            time.sleep(TIMING.poll)

    def require_free(self) -> None:
        """Raise LeaseHeld, naming the holder, if there is one. A holder that may have vanished is watched first."""
        self._wait_until_free()

    def _note_holder(self, holder: Holder) -> bool:
        """Take in whom the record names, or UNKNOWN if it is damaged or missing. Return whether the lease is lost."""
        if holder is UNKNOWN:  # after a silence, another process may have come and gone
            self._lost |= self._renewed.seconds() >= _watch_seconds()
        elif identity := self._identity:
            self._lost |= holder["token"] != identity["token"]
        return self._lost

    def lost(self) -> bool:
        """Whether another process has taken the lease while this object held it. Its holder must then stop."""
        if self._identity:
            with suppress(OSError):  # a record that is unreadable just now is no sign of that
                stored = self._read()
                self._note_holder(stored.holder if stored else UNKNOWN)
        return self._lost

    def confirm(self) -> None:
        """Raise LeaseLost if the lease is lost. Call it before a write that a replaced holder must not make."""
        if self.lost():
            raise LeaseLost(f"another process has taken over {self._folder.name}")

    def inherit(self) -> None:
        """Write under the lease from now on, as a process that its holder or a further node has started."""

    def join(self) -> AbstractContextManager[None]:
        """Write under the lease for the block, as a further node of the attempt that its holder runs."""
        return nullcontext()

    def _renew(self, identity: Holder) -> None:
        """Write a heartbeat, unless the lease is lost. A damaged or deleted record is written anew.

        It is written in place, while a new holder replaces the file. So a process that is frozen between reading and
        writing the record cannot overwrite its successor's.
        """
        began = Stopwatch()
        try:
            file = self._record.open("r+b")
        except FileNotFoundError:
            if self._note_holder(UNKNOWN):
                return
            file = self._record.open("x+b")
        with file:
            stored = file.read()
            if self._note_holder(decode_holder(stored)):
                return
            file.seek(0)
            file.write(checksummed.encode({**identity, "beat": time.time()}).ljust(len(stored)))  # in one write
        self._renewed = began

    @contextmanager
    def _taking_turns(self, identity: Holder) -> Iterator[Path]:
        """Let one process at a time, on any machine, look at the record and replace it with the file that is yielded.

        The turn is taken by renaming a folder with that file, which fails while the target holds another process's.
        The file of a process that stalls in its turn is deleted, so that it cannot replace the record when it wakes.
        """
        turn = self._folder / _TURN
        staging_dir = self._folder / f"{_TURN}-{identity['token']}"
        own = turn / identity["token"]
        first_seen: dict[Path, float] = {}
        try:
            staging_dir.mkdir()
            files.write_bytes(staging_dir / own.name, checksummed.encode(identity))
            while staging_dir.exists():
                try:
                    staging_dir.rename(turn)
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
                    with suppress(FileNotFoundError):
                        for other in turn.iterdir():
                            if time.monotonic() - first_seen.setdefault(other, time.monotonic()) > TIMING.lease_turn:
                                other.unlink()
                    time.sleep(0.05)
            yield own
        finally:
            shutil.rmtree(staging_dir, ignore_errors=True)
            with suppress(OSError):  # it is the next process's turn already
                own.unlink(missing_ok=True)
                turn.rmdir()

    def _take_record(self, identity: Holder, stack: ExitStack) -> None:
        """Put this process's record in place, and the local lock on the stack."""
        while True:
            abandoned = self._wait_until_free()
            with self._taking_turns(identity) as own, ExitStack() as locked:
                if self._read() == abandoned:
                    locked.enter_context(self._locked_here())
                    with suppress(FileNotFoundError):  # this process has stalled, and lost its turn
                        self._renewed = Stopwatch()
                        own.replace(self._record)
                        stack.push(locked.pop_all())
                        return

    @contextmanager
    def _guarding_records(self) -> Iterator[None]:
        """Have `confirm_lease_of` ask this lease during the block."""
        _held[self._folder] = self
        try:
            yield
        finally:
            _held.pop(self._folder, None)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Hold the lease for the block, renewing it from a thread. Raises LeaseHeld if it is taken."""
        self._folder.mkdir(parents=True, exist_ok=True)
        identity = new_holder()

        def renew(released: threading.Event) -> None:
            while not released.wait(TIMING.lease_beat) and not self.lost():
                with suppress(OSError):  # the next beat tries again, and a save reports a full disk
                    self._renew(identity)

        with ExitStack() as stack:
            self._take_record(identity, stack)
            self._identity = identity
            try:
                with suppress(OSError):
                    self._renew(identity)  # the record is as old as the wait for it
                self.confirm()
                with in_background(renew), self._guarding_records():
                    yield
            finally:
                if not self.lost():
                    self._record.unlink(missing_ok=True)
                self._identity = None
                self._lost = False
