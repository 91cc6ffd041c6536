"""A run's folder in the working copy, and its way to and from the bucket.

The processes that train a run are *attached*: they use the local folder alone, and so never wait for the bucket, while
their supervisor's Uploader runs. Any other process pulls the run's small files before it reads one.
"""

import errno
import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...errors import KilnError
from .. import files
from ..formats.manifest import FileEntry
from ..lease import LeaseHeld, LeaseLost, is_locked
from ..store import Store
from ..timing import TIMING
from . import sealed
from .client import Bucket, Conflict
from .lease import BucketLease, FencedBucket, Tenure
from .multipart import abandoned_uploads
from .records import INIT_MODEL, LOCAL_ONLY, SEALED, Records, stamp_of
from .uploader import Uploader
from .working_copy import WorkingCopy

log = logging.getLogger(__name__)


class Mirror:
    """One process's view of the run at `key`. A `name` is a path inside the run's folder."""

    def __init__(self, bucket: Bucket, copy: WorkingCopy, key: str) -> None:
        self.bucket = bucket
        self.copy = copy
        self.key = key
        self.folder = copy.root / key
        self.records = Records(copy, key)
        self.uploader: Uploader | None = None
        """Is set while this process is attached."""
        self._pulled_at = 0.0
        self._journal_bytes: dict[str, int] = {}  # as this process left them, by name
        self._epoch: bytes | None = None

    def _accept_local_files(self) -> None:
        """Take the run's folder as it is now for the one that this process adds to."""
        self._epoch = self.records.epoch()
        self._journal_bytes = {}

    def attach(self, tenure: Tenure) -> Uploader:
        self._accept_local_files()
        self._pulled_at = 0
        self.uploader = Uploader(FencedBucket(self.bucket.url, tenure), self.records)
        return self.uploader

    def refresh(self, *, now: bool = False) -> None:
        """Pull the small files, unless this process is attached, or has just pulled them."""
        if not self.uploader and (now or time.time() - self._pulled_at > TIMING.bucket_fresh):
            self.records.pull(self.bucket)
            self._pulled_at = time.time()

    def fetch(self, name: str) -> None:
        """Bring a file or a folder into the working copy."""
        self.refresh()
        if self.records.is_on_demand(name) and not (self.folder / name).exists():
            self.records.pull(self.bucket, self.uploader.tenure.token if self.uploader else None, wanted=name)
        entries = {}
        if name == INIT_MODEL:
            entries = {path: FileEntry(size=size, sha256="") for path, size in self.records.state().init_model.items()}
        elif SEALED.fullmatch(name):
            entries = {f"{name}/{file}": entry for file, entry in sealed.listed_files(self.folder / name).items()}
            if not self.records.sealed_folders().get(name):  # a download would mark the only copies as evictable
                entries = {path: entry for path, entry in entries.items() if not (self.folder / path).exists()}
        if entries:
            sealed.download(self.bucket, self.copy, {f"{self.key}/{path}": entries[path] for path in entries})

    def has_left_in_bucket(self, name: str) -> bool:
        """Whether the bucket has a file or a folder that comes into the working copy only when it is fetched."""
        return bool(self.records.state().init_model) if name == INIT_MODEL else self.records.is_on_demand(name)

    def evict(self, name: str) -> bool:
        """Delete the local files of a checkpoint or the export, but for its manifest, if the bucket has them."""
        if not self.records.sealed_folders().get(name):
            return False
        self.copy.forget(f"{self.key}/{name}")
        for file in sealed.listed_files(self.folder / name):
            (self.folder / name / file).unlink(missing_ok=True)
        return True

    def delete(self, name: str) -> None:
        """Delete a file or a folder; for the empty name, the whole run."""
        key = f"{self.key}/{name}".rstrip("/")
        if self.uploader and not name:
            self.uploader.tenure.is_lost = True  # so that nothing more is uploaded
            self.uploader = None
        if self.uploader and name.startswith("checkpoints/step-"):  # the uploader deletes it once a newer one is stored
            self.records.note_deletion(name)
            self.copy.remove(key)
        elif self.uploader and LOCAL_ONLY.fullmatch(name):
            self.copy.remove(key)
        else:
            with self.records.lock():
                sealed.delete(self.bucket, key)
                self.copy.remove(key)

    def append(self, name: str, data: bytes) -> None:
        is_first = name not in self._journal_bytes
        if is_first:
            self._journal_bytes[name] = self.records.state().synced(name).stored_bytes
        self.require_earlier_writes()
        with (self.folder / name).open("ab") as file:
            file.write(data)
            file.flush()  # first, or the thread that saves checkpoints could find the file shorter than its record
            self._journal_bytes[name] = file.tell()
        if is_first:
            self.records.note_journal(name)

    def require_earlier_writes(self) -> None:
        """Raise if what was written so far is gone or void, as after a wipe: going on would leave a gap."""
        if not self._epoch or self._epoch != self.records.epoch():
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(self.folder))
        for name, size in list(self._journal_bytes.items()):
            stamp = stamp_of(self.folder / name)
            if (stamp.size if stamp else 0) < size:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(self.folder / name))

    def make_empty_folders(self) -> None:
        """Create the run's folders that a bucket does not keep while they are empty."""
        for name in ("checkpoints", "logs"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)

    def settle(self) -> None:
        """Make the local folder and the bucket alike, before an attempt or after a wipe."""
        self.refresh(now=True)
        if uploader := self.uploader:
            self.copy.mark()
            uploader.flush()
            uploader.drop_unfinished()
            self._accept_local_files()
            self.make_empty_folders()

    def claim(self, name: str) -> None:
        """Create a folder in the bucket and here, or raise LeaseHeld if another machine has."""
        uploader = self.uploader
        key = f"{self.key}/{name}/claim.json"
        claim = files.encode_json(secrets.token_hex(8))
        try:
            if uploader:
                uploader.persist(lambda: uploader.bucket.put_if(key, claim, None), TIMING.bucket_patience)
            else:
                self.bucket.put_if(key, claim, None)
        except Conflict:
            raise LeaseHeld(f"{self.folder.name} is already running: another machine has begun {name}") from None
        self.records.pull(self.bucket, uploader.tenure.token if uploader else None)


