"""What a process that writes a run sends to the bucket, and in which order."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any

from ...errors import KilnError
from .. import files
from ..formats import manifest
from ..formats.manifest import FileEntry
from ..lease import LeaseLost
from ..store import StorageFault, Unreachable
from ..threads import in_background, in_parallel
from ..timing import TIMING
from . import sealed
from .client import Conflict, keep_trying
from .lease import FencedBucket
from .records import SEALED, Changing, Records, Stamp, stamp_of

log = logging.getLogger(__name__)


class Uploader:
    """Writes one run to the bucket, under one tenure of its lease. A `name` is a path inside the run's folder."""

    def __init__(self, bucket: FencedBucket, records: Records) -> None:
        self.tenure = bucket.tenure
        self.bucket = bucket
        self._records = records
        self._copy = records.copy
        self._key = records.key
        self._folder = records.folder
        self._hashed: set[tuple[str, Stamp]] = set()  # the folders that were found whole, with their manifests' stamps
        self._stored_traces: dict[str, Stamp] = {}

    def sync(self) -> None:
        """Try once to exchange the small files."""
        self.tenure.confirm()
        self._records.pull(self.bucket, self.tenure.token)
        self._records.push(self.bucket)

    def upload(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Try once to upload the checkpoints, the export and the traces, and to delete the pruned checkpoints.

        The newest always goes first, so a slow bucket misses only those that are pruned before their turn.
        """
        tried: set[str] = set()
        while not should_stop():
            with self._copy.lock(f"uploads {self._key}"):
                deletions = self._records.deletions()  # first, so that each is older than a checkpoint found next
                is_stored = self._records.sealed_folders()
                name = max((name for name in is_stored.keys() - tried if not is_stored[name]), default=None)
                if name:
                    tried.add(name)
                    try:
                        is_stored[name] = self._upload_folder(name)
                    except Conflict:  # with a request of this machine's own, whose answer was lost
                        raise Changing(self.bucket) from None
                newest_checkpoint = max(is_stored.keys() - {"export"}, default=None)
                if newest_checkpoint and is_stored[newest_checkpoint]:
                    self._delete_pruned(deletions)
                if name is None:
                    self._upload_traces()
                    return

    def _upload_traces(self) -> None:
        for name, stamp in self._records.traces().items() - self._stored_traces.items():
            key = f"{self._key}/{name}"
            if self.bucket.size(key) != stamp.size:
                with suppress(FileNotFoundError), (self._folder / name).open("rb") as file:
                    self.bucket.upload(key, file)
            self._stored_traces[name] = stamp

    def _delete_pruned(self, deletions: list[str]) -> None:
        for name in sorted(set(deletions) & set(self._records.deletions())):  # a step may have been saved again
            self.tenure.confirm()
            if self.tenure.is_owner:
                sealed.delete(self.bucket, f"{self._key}/{name}")
            self._records.forget_deletion(name)

    def _give_up_damaged(self, name: str, file: str) -> StorageFault:
        """Delete a local folder that is damaged, and keep the checkpoints in the bucket that it was to replace."""
        for older in self._records.deletions():
            self._records.forget_deletion(older)
        self._copy.remove(f"{self._key}/{name}")
        return StorageFault(f"{self._folder / name / file} was damaged before its upload, so {name} is given up")

    def _require_whole(
        self, name: str, stamp: Stamp, opened: dict[str, IO[bytes]], entries: dict[str, FileEntry]
    ) -> None:
        """Hash a folder's open files before its first upload, since the bucket's older checkpoint then goes."""

        def is_whole(file: str) -> bool:
            content: Any = opened[file]
            return hashlib.file_digest(content, "sha256").hexdigest() == entries[file].sha256

        if (name, stamp) not in self._hashed:
            for file, whole in zip(opened, in_parallel(is_whole, opened, sealed.UPLOAD_THREADS), strict=True):
                if not whole:
                    raise self._give_up_damaged(name, file)
            self._hashed.add((name, stamp))

    def _upload_folder(self, name: str) -> bool:
        """Upload this node's files of a folder, and on the first node its manifest, once all files are there.

        Return whether the bucket has the folder now.
        """
        bucket = self.bucket
        folder = self._folder / name
        key = f"{self._key}/{name}"
        manifest_key = f"{key}/{manifest.NAME}"
        with ExitStack() as stack:
            stamp = stamp_of(folder / manifest.NAME)
            manifest_data = files.read_bytes(folder / manifest.NAME)
            listed = sealed.decode_manifest(manifest_data)
            entries = listed.files if listed else {}
            opened: dict[str, IO[bytes]] = {}  # before any request, since the folder may be pruned at any moment
            for file in entries:
                with suppress(FileNotFoundError):  # it is another node's
                    opened[file] = stack.enter_context((folder / file).open("rb"))
            if not (stamp and manifest_data and entries):  # it is gone, or damaged, and then the next pull sees to it
                return False

            def send(file: str) -> bool:
                stored_hash = bucket.uploaded_hash(f"{key}/{file}")
                if stored_hash == entries[file].sha256 or file not in opened:
                    return stored_hash == entries[file].sha256
                if stored_hash is not None:
                    bucket.delete(f"{key}/{file}")
                bucket.upload_new(f"{key}/{file}", opened[file], entries[file].sha256)
                return True

            self.tenure.confirm()
            is_owner = self.tenure.is_owner
            stored = bucket.get(manifest_key)
            if not (stored and sealed.list_same_files(stored.data, manifest_data)):
                self._require_whole(name, stamp, opened, entries)
                if stored and is_owner:
                    bucket.delete(manifest_key)
                stored = None
                if not all(in_parallel(send, entries, sealed.UPLOAD_THREADS)) or not is_owner:
                    return False
        version = stored.version if stored else None
        if is_owner:
            self.sync()  # the metrics up to this step, and what was recorded before an export
            if stamp_of(folder / manifest.NAME) is None and name not in self._records.deletions():
                return False  # it was not pruned, but lost or made void
            version = bucket.put_if(manifest_key, manifest_data, version)
        assert version is not None
        self._records.mark_stored(f"{name}/{manifest.NAME}", stamp, version, manifest_data)
        self._copy.use({f"{key}/{file}": entries[file].size for file in opened if (folder / file).exists()})
        return True

    def persist(self, work: Callable[[], object], seconds: float) -> None:
        """Repeat some work until it succeeds. After so many seconds of failures, say what is at stake."""
        try:
            keep_trying(work, Unreachable, seconds)
        except Unreachable as error:
            raise Unreachable(
                f"{error}, so the latest work on {self._folder.name} is only in this machine's working copy; "
                f"{self._what_is_safe()}. The same command here uploads it"
            ) from None

    def _what_is_safe(self) -> str:
        step = self._records.last_stored_step()
        return f"the bucket has the checkpoint of step {step:,}" if step else "the bucket has no checkpoint yet"

    def flush(self, *, in_haste: bool = False) -> None:
        """Return once the bucket has all that this machine can give it, or raise."""

        def send_all() -> None:
            self.upload()
            self.sync()

        with self.tenure.renewing():  # a rank has no other thread that does so
            self.persist(send_all, TIMING.bucket_last_upload if in_haste else TIMING.bucket_patience)

    def drop_unfinished(self) -> None:
        """After a `flush`, give up the checkpoints that lack a lost node's part, here and in the bucket."""

        def drop() -> None:
            with self._copy.lock(f"uploads {self._key}"):
                for name, is_stored in self._records.sealed_folders().items():
                    if not is_stored:
                        self._copy.remove(f"{self._key}/{name}")
                for name in self._records.deletions():  # they were waiting for one of those
                    self._records.forget_deletion(name)
                listing = self._records.pull(self.bucket, self.tenure.token)
                for name in sorted({match[0] for path in listing if (match := SEALED.match(path))}):
                    if f"{name}/{manifest.NAME}" not in listing:
                        sealed.delete(self.bucket, f"{self._key}/{name}")

        self.persist(drop, TIMING.bucket_patience)

    @contextmanager
    def running(self) -> Iterator[None]:
        """During the block, exchange the small files from one thread, and upload checkpoints from another."""

        def keep_syncing(block_ended: threading.Event) -> None:
            self._repeat(self.sync, "the run's records", block_ended, TIMING.bucket_sync, 2 * TIMING.bucket_sync)

        def keep_uploading(block_ended: threading.Event) -> None:
            upload = partial(self.upload, block_ended.is_set)
            self._repeat(upload, "checkpoints", block_ended, TIMING.bucket_poll, TIMING.slow_upload)

        with in_background(keep_syncing), in_background(keep_uploading):
            yield

    def _repeat(
        self, work: Callable[[], None], what: str, until: threading.Event, pause: float, late_seconds: float
    ) -> None:
        """Repeat the upload of `what`. Log when it has not succeeded for `late_seconds`, and when it has again."""
        was_late = False
        done_at = time.monotonic()
        while not until.wait(pause):
            error = None
            try:
                work()
            except LeaseLost:
                return
            except Exception as caught:  # whatever it is, training must not go on with nobody uploading
                error = caught
            seconds = time.monotonic() - done_at - pause
            will_not_pass = isinstance(error, KilnError) and not isinstance(error, Unreachable)
            is_late = seconds > late_seconds or will_not_pass
            if is_late and not was_late:
                trouble = error or f"the bucket at {self.bucket.url} is slow: {what} took {seconds:.0f} s"
                log.warning("%s. Work goes on in the working copy, and %s", trouble, self._what_is_safe())
            elif was_late and not is_late:
                log.info("the bucket is up to date with %s again", what)
            was_late = is_late
            if error is None:
                done_at = time.monotonic()
