"""A run's folder in the working copy, and its way to and from the bucket.

The processes that train a run are *attached*: they use the local folder alone, and so never wait for the bucket. Two
threads of their supervisor exchange its small files and upload its checkpoints. Any other process pulls the small
files before it reads one.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from ...errors import KilnError
from .. import files
from ..formats import manifest
from ..formats.manifest import FileEntry
from ..lease import LeaseHeld
from . import sealed
from .client import PATIENCE_SECONDS, Bucket, Conflict, Unreachable, in_parallel
from .lease import LeaseLost, Tenure
from .multipart import MultipartUploads
from .records import INIT_MODEL, SEALED, Records, stamp_of
from .working_copy import WorkingCopy

log = logging.getLogger(__name__)

SYNC_SECONDS = 5
_UPLOAD_POLL_SECONDS = 1
_FRESH_SECONDS = 2  # for which a reader takes what it has pulled as current
_LAST_WORDS_SECONDS = 30  # of patience, after a stop or a failure
_SLOW_SECONDS = 60
_CLAIM = "claim.json"


class BucketMirror:
    """The Mirror of the run at `key`. A `name` is a path inside the run's folder."""

    def __init__(self, bucket: Bucket, copy: WorkingCopy, key: str) -> None:
        self.key = key
        self.records = Records(copy, key)
        self._bucket = bucket
        self._hasty = Bucket(bucket.url, patience=0)  # for whatever is tried again as a whole
        self._copy = copy
        self._folder = copy.root / key
        self._tenure: Tenure | None = None
        self._pulled_at = 0.0

    @property
    def is_attached(self) -> bool:
        return self._tenure is not None

    def refresh(self, *, now: bool = False) -> None:
        """Pull, unless this process is attached, or has just done so."""
        if not self.is_attached and (now or time.time() - self._pulled_at > _FRESH_SECONDS):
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
        for file in sealed.listed_files(self._folder / name):
            (self._folder / name / file).unlink(missing_ok=True)
        return True

    def stored_bytes(self, name: str) -> int:
        self.refresh()
        synced = self.records.state().files.get(name)
        return synced.stored_bytes if synced else 0

    def attach(self) -> None:
        self._bucket.expect_answers()
        self._copy.share_lock(f"attached {self.key}")
        self._tenure = Tenure(self._bucket, self.key, self._copy.id, self.records.state().token, leaving=True)

    def detach(self) -> None:
        """Upload nothing more, as the run is about to be deleted."""
        self._tenure = None

    @contextmanager
    def joined(self) -> Iterator[None]:
        self.records.pull(self._bucket, discard=True)
        for staging_dir in self._folder.glob("checkpoints/.*"):
            files.remove(staging_dir)
        tenure = Tenure(self._bucket, self.key, self._copy.id, self.records.state().token)
        with suppress(LeaseLost), tenure.renewing(), self.held(tenure):
            yield

    @contextmanager
    def held(self, tenure: Tenure) -> Iterator[None]:
        """Be attached for the block, with both threads running. At its end, upload what is left."""
        if tenure.took_over and self._bucket.scheme == "s3":
            self._abort_uploads()
        self.records.pull(self._bucket, tenure.token)
        for name in ("checkpoints", "logs"):
            (self._folder / name).mkdir(parents=True, exist_ok=True)
        self._tenure = tenure
        tenure.has_unsent = True
        try:
            with (
                self._in_background(self._sync, SYNC_SECONDS, True),
                self._in_background(self._upload, _UPLOAD_POLL_SECONDS),
            ):
                yield
        except BaseException:
            try:
                self.flush(in_haste=True)
            except (KilnError, OSError) as error:  # which must not hide the cause
                log.warning("%s", error)
            else:  # ranks that are left behind save by themselves, and need the lease to upload that
                tenure.has_unsent = self._copy.is_locked(f"attached {self.key}")
            raise
        else:
            self.flush()
            tenure.has_unsent = False
        finally:
            self._tenure = None
            self._pulled_at = 0

    def _abort_uploads(self) -> None:
        """End the uploads of the holder before. If that was only frozen, it could still complete them."""
        with suppress(KilnError):  # it takes permissions of its own, and a checkpoint's hashes are the last guard
            uploads = MultipartUploads(self._bucket)
            for upload in list(uploads.list(self.key)):
                uploads.abort(upload)

    @contextmanager
    def _in_background(self, work: Callable[[], bool], pause: float, reports: bool = False) -> Iterator[None]:
        """Repeat some work from a thread, and say when it fails or takes long. With `reports`, also when it is over."""
        block_ended = threading.Event()

        def repeat() -> None:
            is_in_trouble = False
            worked_at = time.monotonic()
            while not block_ended.wait(pause):
                began = time.monotonic()
                trouble = None
                try:
                    work()
                except LeaseLost:
                    return
                except (KilnError, OSError) as error:
                    trouble = str(error)
                    if time.monotonic() - worked_at < (2 * SYNC_SECONDS if reports else _SLOW_SECONDS):
                        continue
                else:
                    worked_at = time.monotonic()
                    if (seconds := worked_at - began) > (2 * SYNC_SECONDS if reports else _SLOW_SECONDS):
                        trouble = f"the bucket at {self._bucket.url} is slow: an upload took {seconds:.0f} s"
                if trouble and not is_in_trouble:
                    log.warning("%s. Work goes on in the working copy, and %s", trouble, self._what_is_safe())
                elif reports and is_in_trouble and not trouble:
                    log.info("the bucket answers again")
                is_in_trouble = bool(trouble)

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            block_ended.set()
            thread.join()

    def _what_is_safe(self) -> str:
        stored = (
            name.split("/")[1]
            for name, synced in self.records.state().files.items()
            if synced.versions and name.startswith("checkpoints/")
        )
        step = max((int(name.removeprefix("step-")) for name in stored), default=None)
        return f"the bucket has {f'the checkpoint of step {step:,}' if step else 'no checkpoint yet'}"

    def _confirmed(self) -> Tenure:
        tenure = self._tenure
        if tenure is None:
            raise LeaseLost(f"{self._folder.name} is not held by this process")
        tenure.confirm()
        return tenure

    def _sync(self) -> bool:
        tenure = self._confirmed()
        self.records.pull(self._hasty, tenure.token)
        return self.records.push(self._hasty, tenure)

    def sync(self) -> None:
        with suppress(KilnError, OSError):
            self._sync()

    def _upload(self) -> bool:
        """Upload the checkpoints and the export, newest first, and then carry out the deletions. Whether all went well.

        A slow bucket so misses the checkpoints that are pruned before their turn, and never loses its newest.
        """
        with self._copy.lock(f"uploads {self.key}"):
            deletions = self.records.deletions()
            is_stored = self.records.sealed_folders()
            newest = max((name for name in is_stored if name != "export"), default=None)
            for name in sorted(is_stored, reverse=True):
                try:
                    is_stored[name] = is_stored[name] or self._upload_folder(name)
                except Conflict:  # with a request of this machine's own, whose answer was lost
                    return False
            if newest and is_stored[newest]:
                for name in set(deletions) & set(self.records.deletions()):
                    if self._confirmed().is_owner:
                        self.delete_in_bucket(name, self._hasty)
                    self.records.forget_deletion(name)
        return True

    def _upload_folder(self, name: str) -> bool:
        """Upload this node's files of a folder, and on the first node its manifest, once all are there.

        Return whether the bucket has the folder now.
        """
        bucket = self._hasty
        folder = self._folder / name
        key = f"{self.key}/{name}"
        manifest_key = f"{key}/{manifest.NAME}"
        with ExitStack() as stack:
            stamp = stamp_of(folder / manifest.NAME)
            data = files.read_bytes(folder / manifest.NAME)
            entries = sealed.listed_files(folder)
            opened: dict[str, IO[bytes]] = {}  # first, since the folder may be pruned at any moment
            for file in entries:
                with suppress(FileNotFoundError):
                    opened[file] = stack.enter_context((folder / file).open("rb"))
            if not (stamp and data and entries):
                return False

            def send(file: str) -> bool:
                stored_hash = bucket.uploaded_hash(f"{key}/{file}")
                if stored_hash == entries[file].sha256 or file not in opened:
                    return stored_hash == entries[file].sha256
                tenure = self._confirmed()
                if stored_hash is not None:
                    bucket.delete([f"{key}/{file}"])
                bucket.upload_new(f"{key}/{file}", opened[file], entries[file].sha256, tenure.is_valid)
                return True

            is_owner = self._confirmed().is_owner
            stored = bucket.get(manifest_key)
            if files.decode_json(stored.data if stored else None, {}).get("files") != files.decode_json(data)["files"]:
                if stored and is_owner:
                    bucket.delete([manifest_key])
                stored = None
                if not all(in_parallel(send, entries, sealed.UPLOAD_THREADS)) or not is_owner:
                    return False
        version = stored.version if stored else None
        if is_owner:
            if not self._sync():  # the metrics up to this step, and what was recorded before an export
                raise Conflict
            self._confirmed()
            version = bucket.put_if(manifest_key, data, version)
        assert version is not None
        self.records.mark_stored(f"{name}/{manifest.NAME}", stamp, version)
        self._copy.use({f"{key}/{file}": entries[file].size for file in opened if (folder / file).exists()})
        return True

    def delete_in_bucket(self, name: str, bucket: Bucket | None = None) -> None:
        """Delete a folder, its manifest first."""
        bucket = bucket or self._bucket
        key = f"{self.key}/{name}"
        bucket.delete([f"{key}/{manifest.NAME}"])
        bucket.delete([f"{key}/{file}" for file in bucket.list(key)])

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
            time.sleep(min(3, 0.1 + failing_for / 4))

    def flush(self, *, in_haste: bool = False) -> None:
        if self._tenure:
            with self._tenure.renewing():  # a rank has no other thread for that
                seconds = _LAST_WORDS_SECONDS if in_haste else PATIENCE_SECONDS
                self._persist(lambda: self._upload() and self._sync(), seconds)

    def settle(self) -> None:
        if not self.is_attached:
            self.refresh(now=True)
            return
        self._copy.mark()
        self.flush()
        self._persist(self._drop_unfinished, PATIENCE_SECONDS)

    def _drop_unfinished(self) -> bool:
        """Give up the checkpoints that lack a lost node's part, here and in the bucket."""
        with self._copy.lock(f"uploads {self.key}"):
            for name, is_stored in self.records.sealed_folders().items():
                if not is_stored:
                    self._copy.remove(f"{self.key}/{name}")
            for name in self.records.deletions():  # they were waiting for one of those
                self.records.forget_deletion(name)
            listing = self.records.pull(self._hasty, self._confirmed().token)
            folders = {match[0] for name in listing if (match := SEALED.match(name))}
            for name in folders:
                if f"{name}/{manifest.NAME}" not in listing:
                    self._confirmed()
                    self.delete_in_bucket(name, self._hasty)
        for name in ("checkpoints", "logs"):
            (self._folder / name).mkdir(parents=True, exist_ok=True)
        return True

    def claim(self, name: str) -> None:
        """Create a folder in the bucket, unless another machine has."""
        claim = files.encode_json(secrets.token_hex(8))

        def write() -> bool:
            if self.is_attached:
                self._confirmed()
            self._hasty.put_if(f"{self.key}/{name}/{_CLAIM}", claim, None)
            self.records.pull(self._hasty, self._tenure.token if self._tenure else None)
            return True

        try:
            self._persist(write, PATIENCE_SECONDS)
        except Conflict:
            raise LeaseHeld(f"{self._folder.name} is already running: another machine has begun {name}") from None

    def publish_init_model(self) -> None:
        """Upload the local folder of the model that the run starts from."""
        key = f"{self.key}/{INIT_MODEL}"
        self._persist(self._sync, PATIENCE_SECONDS)
        sizes = sealed.upload(self._bucket, self._folder / INIT_MODEL, key)
        self._persist(self._sync, PATIENCE_SECONDS)
        self._copy.use(sizes)
