"""A run's small files, kept alike in the bucket and in the working copy.

They go both ways, since every node writes some, and so does `lmkiln stop` from any machine. A file that was changed
here under the present lease goes up. For every other file, the bucket's version counts.

A journal, which only grows, is stored in segments: `NAME` from its first byte, and `NAME@OFFSET` from later ones.
Only the last segment is ever written again. Of a checkpoint or an export, only the manifest is among these files.
"""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import BaseModel

from .. import files
from ..formats import manifest
from ..lease import RECORD
from ..store import Unreachable
from ..threads import in_parallel
from .client import Bucket, Conflict, Entry
from .lease import FencedBucket, read_holder
from .working_copy import WorkingCopy

SEGMENT_BYTES = 2**18
INIT_MODEL = "origin"
_METRICS = "metrics.jsonl"

SEALED = re.compile(r"export|checkpoints/step-\d+")
"""The folders of a run that exist once their manifest does."""
LOCAL_ONLY = re.compile(r"(.*/)?(\..*|reserve|\w+\.store)|merged(/.*)?|checkpoints/damaged-.*")
_LARGE = re.compile(rf"{INIT_MODEL}/.*|({SEALED.pattern})/(?!{manifest.NAME}$).*")
_JOURNAL = re.compile(r"(.*\.(?:jsonl|log))(?:@(\d+))?")


class Changing(Unreachable):
    """An object or a file has changed under an upload. The next try starts from what is there then."""

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(f"the bucket at {bucket.url} keeps changing")


class Stamp(NamedTuple):
    """What tells that a local file has changed."""

    size: int
    modified_ns: int


class _Synced(BaseModel):
    """A file as it was when the bucket and the copy last agreed on it."""

    versions: dict[int, str] = {}
    """The versions of the file's objects, by the offset at which each starts."""
    stamp: Stamp | None = None
    stored_bytes: int = 0
    """How much of a journal the bucket has."""


class _State(BaseModel):
    token: str | None = None
    """The token of the lease under which the local changes were made. Under any other lease, they are void."""
    files: dict[str, _Synced] = {}
    init_model: dict[str, int] = {}
    """The sizes of the starting model's files, by name. That folder need not have a manifest."""

    def synced(self, name: str) -> _Synced:
        return self.files.get(name) or _Synced()


def stamp_of(path: Path) -> Stamp | None:
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    return Stamp(stat.st_size, stat.st_mtime_ns)


def _sealed_folder(name: str) -> str | None:
    """Return the checkpoint or export whose manifest a file is, if it is one."""
    folder, _, file_name = name.rpartition("/")
    return folder if file_name == manifest.NAME and SEALED.fullmatch(folder) else None


def _is_record(name: str) -> bool:
    return name != RECORD and not LOCAL_ONLY.fullmatch(name) and not _LARGE.fullmatch(name)


def _versions_by_file(listing: dict[str, Entry]) -> dict[str, dict[int, str]]:
    versions: dict[str, dict[int, str]] = {}
    for name, entry in listing.items():
        segment = _JOURNAL.fullmatch(name)
        file_name, offset = (segment[1], int(segment[2] or 0)) if segment else (name, 0)
        if _is_record(file_name):
            versions.setdefault(file_name, {})[offset] = entry.version
    return versions


def _whole_lines(name: str, data: bytes) -> bytes:
    """Return the data without a JSON line that is still being written, or that a crash has torn."""
    return data[: data.rfind(b"\n") + 1] if name.endswith(".jsonl") else data


