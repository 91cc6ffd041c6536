"""What a process that is attached to a run sends to the bucket, and in which order."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO

from ...errors import KilnError
from .. import files
from ..formats import manifest
from . import sealed
from .client import Bucket, Conflict, in_parallel
from .lease import Tenure
from .multipart import MultipartUploads
from .records import SEALED, Records, stamp_of
from .working_copy import WorkingCopy


class Uploader:
    """Writes the run at `key` under one tenure. Each method tries once: it raises, or returns whether it succeeded.

    A `name` is a path inside the run's folder.
    """

    def __init__(self, url: str, copy: WorkingCopy, key: str, tenure: Tenure) -> None:
        self.tenure = tenure
        self._bucket = Bucket(url, patience=0)
        self._copy = copy
        self._key = key
        self._folder = copy.root / key
        self._records = Records(copy, key)

    def sync(self) -> bool:
        """Exchange the small files."""
        self.tenure.confirm()
        self._records.pull(self._bucket, self.tenure.token)
        return self._records.push(self._bucket, self.tenure)

    def upload(self, should_stop: Callable[[], bool] = lambda: False) -> bool:
        """Upload the checkpoints and the export, always the newest first, and delete what has been pruned.

        A slow bucket so misses the checkpoints that are pruned before their turn, and never loses its newest.
        """
        tried: set[str] = set()
        while not should_stop():
            with self._copy.lock(f"uploads {self._key}"):
                deletions = self._records.deletions()
                is_stored = self._records.sealed_folders()
                name = max((name for name in is_stored.keys() - tried if not is_stored[name]), default=None)
                if name:
                    tried.add(name)
                    try:
                        is_stored[name] = self._upload_folder(name)
                    except Conflict:  # with a request of this machine's own, whose answer was lost
                        return False
                if is_stored.get(max(is_stored.keys() - {"export"}, default="")):
                    self._carry_out(deletions)
                if name is None:
                    return True
        return False

    def _carry_out(self, deletions: list[str]) -> None:
        for name in set(deletions) & set(self._records.deletions()):  # or that step has been saved again
            self.tenure.confirm()
            if self.tenure.is_owner:
                sealed.delete(self._bucket, f"{self._key}/{name}")
            self._records.forget_deletion(name)

    def _upload_folder(self, name: str) -> bool:
        """Upload this node's files of a folder, and on the first node its manifest, once all are there.

        Return whether the bucket has the folder now.
        """
        bucket = self._bucket
        tenure = self.tenure
        folder = self._folder / name
        key = f"{self._key}/{name}"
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
                tenure.confirm()
                if stored_hash is not None:
                    bucket.delete([f"{key}/{file}"])
                bucket.upload_new(f"{key}/{file}", opened[file], entries[file].sha256, tenure.is_valid)
                return True

            tenure.confirm()
            stored = bucket.get(manifest_key)
            if files.decode_json(stored.data if stored else None, {}).get("files") != files.decode_json(data)["files"]:
                if stored and tenure.is_owner:
                    tenure.confirm()
                    bucket.delete([manifest_key])
                stored = None
                if not all(in_parallel(send, entries, sealed.UPLOAD_THREADS)) or not tenure.is_owner:
                    return False
        version = stored.version if stored else None
        if tenure.is_owner:
            if not self.sync():  # the metrics up to this step, and what was recorded before an export
                raise Conflict
            if stamp_of(folder / manifest.NAME) is None and name not in self._records.deletions():
                return False  # it was not pruned, but lost or made void
            tenure.confirm()
            version = bucket.put_if(manifest_key, data, version)
        assert version is not None
        self._records.mark_stored(f"{name}/{manifest.NAME}", stamp, version)
        self._copy.use({f"{key}/{file}": entries[file].size for file in opened if (folder / file).exists()})
        return True

    def drop_unfinished(self) -> bool:
        """Give up the checkpoints that lack a lost node's part, here and in the bucket."""
        with self._copy.lock(f"uploads {self._key}"):
            for name, is_stored in self._records.sealed_folders().items():
                if not is_stored:
                    self._copy.remove(f"{self._key}/{name}")
            for name in self._records.deletions():  # they were waiting for one of those
                self._records.forget_deletion(name)
            listing = self._records.pull(self._bucket, self.tenure.token)
            for name in {match[0] for path in listing if (match := SEALED.match(path))}:
                if f"{name}/{manifest.NAME}" not in listing:
                    self.tenure.confirm()
                    sealed.delete(self._bucket, f"{self._key}/{name}")
        return True

    def abort_earlier_uploads(self) -> None:
        """End those of the holder before. If that was only frozen, it could still complete them."""
        if self._bucket.scheme == "s3":
            with suppress(KilnError):  # it takes permissions of its own, and a checkpoint's hashes are the last guard
                uploads = MultipartUploads(self._bucket)
                for upload in list(uploads.list(self._key)):
                    uploads.abort(upload)
