"""A run's small files, kept alike in the bucket and in the working copy.

A journal, which only grows, is stored in segments: `NAME` from its first byte, and `NAME@OFFSET` from later ones.
Only the last segment is ever written again. Of a checkpoint or an export, only the manifest is among these files.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from .. import files
from ..formats import manifest
from .client import Bucket, Conflict, Entry, in_parallel
from .lease import RECORD, Tenure, read_holder
from .working_copy import WorkingCopy

SEGMENT_BYTES = 2**18
INIT_MODEL = "origin"
_METRICS = "metrics.jsonl"

SEALED = re.compile(r"export|checkpoints/step-\d+")
"""The folders of a run that exist once their manifest does."""
LOCAL_ONLY = re.compile(r"(.*/)?(\..*|reserve|\w+\.store)|merged(/.*)?|checkpoints/damaged-.*")
_LARGE = re.compile(rf"{INIT_MODEL}/.*|({SEALED.pattern})/(?!{manifest.NAME}$).*")
_JOURNAL = re.compile(r"(.*\.(?:jsonl|log))(?:@(\d+))?")

Stamp = tuple[int, int]
"""A local file's size and time of modification."""


class _Synced(BaseModel):
    """A file as it was when the bucket and the copy last agreed on it."""

    versions: dict[int, str] = {}
    """Of its objects, by the offset at which each starts."""
    stamp: Stamp | None = None
    stored_bytes: int = 0


class _State(BaseModel):
    token: str | None = None
    """Of the lease under which the local changes were made. Under any other, they are void."""
    files: dict[str, _Synced] = {}
    init_model: dict[str, int] = {}
    """The sizes of that folder's files, by name. It need not have a manifest."""


def stamp_of(path: Path) -> Stamp | None:
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    return stat.st_size, stat.st_mtime_ns


def sealed_folder(name: str) -> str | None:
    """Return the checkpoint or export whose manifest a file is, if it is one."""
    folder, _, file_name = name.rpartition("/")
    return folder if file_name == manifest.NAME and SEALED.fullmatch(folder) else None


def _is_record(name: str) -> bool:
    return name != RECORD and not LOCAL_ONLY.fullmatch(name) and not _LARGE.fullmatch(name)


