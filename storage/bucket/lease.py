"""A lease in a bucket: one object, which is taken, renewed and released by conditional writes.

It belongs to a working copy, so that the ranks of a run can renew it when their supervisor is gone. Within the copy,
a file lock says which process holds it.
"""

import math
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from filelock import FileLock

from ...errors import InputError, KilnError
from .. import checksummed
from ..lease import RECORD, UNKNOWN, Holder, Lease, LeaseLost, decode_holder, is_locked, new_holder
from ..store import Store, Unreachable
from ..threads import in_background
from ..timing import TIMING, Stopwatch
from .client import PART_BYTES, Bucket, Conflict, keep_trying
from .working_copy import WorkingCopy

_RELEASE_TRIES = 2


class StoredLease(NamedTuple):
    """A lease's object. `holder` is None if it is missing or released, and UNKNOWN if it is damaged."""

    holder: Holder | None = None
    version: str | None = None
    modified: float = 0
    """By the server's clock."""


def read_lease(bucket: Bucket, key: str) -> StoredLease:
    stored = bucket.get(f"{key}/{RECORD}")
    if stored is None:
        return StoredLease()
    holder = decode_holder(stored.data)
    return StoredLease(None if holder.get("released") else holder, stored.version, stored.modified)


def server_time(bucket: Bucket) -> float:
    """Return the time by the server's clock, or a little less. It is read from an object that is written for that."""
    connection = bucket.connection
    if not connection.clock_reading or time.monotonic() - connection.clock_reading[1] > TIMING.bucket_clock:
        try:
            bucket.put(".clock", secrets.token_hex(8).encode())
            probe = bucket.get(".clock")
        except InputError:  # with credentials that can only read, a wrong clock can do no harm
            connection.clock_reading = (time.time(), time.monotonic())
        else:
            connection.clock_reading = (probe.modified if probe else 0, time.monotonic())
    then, read_at = connection.clock_reading
    return then + time.monotonic() - read_at


def require_usable(bucket: Bucket) -> None:
    """Refuse a server that carries out a write whose condition is false, and credentials that cannot delete."""

    def is_refused(version: str | None) -> bool:
        try:
            bucket.put_if(".conditional-writes", secrets.token_hex(8).encode(), version)
        except Conflict:
            return True
        return False

    refuses_to_create_twice = is_refused(None) or is_refused(None)
    if not (refuses_to_create_twice and is_refused("0" * 32)):
        raise InputError(f"{bucket.url} ignores conditional writes, without which two machines could write one run")
    bucket.delete(".deletion-check")  # the right is checked whether or not there is such an object


