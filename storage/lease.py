"""A lease on a folder, so that it has one writer at a time.

On one machine the kernel knows at once that a holder has died, through a file lock. From another machine only the
heartbeat tells, so a holder that was frozen for long may wake up to find that it was replaced: see `Lease.lost`.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NotRequired, TypedDict

from filelock import FileLock, Timeout

from ..errors import KilnError, Stopped
from . import files
from .threads import in_background
from .timing import TIMING

RECORD = "holder.json"


class LeaseHeld(KilnError):
    """Another process holds the lease."""


class LeaseLost(Stopped):
    """Another machine has taken the lease, so this one may write nothing more."""


class Holder(TypedDict):
    """The process that holds a lease. `beat` is the time of its last heartbeat."""

    host: str
    pid: int
    token: str
    beat: float
    # Only in a bucket:
    copy: NotRequired[str]  # the id of the holder's working copy
    leaving: NotRequired[bool]  # whether it is only uploading the last of its work
    released: NotRequired[bool]


def new_holder() -> Holder:
    """Return this process's record, with a new token."""
    return Holder(host=socket.gethostname(), pid=os.getpid(), token=secrets.token_hex(8), beat=time.time())


def is_locked(lock: FileLock) -> bool:
    """Whether somebody holds the lock. It waits a moment, since another process may be asking too."""
    try:
        with lock.acquire(timeout=0.1, poll_interval=0.02):
            return False
    except Timeout:
        return True


class Lease:
    """The right to write one folder. The constructor acquires nothing: call `hold`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._record = folder / RECORD
        self._token: str | None = None  # while this object holds the lease
        self._lost = False

    def _read(self) -> Holder | None:
        record: Holder | None = files.read_json(self._record)
        return record

    def _is_here(self, record: Holder) -> bool:
        """Whether the holder is, or was, a process that takes the `_local_lock`."""
        return record["host"] == socket.gethostname()

    def _local_lock(self) -> FileLock:
        # A lock for each host: a network file system may keep a vanished machine's lock for a long time.
        return FileLock(self._folder / f".lock-{files.slug(socket.gethostname())}")

    def _locked_here(self) -> AbstractContextManager[object]:
        try:
            return self._local_lock().acquire(timeout=2)  # another process's `holder` may be probing the lock
        except Timeout:
            raise LeaseHeld(f"{self._folder.name} is already running on this machine") from None

    def _is_live(self, record: Holder) -> bool:
        if self._is_here(record):
            return is_locked(self._local_lock())
        return time.time() - record["beat"] < TIMING.folder_lease_stale

    def _held_by(self, holder: Holder) -> LeaseHeld:
        return LeaseHeld(f"{self._folder.name} is already running, as process {holder['pid']} on {holder['host']}")

    def holder(self) -> Holder | None:
        """Return the live holder, if there is one."""
        record = self._read()
        return record if record and self._is_live(record) else None

    def require_free(self) -> None:
        """Raise LeaseHeld, naming the holder, if there is one."""
        if holder := self.holder():
            raise self._held_by(holder)

    def lost(self) -> bool:
        """Whether another process has taken the lease while this object held it. Its holder must then stop."""
        with suppress(OSError):  # a record that is missing or unreadable just now is no sign of that
            record = self._read() if self._token else None
            self._lost |= record is not None and record["token"] != self._token
        return self._lost

    def inherit(self) -> None:
        """Write under the lease from now on, as a process that its holder or a further node has started."""

    def join(self) -> AbstractContextManager[None]:
        """Write under the lease for the block, as a further node of the attempt that its holder runs."""
        return nullcontext()

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        """Let one process at a time, on any machine, look at the record and replace it. `mkdir` is atomic on NFS."""
        marker = self._folder / ".taking"
        while True:
            with suppress(FileExistsError):
                marker.mkdir()
                break
            with suppress(FileNotFoundError):
                if time.time() - marker.stat().st_mtime > TIMING.lease_turn:  # its maker died
                    marker.rmdir()
            time.sleep(0.05)
        try:
            yield
        finally:
            with suppress(FileNotFoundError):
                marker.rmdir()

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Hold the lease for the block, renewing it from a thread. Raises LeaseHeld if it is taken."""
        self._folder.mkdir(parents=True, exist_ok=True)
        identity = new_holder()

        def renew(released: threading.Event) -> None:
            while not released.wait(TIMING.lease_beat) and not self.lost():
                with suppress(OSError):  # the next beat tries again, and a save reports a full disk
                    files.write_json(self._record, {**identity, "beat": time.time()}, durable=False)

        with ExitStack() as stack:
            with self._taking_turns():
                self.require_free()
                stack.enter_context(self._locked_here())
                files.write_json(self._record, {**identity, "beat": time.time()})
            self._token = identity["token"]
            try:
                with in_background(renew):
                    yield
            finally:
                if not self.lost():
                    self._record.unlink(missing_ok=True)
                self._token = None
                self._lost = False