def _object_name(name: str, offset: int) -> str:
    return f"{name}@{offset:012d}" if offset else name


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
        self._copy = copy
        self._key = key
        self._folder = copy.root / key
        self._state_file = copy.root / ".mirrors" / key / "state.json"
        self._deletions_dir = self._state_file.with_name("deletions")

    def state(self) -> _State:
        return _State(**files.read_json(self._state_file, {}))

    def lock(self) -> FileLock:
        """Return the lock that a pull and a push hold."""
        return self._copy.lock(f"records {self._key}")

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
        for folder, subfolders, file_names in os.walk(self._folder):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            prefix = f"{folder}/".removeprefix(f"{self._folder}/")
            for name in filter(_is_record, (prefix + file_name for file_name in file_names)):
                if stamp := stamp_of(self._folder / name):
                    stamps[name] = stamp
        return stamps

    def sealed_folders(self) -> dict[str, bool]:
        """Return the local checkpoints and export, each with whether the bucket has it."""
        synced = self.state().files
        paths = [
            *self._folder.glob(f"checkpoints/step-*/{manifest.NAME}"),
            *self._folder.glob(f"export/{manifest.NAME}"),
        ]
        names = {path.relative_to(self._folder).as_posix(): stamp_of(path) for path in paths}
        return {
            folder: synced.get(name, _Synced()).stamp == stamp
            for name, stamp in names.items()
            if stamp and (folder := sealed_folder(name))
        }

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

    def pull(self, bucket: Bucket, token: str | None = None, *, discard: bool = False) -> dict[str, Entry]:
        """Bring in what has changed in the bucket, and return its listing. `token` is the lease's, if it is known.

        Local changes stay while the lease under which they were made does, unless `discard` is given.
        """
        with self._changing_state() as state:
            listing = bucket.list(self._key)
            if token is None and RECORD in listing and (holder := read_holder(bucket, self._key)[0]):
                token = holder["token"]
            local = self._local_files()
            # Without the last metrics, a checkpoint that is not uploaded yet would leave a gap in them.
            metrics_bytes = local[_METRICS][0] if _METRICS in local else 0
            has_lost_metrics = metrics_bytes < state.files.get(_METRICS, _Synced()).stored_bytes
            discard |= token is None or token != state.token or has_lost_metrics
            for checkpoint in self.deletions() if discard else ():
                self.forget_deletion(checkpoint)
            deleted = self.deletions()
            stored = _versions_by_file(listing)

            def reconcile(name: str) -> None:
                synced = state.files.get(name, _Synced())
                versions = stored.get(name, {})
                is_unchanged = name in local and local[name] == synced.stamp
                has_shrunk = name in local and local[name][0] < synced.stored_bytes
                if name in local and not (is_unchanged or discard or has_shrunk):
                    stored_bytes = synced.stored_bytes if versions else 0
                    state.files[name] = _Synced(versions=versions, stamp=synced.stamp, stored_bytes=stored_bytes)
                elif not versions or sealed_folder(name) in deleted:
                    state.files.pop(name, None)
                    if name in local:  # and not written since
                        self._remove(name)
                elif not is_unchanged or versions != synced.versions:
                    state.files[name] = self._download(bucket, name, versions, synced if is_unchanged else _Synced())

            names = local.keys() | stored.keys() | state.files.keys()
            settled = {
                name
                for name, synced in state.files.items()
                if name in local and (local[name], stored.get(name)) == (synced.stamp, synced.versions)
            }
            in_parallel(reconcile, names - settled - {manifest.NAME})
            reconcile(manifest.NAME)  # last, since it makes the run exist
            state.token = token
            state.init_model = {
                name: entry.size for name, entry in listing.items() if name.startswith(f"{INIT_MODEL}/")
            }
        return listing

    def _remove_files_under(self, manifest_name: str) -> None:
        """Delete the large files that go with a manifest."""
        if folder := INIT_MODEL if manifest_name == manifest.NAME else sealed_folder(manifest_name):
            self._copy.remove(f"{self._key}/{folder}")

    def _remove(self, name: str) -> None:
        path = self._folder / name
        if path.exists():
            self._remove_files_under(name)
            path.unlink(missing_ok=True)
            if name.startswith(("attempts/", "jobs/")) and not any(path.parent.glob("*.json")):
                files.remove(path.parent)  # an attempt exists as long as its folder does

    def _download(self, bucket: Bucket, name: str, versions: dict[int, str], intact: _Synced) -> _Synced:
        """Replace a local file with the bucket's. Of a journal, the `intact` segments at its start stay."""
        path = self._folder / name
        first = min((offset for offset in versions if versions[offset] != intact.versions.get(offset)), default=0)
        offsets = sorted(offset for offset in versions if offset >= first)
        segments = in_parallel(lambda offset: bucket.get(f"{self._key}/{_object_name(name, offset)}"), offsets)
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
        return _Synced(
            versions=versions, stamp=stamp, stored_bytes=stamp[0] if stamp and _JOURNAL.fullmatch(name) else 0
        )

    def push(self, bucket: Bucket, tenure: Tenure) -> bool:
        """Upload the local changes, and return whether all went up. If not, `pull` and try again.

        Each write is on condition that the object is as it was last seen, so a request that was held up until
        another machine had taken over replaces nothing of that one's.
        """
        with self._changing_state() as state:
            if state.token != tenure.token:
                return False
            run_exists = (self._folder / manifest.NAME).exists()  # asked first, so that all its files are found
            changed = [
                name
                for name, stamp in self._local_files().items()
                if stamp != state.files.get(name, _Synced()).stamp and not sealed_folder(name)
            ]

            def send(name: str) -> bool:
                with suppress(Conflict, FileNotFoundError):
                    state.files[name] = self._upload(bucket, name, state.files.get(name, _Synced()), tenure.confirm)
                    return True
                return False

            if not all(in_parallel(send, [name for name in changed if name != manifest.NAME])):
                return False
            return manifest.NAME not in changed or (run_exists and send(manifest.NAME))

    def _upload(self, bucket: Bucket, name: str, synced: _Synced, confirm: Callable[[], None]) -> _Synced:
        is_journal = bool(_JOURNAL.fullmatch(name))
        last = max(synced.versions, default=0)
        start = last if synced.stored_bytes - last < SEGMENT_BYTES else synced.stored_bytes
        with (self._folder / name).open("rb") as file:
            stat = os.fstat(file.fileno())
            file.seek(start)
            data = _whole_lines(name, file.read(stat.st_size - start))
        versions = dict(synced.versions)
        if start + len(data) > synced.stored_bytes or not is_journal:
            confirm()
            versions[start] = bucket.put_if(f"{self._key}/{_object_name(name, start)}", data, versions.get(start))
        stored_bytes = start + len(data) if is_journal else 0
        return _Synced(versions=versions, stamp=(stat.st_size, stat.st_mtime_ns), stored_bytes=stored_bytes)