class Tenure:
    """One holding of a lease, known by its token. Whoever writes under it does so through a FencedBucket."""

    def __init__(self, bucket: Bucket, key: str, copy_id: str, token: str | None, *, leaving: bool = False) -> None:
        self.token = token
        self.is_lost = False
        self.is_owner = False
        """Whether this working copy is the holder's, and not a further node's."""
        self.took_over = False
        """Whether it follows another machine's tenure, which had fallen silent."""
        self.has_unsent = False
        """While this is set the lease is not released, but left to go stale, so that the same copy may go on."""
        self._bucket = Bucket(bucket.url, patience=0)  # a renewal that was retried for long would prove nothing
        self._key = key
        self._copy_id = copy_id
        self._leaving = leaving
        self._confirmed: Stopwatch | None = None  # runs from the start of the last renewal
        self._record: Holder | None = None  # as it was last seen whole
        self._written_version: str | None = None  # saves a renewal from reading the record
        self._lock = threading.Lock()

    def note_written(self, record: Holder, version: str, began: Stopwatch) -> None:
        """Count a write of the lease's record as a renewal. `began` was started before the request."""
        self.is_owner = True
        self._record = record
        self._written_version = version
        self._confirmed = began

    def _seconds_unconfirmed(self) -> float:
        return self._confirmed.seconds() if self._confirmed else math.inf

    def confirm(self) -> None:
        """Make sure that nobody can take the lease for the next few seconds, renewing it if need be; or raise."""
        with self._lock:
            if self.is_lost or self._seconds_unconfirmed() > TIMING.lease_beat:
                try:
                    self._renew(released=False)
                except Unreachable:
                    if not self.is_valid():
                        raise
            if not self.is_valid():
                raise Unreachable(f"the bucket at {self._bucket.url} answers too slowly")

    def is_valid(self) -> bool:
        """Whether the last `confirm` still holds. It makes no request."""
        return not self.is_lost and self._seconds_unconfirmed() < TIMING.bucket_lease_stale - TIMING.lease_beat

    def renewing(self) -> AbstractContextManager[None]:
        """Keep confirming the lease from a thread during the block."""

        def renew(block_ended: threading.Event) -> None:
            while not block_ended.wait(TIMING.bucket_poll) and not self.is_lost:
                with suppress(KilnError):  # the next beat tries again
                    self.confirm()

        return in_background(renew, join_seconds=0)

    def release(self) -> None:
        """Mark the lease as free, unless work is unsent. If that fails, the lease goes stale by itself."""
        with self._lock:  # a renewal that is under way would later pass for a sign of life
            if not self.has_unsent:
                for _ in range(_RELEASE_TRIES):
                    with suppress(KilnError):
                        self._renew(released=True)
                        break
            self.is_lost = True

    def _read(self) -> tuple[Holder | None, str | None]:
        """Return the lease's record and its version. The owner takes a damaged record for its own, to repair it."""
        record, version, _ = read_lease(self._bucket, self._key)
        if record is not UNKNOWN:
            return record, version
        if not self.is_owner:
            raise Unreachable(f"{self._bucket.url}/{self._key}/{RECORD} is damaged, and its holder has not repaired it")
        return (self._record if self.is_valid() else None), version  # or it may be a successor's

    def _renew(self, *, released: bool) -> None:
        """Write a new heartbeat, or raise LeaseLost. A further node only looks whether the lease is still the same."""
        while not self.is_lost:
            began = Stopwatch()
            record, version = (self._record, self._written_version) if self._written_version else self._read()
            self._written_version = None
            if record is None or record["token"] != self.token:
                self.is_lost = True
                break
            if record.get("copy") != self._copy_id:
                self.is_owner = False
                self._confirmed = began
                return
            renewed: Holder = {**record, "beat": time.time(), "leaving": self._leaving, "released": released}
            with suppress(Conflict):  # another process of this copy has renewed it, or another machine has taken it
                version = self._bucket.put_if(f"{self._key}/{RECORD}", checksummed.encode(renewed), version)
                self.note_written(renewed, version, began)
                return
        raise LeaseLost(f"another process has taken over {self._key.rpartition('/')[2]}")


class FencedBucket(Bucket):
    """A bucket that confirms a tenure before each write and deletion. It retries nothing, or that would go stale."""

    def __init__(self, url: str, tenure: Tenure) -> None:
        super().__init__(url, patience=0)
        self.tenure = tenure

    def _before_write(self) -> None:
        self.tenure.confirm()

    def upload_new(self, key: str, file: IO[bytes], sha256: str) -> None:
        """Upload an object that does not exist, with its hash as an attribute.

        Only a small one can be written on that condition, and raise Conflict. So each part asks the tenure again.
        """

        def read(size: int = -1) -> bytes:
            if not self.tenure.is_valid():
                raise TimeoutError("the upload was given up, since its lease could not be renewed")
            return file.read(size)

        guarded: Any = SimpleNamespace(seek=file.seek, read=read)
        condition = {"mode": "create"} if file.seek(0, os.SEEK_END) <= PART_BYTES else {}
        self.upload(key, guarded, attributes={"sha256": sha256}, **condition)