class RunLease(BucketLease):
    """A run's lease. A process that holds, joins or inherits it is attached to the run."""

    def __init__(self, store: Store, mirror: Mirror) -> None:
        super().__init__(store, mirror.bucket, mirror.copy, mirror.key)
        self._mirror = mirror

    def confirm(self) -> None:
        """Do nothing: the run's records are written locally, and the uploader confirms the lease."""

    def _tenure_of_last_pull(self, *, leaving: bool = False) -> Tenure:
        return Tenure(self._bucket, self._key, self._copy.id, self._mirror.records.state().token, leaving=leaving)

    def inherit(self) -> None:
        self._bucket.connection.has_answered = True  # it has answered this process's parent, so be patient at once
        self._copy.share_lock(f"attached {self._key}")
        self._mirror.attach(self._tenure_of_last_pull(leaving=True))

    @contextmanager
    def join(self) -> Iterator[None]:
        self._mirror.records.pull(self._bucket, discard=True)
        files.remove_hidden_folders(self._folder / "checkpoints")
        tenure = self._tenure_of_last_pull()
        with suppress(LeaseLost), tenure.renewing(), self._writing(tenure):
            yield

    @contextmanager
    def _writing(self, tenure: Tenure) -> Iterator[None]:
        """Be attached for the block, with the uploader running. At its end, upload what is left."""
        mirror = self._mirror
        mirror.records.pull(self._bucket, tenure.token)
        mirror.make_empty_folders()
        uploader = mirror.attach(tenure)
        tenure.has_unsent = True
        try:
            if tenure.took_over:  # if the last holder was only frozen, it could still complete its uploads
                with suppress(KilnError):  # this takes rights of its own, and a checkpoint's hashes are the last guard
                    abandoned_uploads(self._bucket, self._key, abort=True)
            with uploader.running():
                yield
        except BaseException:
            try:
                if mirror.uploader:
                    uploader.flush(in_haste=True)
            except (KilnError, OSError) as error:  # which must not hide the cause
                log.warning("%s", error)
            else:  # ranks that are left behind save by themselves, and need the lease to upload that
                tenure.has_unsent = is_locked(self._copy.lock(f"attached {self._key}"))
            raise
        else:
            if mirror.uploader:  # or the run has been deleted
                uploader.flush()
            tenure.has_unsent = False
        finally:
            mirror.uploader = None
