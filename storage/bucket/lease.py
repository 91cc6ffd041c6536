"""A lease in a bucket: one object, which is taken, renewed and released by conditional writes.

It belongs to a working copy, so that the ranks of a run can renew it when their supervisor is gone. Within the copy,
a file lock says which process holds it.
"""

import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import IO, Any

from filelock import FileLock

from ...errors import InputError, KilnError
from .. import files
from ..lease import RECORD, Holder, Lease, LeaseLost, new_holder
from ..store import Store, Unreachable
from ..threads import in_background
from ..timing import TIMING
from .client import PART_BYTES, Bucket, Conflict
from .working_copy import WorkingCopy

log = logging.getLogger(__name__)

_RELEASE_TRIES = 2


def read_holder(bucket: Bucket, key: str) -> tuple[Holder | None, str | None]:
    """Return a lease's record, unless it is released, and the version of its object."""
    stored = bucket.get(f"{key}/{RECORD}")
    if stored is None:
        return None, None
    record: Holder | None = files.decode_json(stored.data)
    return (None if record is None or record.get("released") else record), stored.version


def require_conditional_writes(bucket: Bucket) -> None:
    """Refuse a server that carries out a write whose condition is false."""

    def is_refused(version: str | None) -> bool:
        try:
            bucket.put_if(".conditional-writes", secrets.token_hex(8).encode(), version)
        except Conflict:
            return True
        return False

    refuses_to_create_twice = is_refused(None) or is_refused(None)
    if not (refuses_to_create_twice and is_refused("0" * 32)):
        raise InputError(f"{bucket.url} ignores conditional writes, without which two machines could write one run")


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
        self._confirmed_at = 0.0  # by the wall clock, which unlike the monotonic one runs on while a machine sleeps
        self._last_written: tuple[Holder, str] | None = None  # saves a renewal from reading the record
        self._lock = threading.Lock()

    def confirm(self) -> None:
        """Make sure that nobody can take the lease for the next few seconds, renewing it if need be; or raise."""
        with self._lock:
            if self.is_lost or time.time() - self._confirmed_at > TIMING.lease_beat:
                try:
                    self._renew(released=False)
                except Unreachable:
                    if not self.is_valid():
                        raise
            if not self.is_valid():
                raise Unreachable(f"the bucket at {self._bucket.url} answers too slowly")

    def is_valid(self) -> bool:
        """Whether the last `confirm` still holds. It makes no request."""
        return not self.is_lost and time.time() - self._confirmed_at < TIMING.bucket_lease_stale - TIMING.lease_beat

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

    def _renew(self, *, released: bool) -> None:
        """Write a new heartbeat, or raise LeaseLost. A further node only looks whether the lease is still the same."""
        while not self.is_lost:
            began = time.time()
            record, version = self._last_written or read_holder(self._bucket, self._key)
            self._last_written = None
            if record is None or record["token"] != self.token:
                self.is_lost = True
                break
            self.is_owner = record.get("copy") == self._copy_id
            with suppress(Conflict):  # another process of this copy has renewed it, or another machine has taken it
                if self.is_owner:
                    renewed: Holder = {**record, "beat": began, "leaving": self._leaving, "released": released}
                    version = self._bucket.put_if(f"{self._key}/{RECORD}", files.encode_json(renewed), version)
                    self._last_written = None if released else (renewed, version)
                self._confirmed_at = began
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

    def _read(self) -> Holder | None:
        return read_holder(self._bucket, self._key)[0]

    def _is_here(self, record: Holder) -> bool:
        return record.get("copy") == self._copy.id

    def _local_lock(self) -> FileLock:
        return self._copy.lock(f"lease {self._key}")

    def _seconds_since_renewal(self) -> float:
        """Return the record's age by the server's clock, which is read from an object that is written for that."""
        self._bucket.put(".clock", secrets.token_hex(8).encode())
        now = self._bucket.get(".clock")
        then = self._bucket.get(f"{self._key}/{RECORD}")
        return now.modified - then.modified if now and then else 0

    def _wait_until_free(self) -> tuple[Holder | None, str | None]:
        """Return as `read_holder` does. Raise LeaseHeld only on a sign of life: a silent holder may have vanished."""
        watched_version = None
        stale_at = 0.0
        while True:
            record, version = read_holder(self._bucket, self._key)
            if record is None or (self._is_here(record) and not self._is_live(record)):
                return record, version
            was_renewed = watched_version not in (None, version)
            if self._is_here(record) or (was_renewed and not record.get("leaving")):
                raise self._held_by(record)
            if version != watched_version:
                seconds_left = TIMING.bucket_lease_stale - self._seconds_since_renewal()
                stale_at = time.monotonic() + seconds_left
                if watched_version is None and seconds_left > 0:
                    holder = f"process {record['pid']} on {record['host']}"
                    log.info("%s was held by %s; waiting to see whether it still is", self._folder.name, holder)
                watched_version = version
            if time.monotonic() >= stale_at:
                return record, version
            time.sleep(TIMING.bucket_poll)

    def require_free(self) -> None:
        self._wait_until_free()

    def lost(self) -> bool:
        return self._tenure is not None and self._tenure.is_lost

    def _take(self, stack: ExitStack) -> Tenure:
        """Write the record, and put the local lock on the stack."""
        while True:
            earlier, version = self._wait_until_free()
            record: Holder = {**new_holder(), "copy": self._copy.id}
            if earlier and self._is_here(earlier):
                record["token"] = earlier["token"]  # so what this copy has not uploaded still counts
            with ExitStack() as locked, suppress(Conflict):
                locked.enter_context(self._locked_here())
                self._bucket.put_if(f"{self._key}/{RECORD}", files.encode_json(record), version)
                stack.push(locked.pop_all())
                tenure = Tenure(self._bucket, self._key, self._copy.id, record["token"])
                tenure.took_over = earlier is not None and not self._is_here(earlier)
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
                with tenure.renewing(), self._writing(tenure):
                    yield
            except KilnError as error:
                if tenure.is_lost:  # whatever else failed, that is why
                    raise LeaseLost(f"another process has taken over {self._folder.name}") from error
                raise
            finally:
                self._tenure = None
                tenure.release()