class BucketLease(Lease):
    """The right to write one folder of a bucket."""

    def __init__(self, store: Store, bucket: Bucket, copy: WorkingCopy, key: str) -> None:
        super().__init__(copy.root / key)
        self._bucket = bucket
        self._copy = copy
        self._key = key
        self._store = store
        self._tenure: Tenure | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is sent the lease, as part of a run, gets it from its own store and does not hold it."""
        return self._store.lease, (self._key,)

    def _is_here(self, record: Holder) -> bool:
        return is_locked(self._local_lock()) if record is UNKNOWN else record.get("copy") == self._copy.id

    def _local_lock(self) -> FileLock:
        return self._copy.lock(f"lease {self._key}")

    def _seconds_since_renewal(self, stored: StoredLease) -> float:
        return server_time(self._bucket) - stored.modified

    def holder(self) -> Holder | None:
        """Return the live holder, if there is one. It waits only to see whether a damaged record is repaired."""
        stored = read_lease(self._bucket, self._key)
        while stored.holder is UNKNOWN and not self._is_here(UNKNOWN):
            is_stale = self._seconds_since_renewal(stored) >= TIMING.bucket_lease_stale
            time.sleep(0 if is_stale else TIMING.bucket_poll)
            earlier, stored = stored, read_lease(self._bucket, self._key)
            if is_stale and stored.version == earlier.version:
                return None
        if stored.holder is None:
            return None
        if self._is_here(stored.holder):
            return stored.holder if is_locked(self._local_lock()) else None
        if self._seconds_since_renewal(stored) < TIMING.folder_lease_stale:
            return stored.holder
        # Reading the clock may have taken long, during an outage, and the record is from before that.
        current = read_lease(self._bucket, self._key)
        return None if current.version == stored.version else current.holder

    def _wait_for_silence(self) -> StoredLease:
        """Return the lease once it may be taken. Raise LeaseHeld only on a sign of life: its holder may be gone."""
        watched_version = None
        stale_at = math.inf
        while True:
            is_due = time.monotonic() >= stale_at
            stored = read_lease(self._bucket, self._key)
            record = stored.holder
            if record is None:
                return stored
            if self._is_here(record):
                if is_locked(self._local_lock()):
                    raise self._held_by(record)
                return stored
            if stored.version == watched_version:
                if is_due:
                    return stored
            elif watched_version and record is not UNKNOWN and not record.get("leaving"):
                raise self._held_by(record)
            else:
                seconds_left = TIMING.bucket_lease_stale - max(0, self._seconds_since_renewal(stored))
                stale_at = time.monotonic() + seconds_left
                if watched_version is None and seconds_left > 0:
                    self._announce_wait(record)
                watched_version = stored.version
            time.sleep(max(0, min(TIMING.bucket_poll, stale_at - time.monotonic())))

    def require_free(self) -> None:
        self._wait_for_silence()

    def lost(self) -> bool:
        return self._tenure is not None and self._tenure.is_lost

    def confirm(self) -> None:
        if self._tenure:
            keep_trying(self._tenure.confirm, Unreachable, TIMING.bucket_patience, warns=True)

    def _take(self, stack: ExitStack) -> Tenure:
        """Write the record, and put the local lock on the stack."""
        while True:
            earlier, version, _ = self._wait_for_silence()
            record: Holder = {**new_holder(), "copy": self._copy.id}
            was_here = earlier is not None and earlier.get("copy") == self._copy.id
            if earlier and was_here:
                record["token"] = earlier["token"]  # so what this copy has not uploaded still counts
            with ExitStack() as locked, suppress(Conflict):
                locked.enter_context(self._locked_here())
                began = Stopwatch()
                version = self._bucket.put_if(f"{self._key}/{RECORD}", checksummed.encode(record), version)
                stack.push(locked.pop_all())
                tenure = Tenure(self._bucket, self._key, self._copy.id, record["token"])
                tenure.note_written(record, version, began)
                tenure.took_over = earlier is not None and not was_here
                return tenure

    def _writing(self, tenure: Tenure) -> AbstractContextManager[None]:
        """Return the block inside which `hold` yields. A run's lease uploads the run in it."""
        return nullcontext()

    @contextmanager
    def hold(self) -> Iterator[None]:
        self._store.check_writable()
        with ExitStack() as stack:
            tenure = self._tenure = self._take(stack)
            try:
                with tenure.renewing(), self._guarding_records(), self._writing(tenure):
                    yield
            except KilnError as error:
                if tenure.is_lost:  # whatever else failed, that is why
                    raise LeaseLost(f"another process has taken over {self._folder.name}") from error
                raise
            finally:
                self._tenure = None
                tenure.release()
