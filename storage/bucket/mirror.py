"""A run's folder in the working copy, and its way to and from the bucket.

The processes that train a run are *attached*: they use the local folder alone, and so never wait for the bucket. Two
threads of their supervisor exchange its small files and upload its checkpoints. Any other process pulls the small
files before it reads one.
"""

import errno
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from ...errors import KilnError
from .. import files
from ..formats.manifest import FileEntry
from ..lease import LeaseHeld, is_locked
from ..store import Mirror
from ..threads import in_background
from ..timing import TIMING
from . import sealed
from .client import Bucket, Conflict, Unreachable, back_off
from .lease import LeaseLost, Tenure
from .records import INIT_MODEL, LOCAL_ONLY, SEALED, Records, stamp_of
from .uploader import Uploader
from .working_copy import WorkingCopy

log = logging.getLogger(__name__)

_CLAIM = "claim.json"


class BucketMirror(Mirror):
    """The Mirror of the run at `key`. A `name` is a path inside the run's folder."""

    def __init__(self, bucket: Bucket, copy: WorkingCopy, key: str) -> None:
        self.key = key
        self.records = Records(copy, key)
        self._bucket = bucket
        self._copy = copy
        self._folder = copy.root / key
        self._uploader: Uploader | None = None  # while this process is attached
        self._renews_lease = False  # whether a thread of this process does so all the time
        self._pulled_at = 0.0
        self._journal_bytes: dict[str, int] = {}  # as this process left them, by name

    @property
    def is_attached(self) -> bool:
        return self._uploader is not None

    def refresh(self, *, now: bool = False) -> None:
        """Pull, unless this process is attached, or has just done so."""
        if not self.is_attached and (now or time.time() - self._pulled_at > TIMING.bucket_fresh):
            self.records.pull(self._bucket)
            self._pulled_at = time.time()

    def fetch(self, name: str) -> None:
        """Bring a file or a folder into the copy."""
        self.refresh()
        entries = {}
        if name == INIT_MODEL:
            entries = {path: FileEntry(size=size, sha256="") for path, size in self.records.state().init_model.items()}
        elif SEALED.fullmatch(name):
            entries = {f"{name}/{file}": entry for file, entry in sealed.listed_files(self._folder / name).items()}
            if not self.records.sealed_folders().get(name):  # what is here must not be evicted yet
                entries = {path: entry for path, entry in entries.items() if not (self._folder / path).exists()}
        if entries:
            sealed.download(self._bucket, self._copy, {f"{self.key}/{path}": entries[path] for path in entries})

    def evict(self, name: str) -> bool:
        if not self.records.sealed_folders().get(name):
            return False
        self._copy.forget(f"{self.key}/{name}")
        for file in sealed.listed_files(self._folder / name):
            (self._folder / name / file).unlink(missing_ok=True)
        return True

    def delete(self, name: str) -> None:
        """Delete a file or a folder; for the empty name, the run. An attached process waits for no checkpoint's."""
        key = f"{self.key}/{name}".rstrip("/")
        if self._uploader and not name:
            self._uploader.tenure.is_lost = True  # so that nothing more is uploaded
            self._uploader = None
        if self.is_attached and name.startswith("checkpoints/step-"):
            self.records.note_deletion(name)
            self._copy.remove(key)
        elif self.is_attached and LOCAL_ONLY.fullmatch(name):
            self._copy.remove(key)
        else:
            with self.records.lock():
                sealed.delete(self._bucket, key)
                self._copy.remove(key)

    def is_leftover(self, name: str, *, has_manifest: bool) -> bool:
        """Whether a folder in the bucket is one that should not be there."""
        return bool(LOCAL_ONLY.fullmatch(name) or (SEALED.fullmatch(name) and not has_manifest))

    def has_unsent(self) -> bool:
        self.refresh()
        return not all(self.records.sealed_folders().values())

    def stored_bytes(self, name: str) -> int:
        self.refresh()
        synced = self.records.state().files.get(name)
        return synced.stored_bytes if synced else 0

    def append(self, name: str, data: bytes) -> None:
        self.require_journals()
        with (self._folder / name).open("ab") as file:
            file.write(data)
            self._journal_bytes[name] = file.tell()

    def require_journals(self) -> None:
        """Raise if lines that this process wrote are gone, as after a wipe: going on would leave a gap."""
        for name, size in list(self._journal_bytes.items()):
            stamp = stamp_of(self._folder / name)
            if stamp is None or stamp[0] < size:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(self._folder / name))

    def _attach(self, tenure: Tenure) -> Uploader:
        self._journal_bytes = {}
        self._uploader = Uploader(self._bucket.url, self._copy, self.key, tenure)
        return self._uploader

    def _current_tenure(self, *, leaving: bool = False) -> Tenure:
        """Return that of the last pull, for a process that does not hold the lease itself."""
        return Tenure(self._bucket, self.key, self._copy.id, self.records.state().token, leaving=leaving)

    def attach(self) -> None:
        self._bucket.expect_answers()
        self._copy.share_lock(f"attached {self.key}")
        self._attach(self._current_tenure(leaving=True))

    @contextmanager
    def joined(self) -> Iterator[None]:
        self.records.pull(self._bucket, discard=True)
        files.remove_hidden_folders(self._folder / "checkpoints")
        tenure = self._current_tenure()
        with suppress(LeaseLost), tenure.renewing(), self.held(tenure):
            yield

    @contextmanager
    def held(self, tenure: Tenure) -> Iterator[None]:
        """Be attached for the block, with both threads running. At its end, upload what is left."""
        self.records.pull(self._bucket, tenure.token)
        self._make_folders()
        uploader = self._attach(tenure)
        self._renews_lease = True
        tenure.has_unsent = True
        try:
            if tenure.took_over:
                uploader.abort_earlier_uploads()
            with (
                self._repeating(
                    lambda _: uploader.sync(), TIMING.bucket_sync, 2 * TIMING.bucket_sync, "the run's records"
                ),
                self._repeating(uploader.upload, TIMING.bucket_poll, TIMING.slow_upload, "checkpoints"),
            ):
                yield
        except BaseException:
            try:
                self.flush(in_haste=True)
            except (KilnError, OSError) as error:  # which must not hide the cause
                log.warning("%s", error)
            else:  # ranks that are left behind save by themselves, and need the lease to upload that
                tenure.has_unsent = is_locked(self._copy.lock(f"attached {self.key}"))
            raise
        else:
            self.flush()
            tenure.has_unsent = False
        finally:
            self._uploader = None
            self._renews_lease = False
            self._pulled_at = 0

    def _make_folders(self) -> None:
        """Make those that a bucket does not keep while they are empty."""
        for name in ("checkpoints", "logs"):
            (self._folder / name).mkdir(parents=True, exist_ok=True)

    def _repeating(
        self, work: Callable[[Callable[[], bool]], bool], pause: float, late_seconds: float, what: str
    ) -> AbstractContextManager[None]:
        """Repeat some work from a thread, and say when it falls behind. `work` can ask whether the block has ended."""

        def repeat(block_ended: threading.Event) -> None:
            was_late = False
            done_at = time.monotonic()
            while not block_ended.wait(pause):
                error = None
                try:
                    work(block_ended.is_set)
                except LeaseLost:
                    return
                except Exception as caught:  # whatever it is, training must not go on with nobody uploading
                    error = caught
                seconds = time.monotonic() - done_at - pause
                is_late = seconds > late_seconds
                if is_late and not was_late:
                    trouble = error or f"the bucket at {self._bucket.url} is slow: {what} took {seconds:.0f} s"
                    log.warning("%s. Work goes on in the working copy, and %s", trouble, self._what_is_safe())
                elif was_late and not is_late:
                    log.info("the bucket is up to date with %s again", what)
                was_late = is_late
                done_at = done_at if error else time.monotonic()

        return in_background(repeat)

    def _what_is_safe(self) -> str:
        stored = (name for name, synced in self.records.state().files.items() if synced.versions)
        step = max(
            (int(match[1]) for name in stored if (match := re.match(r"checkpoints/step-(\d+)", name))), default=0
        )
        return f"the bucket has {f'the checkpoint of step {step:,}' if step else 'no checkpoint yet'}"

    def _persist(self, work: Callable[[], bool], seconds: float) -> None:
        """Repeat some work until it succeeds, or has failed for so many seconds."""
        failing_since = None
        while True:
            try:
                if work():
                    return
                problem = Unreachable(f"the bucket at {self._bucket.url} keeps changing")
            except Unreachable as error:
                problem = error
            failing_since = failing_since or time.monotonic()
            failing_for = time.monotonic() - failing_since
            if failing_for > seconds:
                raise Unreachable(
                    f"{problem}, so the latest work on {self._folder.name} is only in this machine's working copy; "
                    f"{self._what_is_safe()}. The same command here uploads it"
                )
            back_off(failing_for)

    def sync(self) -> None:
        with suppress(KilnError, OSError):
            if self._uploader:
                self._uploader.sync()

    def flush(self, *, in_haste: bool = False) -> None:
        if uploader := self._uploader:
            with nullcontext() if self._renews_lease else uploader.tenure.renewing():
                seconds = TIMING.bucket_last_upload if in_haste else TIMING.bucket_patience
                self._persist(lambda: uploader.upload() and uploader.sync(), seconds)

    def settle(self) -> None:
        self.refresh(now=True)
        if self._uploader:
            self._copy.mark()
            self._journal_bytes = {}
            self.flush()
            self._persist(self._uploader.drop_unfinished, TIMING.bucket_patience)
            self._make_folders()

    def claim(self, name: str) -> None:
        """Create a folder in the bucket, unless another machine has."""
        claim = files.encode_json(secrets.token_hex(8))
        tenure = self._uploader.tenure if self._uploader else None

        def write() -> bool:
            if tenure:
                tenure.confirm()
            Bucket(self._bucket.url, patience=0).put_if(f"{self.key}/{name}/{_CLAIM}", claim, None)
            return True

        try:
            self._persist(write, TIMING.bucket_patience)
        except Conflict:
            raise LeaseHeld(f"{self._folder.name} is already running: another machine has begun {name}") from None
        self.records.pull(self._bucket, tenure.token if tenure else None)

    def publish_init_model(self) -> None:
        """Upload the local folder of the model that the run starts from."""
        sizes = sealed.upload(self._bucket, self._folder / INIT_MODEL, f"{self.key}/{INIT_MODEL}")
        self.flush()
        self._copy.use(sizes)
