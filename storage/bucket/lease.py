"""A lease in a bucket: one object, which is taken, renewed and released by conditional writes.

It belongs to a working copy, so that the ranks of a run can renew it when their supervisor is gone. Within the copy,
a file lock says which process holds it.
"""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import NotRequired

from filelock import Timeout

from ...errors import InputError, KilnError
from .. import files
from ..lease import Holder, Lease, LeaseHeld, LeaseLost, is_locked
from ..threads import in_background
from ..timing import TIMING
from .client import Bucket, Conflict, Unreachable
from .working_copy import WorkingCopy

log = logging.getLogger(__name__)

RECORD = "holder.json"
_PROBE = ".conditional-writes"
_CLOCK = ".clock"
_RELEASE_TRIES = 2


class BucketHolder(Holder):
    """A lease's record. One that was copied from a local workspace has only the fields of Holder."""

    copy: NotRequired[str]
    """The id of the holder's working copy."""
    leaving: NotRequired[bool]
    """Whether it is only uploading the last of its work."""
    released: NotRequired[bool]


def read_holder(bucket: Bucket, key: str) -> tuple[BucketHolder | None, str | None]:
    """Return a lease's record, unless it is released, and the version of its object."""
    stored = bucket.get(f"{key}/{RECORD}")
    record: BucketHolder | None = files.decode_json(stored.data if stored else None)
    return None if record is None or record.get("released") else record, stored.version if stored else None


def require_conditional_writes(bucket: Bucket) -> None:
    """Refuse a store that carries out a write whose condition is false."""

    def is_refused(version: str | None) -> bool:
        try:
            bucket.put_if(_PROBE, secrets.token_hex(8).encode(), version)
        except Conflict:
            return True
        return False

    if not ((is_refused(None) or is_refused(None)) and is_refused("0" * 32)):  # the first may create it
        raise InputError(f"{bucket.url} ignores conditional writes, without which two machines could write one run")


def _seconds_since_written(bucket: Bucket, key: str) -> float:
    """Return an object's age by the server's own clock, which is read from an object that is written for that."""
    bucket.put(_CLOCK, secrets.token_hex(8).encode())
    now = bucket.get(_CLOCK)
    then = bucket.get(key)
    return now.modified - then.modified if now and then else 0


class Tenure:
    """One holding of a lease, known by its token. Whoever writes under it calls `confirm` before each write."""

    def __init__(self, bucket: Bucket, key: str, copy_id: str, token: str | None, *, leaving: bool = False) -> None:
        self.token = token
        self.is_lost = False
        self.is_owner = False
        """Whether this working copy is the holder's, and not a further node's."""
        self.took_over = False
        """Whether it follows another machine's, which had fallen silent."""
        self.has_unsent = False
        """While this is set the lease is not released, but left to go stale: the same copy may then go on."""
        self._bucket = Bucket(bucket.url, patience=0)  # a write that waited long would no longer be covered
        self._key = key
        self._copy_id = copy_id
        self._leaving = leaving
        self._confirmed_at = 0.0
        self._last_written: tuple[BucketHolder, str] | None = None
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
        """Keep confirming from a thread during the block."""

        def renew(block_ended: threading.Event) -> None:
            while not block_ended.wait(TIMING.bucket_poll) and not self.is_lost:
                with suppress(KilnError):  # the next beat tries again
                    self.confirm()

        return in_background(renew, join_seconds=0)

    def release(self) -> None:
        """Try a few times, unless work is unsent. Otherwise the lease goes stale by itself.

        It waits for a renewal that is under way, which would later pass for a sign of life.
        """
        with self._lock:
            for _ in range(0 if self.has_unsent else _RELEASE_TRIES):
                with suppress(KilnError):
                    self._renew(released=True)
                    break
            self.is_lost = True

    def _renew(self, *, released: bool) -> None:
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
                    renewed: BucketHolder = {**record, "beat": began, "leaving": self._leaving, "released": released}
                    version = self._bucket.put_if(f"{self._key}/{RECORD}", files.encode_json(renewed), version)
                    self._last_written = None if released else (renewed, version)
                self._confirmed_at = began
                return
        raise LeaseLost(f"another process has taken over {self._key.rpartition('/')[2]}")