class Records:
    """The small files of the run at `key`, by their names inside its folder. All processes of a copy share them."""

    def __init__(self, copy: WorkingCopy, key: str) -> None:
        self.copy = copy
        self.key = key
        self.folder = copy.root / key
        self._state_file = copy.root / ".mirrors" / key / "state.json"
        self._deletions_dir = self._state_file.with_name("deletions")
        self._metrics_mark = self._state_file.with_name("has-metrics")
        self._epoch_file = self._state_file.with_name("epoch")

    def state(self) -> _State:
        return _State(**files.read_json(self._state_file, {}))

    def lock(self) -> FileLock:
        """Return the lock that a pull and a push hold."""
        return self.copy.lock(f"records {self.key}")

    @contextmanager
    def _changing_state(self) -> Iterator[_State]:
        with self.lock():
            state = self.state()
            before = state.model_dump_json()
            try:
                yield state
            finally:
                if (after := state.model_dump_json()) != before:
                    self._state_file.parent.mkdir(parents=True, exist_ok=True)
                    files.write_bytes(self._state_file, after.encode(), durable=False)

    def _local_files(self) -> dict[str, Stamp]:
        stamps = {}
        for folder, subfolders, file_names in os.walk(self.folder):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            prefix = f"{folder}/".removeprefix(f"{self.folder}/")
            for name in filter(_is_record, (prefix + file_name for file_name in file_names)):
                if stamp := stamp_of(self.folder / name):
                    stamps[name] = stamp
        return stamps

    def sealed_folders(self) -> dict[str, bool]:
        """Return the local checkpoints and export, each with whether the bucket has it."""
        state = self.state()
        is_stored = {}
        for name in ("export", *(f"checkpoints/{path.name}" for path in self.folder.glob("checkpoints/step-*"))):
            if SEALED.fullmatch(name) and (stamp := stamp_of(self.folder / name / manifest.NAME)):
                is_stored[name] = state.synced(f"{name}/{manifest.NAME}").stamp == stamp
        return is_stored

    def last_stored_step(self) -> int:
        """Return the step of the newest checkpoint that the bucket is known to have, or 0."""
        stored = (name for name, synced in self.state().files.items() if synced.versions)
        matches = (re.match(r"checkpoints/step-(\d+)", name) for name in stored)
        return max((int(match[1]) for match in matches if match), default=0)

    def mark_stored(self, name: str, stamp: Stamp, version: str) -> None:
        with self._changing_state() as state:
            state.files[name] = _Synced(versions={0: version}, stamp=stamp)

    def deletions(self) -> list[str]:
        """Return the checkpoints that are deleted here, and not yet in the bucket.

        They are noted, and never inferred from what is missing: a working copy may be wiped at any moment.
        """
        return [f"checkpoints/{path.name}" for path in self._deletions_dir.glob("*")]

    def note_deletion(self, checkpoint: str) -> None:
        self._deletions_dir.mkdir(parents=True, exist_ok=True)
        (self._deletions_dir / Path(checkpoint).name).touch()

    def forget_deletion(self, checkpoint: str) -> None:
        (self._deletions_dir / Path(checkpoint).name).unlink(missing_ok=True)

    def note_journal(self, name: str) -> None:
        """Note that a journal has been written, so that the loss of the metrics shows before their first upload."""
        if name == _METRICS:
            self._metrics_mark.parent.mkdir(parents=True, exist_ok=True)
            self._metrics_mark.touch()

    def epoch(self) -> bytes | None:
        """Return a value that changes whenever the local changes are discarded. It is None while that is under way."""
        return files.read_bytes(self._epoch_file)

    def pull(self, bucket: Bucket, token: str | None = None, *, discard: bool = False) -> dict[str, Entry]:
        """Bring in what has changed in the bucket, and return its listing. `token` is the lease's, if it is known.

        Local changes stay while the lease under which they were made does, unless `discard` is given.
        """
        with self._changing_state() as state:
            listing = bucket.list(self.key)
            if token is None and RECORD in listing and (holder := read_holder(bucket, self.key)[0]):
                token = holder["token"]
            if discard or token is None or token != state.token or self._has_lost_metrics(state):
                discard = True
                self._epoch_file.unlink(missing_ok=True)  # first, so that no rank adds to what is found next
                self._metrics_mark.unlink(missing_ok=True)
                for checkpoint in self.deletions():
                    self.forget_deletion(checkpoint)
            local = self._local_files()
            deleted = self.deletions()
            stored = _versions_by_file(listing)
            outdated = {}  # by name: the version of the file that is here
            for name in sorted(local.keys() | stored.keys() | state.files.keys()):
                synced = state.synced(name)
                versions = stored.get(name, {})
                stamp = local.get(name)
                is_unchanged = stamp is not None and stamp == synced.stamp
                if stamp and not is_unchanged and not discard and stamp.size >= synced.stored_bytes:  # it is to go up
                    stored_bytes = synced.stored_bytes if versions else 0
                    state.files[name] = _Synced(versions=versions, stamp=synced.stamp, stored_bytes=stored_bytes)
                elif not versions or _sealed_folder(name) in deleted:
                    state.files.pop(name, None)
                    if stamp:  # or a file that was written just now would go
                        self._remove(name)
                elif not is_unchanged or versions != synced.versions:
                    outdated[name] = synced if is_unchanged else _Synced()

            def download(name: str) -> None:
                state.files[name] = self._download(bucket, name, stored[name], outdated[name])

            in_parallel(download, [name for name in outdated if name != manifest.NAME])
            if manifest.NAME in outdated:  # last, since it makes the run exist
                download(manifest.NAME)
            state.token = token
            state.init_model = {
                name: entry.size for name, entry in listing.items() if name.startswith(f"{INIT_MODEL}/")
            }
            if not self._epoch_file.exists():
                self._epoch_file.parent.mkdir(parents=True, exist_ok=True)
                self._epoch_file.write_text(secrets.token_hex(8))
        return listing

    def _has_lost_metrics(self, state: _State) -> bool:
        """Whether the metrics have shrunk. A checkpoint that is not uploaded yet would then leave a gap in them."""
        least_bytes = max(state.synced(_METRICS).stored_bytes, int(self._metrics_mark.exists()))
        stamp = stamp_of(self.folder / _METRICS)
        return (stamp.size if stamp else 0) < least_bytes

    def _object_key(self, name: str, offset: int) -> str:
        return f"{self.key}/{name}@{offset:012d}" if offset else f"{self.key}/{name}"

    def _remove_files_under(self, manifest_name: str) -> None:
        """Delete the large files that go with a manifest. For the run's own, that is the starting model."""
        if folder := INIT_MODEL if manifest_name == manifest.NAME else _sealed_folder(manifest_name):
            self.copy.remove(f"{self.key}/{folder}")

    def _remove(self, name: str) -> None:
        path = self.folder / name
        if path.exists():
            self._remove_files_under(name)
            path.unlink(missing_ok=True)
            if name.startswith(("attempts/", "jobs/")) and not any(path.parent.glob("*.json")):
                files.remove(path.parent)  # an attempt exists as long as its folder does

    def _download(self, bucket: Bucket, name: str, versions: dict[int, str], intact: _Synced) -> _Synced:
        """Replace a local file with the bucket's. Of a journal, the `intact` segments at its start stay."""
        path = self.folder / name
        first = min((offset for offset in versions if versions[offset] != intact.versions.get(offset)), default=0)
        offsets = sorted(offset for offset in versions if offset >= first)
        segments = in_parallel(lambda offset: bucket.get(self._object_key(name, offset)), offsets)
        if None in segments:  # it has just been deleted
            self._remove(name)
            return _Synced()
        contents = dict(zip(offsets, filter(None, segments), strict=True))
        if _JOURNAL.fullmatch(name):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with path.open("r+b") as file:
                for offset, content in contents.items():
                    file.seek(offset)
                    file.write(_whole_lines(name, content.data))
                file.truncate()
        else:
            if contents[0].data != files.read_bytes(path):
                self._remove_files_under(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(path, contents[0].data, durable=False)
        stamp = stamp_of(path)
        versions = versions | {offset: content.version for offset, content in contents.items()}
        stored_bytes = stamp.size if stamp and _JOURNAL.fullmatch(name) else 0
        return _Synced(versions=versions, stamp=stamp, stored_bytes=stored_bytes)

    def push(self, bucket: FencedBucket) -> None:
        """Upload the local changes. If that raises Changing, `pull` and try again.

        Each write is on condition that the object is as it was last seen, so a request that was held up until
        another machine had taken over replaces nothing of that machine's.
        """
        with self._changing_state() as state:
            run_exists = (self.folder / manifest.NAME).exists()  # asked first, so that all its files are found
            changed = [
                name
                for name, stamp in self._local_files().items()
                if stamp != state.synced(name).stamp and not _sealed_folder(name)
            ]

            def send(name: str) -> bool:
                try:
                    state.files[name] = self._upload(bucket, name, state.synced(name))
                except (Conflict, FileNotFoundError):
                    return False
                return True

            if state.token != bucket.tenure.token or not all(in_parallel(send, set(changed) - {manifest.NAME})):
                raise Changing(bucket)
            if manifest.NAME in changed and not (run_exists and send(manifest.NAME)):
                raise Changing(bucket)

    def _upload(self, bucket: Bucket, name: str, synced: _Synced) -> _Synced:
        """Upload a file. Of a journal, only the last segment goes up, or a new one once that is full."""
        is_journal = bool(_JOURNAL.fullmatch(name))
        last_segment = max(synced.versions, default=0)
        start = last_segment if synced.stored_bytes - last_segment < SEGMENT_BYTES else synced.stored_bytes
        with (self.folder / name).open("rb") as file:
            stat = os.fstat(file.fileno())
            file.seek(start)
            data = _whole_lines(name, file.read(stat.st_size - start))
        versions = dict(synced.versions)
        if start + len(data) > synced.stored_bytes or not is_journal:
            versions[start] = bucket.put_if(self._object_key(name, start), data, versions.get(start))
        stored_bytes = start + len(data) if is_journal else 0
        return _Synced(versions=versions, stamp=Stamp(stat.st_size, stat.st_mtime_ns), stored_bytes=stored_bytes)