class BucketLease(Lease):
    """The right to write one folder of a bucket. `hold` calls `check_store` first, and runs inside `while_held`."""

    def __init__(
        self,
        bucket: Bucket,
        copy: WorkingCopy,
        key: str,
        check_store: Callable[[], None],
        while_held: Callable[[Tenure], AbstractContextManager[None]] | None,
    ) -> None:
        super().__init__(copy.root / key)
        self._bucket = bucket
        self._copy = copy
        self._key = key
        self._check_store = check_store
        self._while_held = while_held
        self._tenure: Tenure | None = None

    def _is_live(self, record: BucketHolder) -> bool:
        if record.get("copy") != self._copy.id:
            return time.time() - record["beat"] < TIMING.folder_lease_stale
        return is_locked(self._copy.lock(f"lease {self._key}"))

    def holder(self) -> Holder | None:
        record, _ = read_holder(self._bucket, self._key)
        return record if record and self._is_live(record) else None

    def _wait_until_free(self) -> tuple[BucketHolder | None, str | None]:
        """Return as `read_holder` does. Raise LeaseHeld only on a sign of life: a silent holder may have vanished."""
        watched = None  # the version
        stale_at = 0.0
        while True:
            record, version = read_holder(self._bucket, self._key)
            is_own = record is not None and record.get("copy") == self._copy.id
            if record is None or (is_own and not self._is_live(record)):
                return record, version
            holder = f"process {record['pid']} on {record['host']}"
            if is_own or (watched not in (None, version) and not record.get("leaving")):
                raise LeaseHeld(f"{self._folder.name} is already running, as {holder}")
            if version != watched:
                seconds_left = TIMING.bucket_lease_stale - _seconds_since_written(self._bucket, f"{self._key}/{RECORD}")
                stale_at = time.monotonic() + seconds_left
                if watched is None and seconds_left > 0:
                    log.info("%s was held by %s; waiting to see whether it still is", self._folder.name, holder)
                watched = version
            if time.monotonic() >= stale_at:
                return record, version
            time.sleep(TIMING.bucket_poll)

    def require_free(self) -> None:
        self._wait_until_free()

    def lost(self) -> bool:
        return self._tenure is not None and self._tenure.is_lost

    def _take(self, stack: ExitStack) -> Tenure:
        """Write the record. The token stays if this copy held the lease last: what it has not uploaded still counts."""
        while True:
            earlier, version = self._wait_until_free()
            token = earlier["token"] if earlier and earlier.get("copy") == self._copy.id else secrets.token_hex(8)
            record = BucketHolder(
                host=socket.gethostname(), pid=os.getpid(), token=token, beat=time.time(), copy=self._copy.id
            )
            with ExitStack() as locked, suppress(Conflict):
                try:
                    locked.enter_context(self._copy.lock(f"lease {self._key}").acquire(timeout=2))
                except Timeout:
                    raise LeaseHeld(f"{self._folder.name} is already running on this machine") from None
                self._bucket.put_if(f"{self._key}/{RECORD}", files.encode_json(record), version)
                stack.push(locked.pop_all())
                tenure = Tenure(self._bucket, self._key, self._copy.id, token)
                tenure.took_over = earlier is not None and earlier["token"] != token
                return tenure

    @contextmanager
    def hold(self) -> Iterator[None]:
        self._check_store()
        with ExitStack() as stack:
            tenure = self._tenure = self._take(stack)
            try:
                with tenure.renewing(), self._while_held(tenure) if self._while_held else nullcontext():
                    yield
            except KilnError as error:
                if tenure.is_lost:  # whatever else failed, that is why
                    raise LeaseLost(f"another process has taken over {self._folder.name}") from error
                raise
            finally:
                self._tenure = None
                tenure.release()
