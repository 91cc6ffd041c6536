"""A run's small files, kept alike in the bucket and in the working copy.

They go both ways, since every node writes some, and so does `lmkiln stop` from any machine. A file that was changed
here under the present lease goes up. For every other file, the bucket's version counts.

A journal, which only grows, is stored in segments: `NAME` from its first byte, and `NAME@OFFSET` from later ones.
Only the last segment is ever written again. Of a checkpoint or an export, only the manifest is among these files.

A file that has changed in any other way than by lmkiln's own writing is damaged: it never goes up, and the bucket's
version takes its place.
"""

import logging
import os
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import BaseModel, TypeAdapter

from .. import checksummed, files
from ..formats import manifest
from ..lease import RECORD, UNKNOWN
from ..store import Unreachable
from ..threads import in_parallel
from . import sealed
from .client import Bucket, Conflict, Entry
from .lease import FencedBucket, read_lease
from .own_writes import OwnWrites
from .working_copy import MIRRORS, WorkingCopy

log = logging.getLogger(__name__)

SEGMENT_BYTES = 2**18
INIT_MODEL = "origin"
_METRICS = "metrics.jsonl"

SEALED = re.compile(r"export|checkpoints/step-\d+")
"""The folders of a run that exist once their manifest does."""
LOCAL_ONLY = re.compile(r"(.*/)?(\..*|reserve|\w+\.store)|merged(/.*)?|checkpoints/damaged-.*")
_TRACES = "logs/trace-"
_LARGE = re.compile(rf"{INIT_MODEL}/.*|{_TRACES}.*|({SEALED.pattern})/(?!{manifest.NAME}$).*")
_ON_DEMAND = re.compile(r".*\.gz")
"""The records of some megabytes. Only a process that writes the run pulls them unasked, so as never to wait."""
_EPOCH = re.compile(rb"[0-9a-f]{16}")
_JOURNAL = re.compile(r"(.*\.(?:jsonl|log))(?:@(\d+))?")


class Changing(Unreachable):
    """An object or a file has changed under an upload. The next try starts from what is there then."""

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(f"the bucket at {bucket.url} keeps changing")


class Stamp(NamedTuple):
    """What tells that a local file has changed."""

    size: int
    modified_ns: int


class _Checksum(NamedTuple):
    """What tells that some bytes are as they were."""

    size: int
    crc32: int

    @classmethod
    def of(cls, data: bytes) -> "_Checksum":
        return cls(len(data), zlib.crc32(data))


class _Synced(BaseModel, extra="forbid"):
    """A file as it was when the bucket and the copy last agreed on it."""

    versions: dict[int, str] = {}
    """The versions of the file's objects, by the offset at which each starts."""
    stamp: Stamp | None = None
    stored_bytes: int = 0
    """How much of a journal the bucket has."""
    checksums: dict[int, _Checksum] = {}
    """Those of the bytes that were sent or received, by the offset at which each object starts."""


class _State(BaseModel, extra="forbid"):
    token: str | None = None
    """The token of the lease under which the local changes were made. Under any other lease, they are void."""
    files: dict[str, _Synced] = {}
    init_model: dict[str, int] = {}
    """The sizes of the starting model's files, by name. That folder need not have a manifest."""
    on_demand: list[str] = []
    """The bucket's records that come down only when they are asked for."""

    def synced(self, name: str) -> _Synced:
        return self.files.get(name) or _Synced()


_STATE = TypeAdapter(_State)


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
        self._state_file = copy.root / MIRRORS / key / "state.json"
        self._deletions_dir = self._state_file.with_name("deletions")
        self._metrics_mark = self._state_file.with_name("has-metrics")
        self._epoch_file = self._state_file.with_name("epoch")
        self.writes = OwnWrites(self.folder, self._state_file.with_name("writes"))
        self._has_checked_all = False

    def state(self) -> _State:
        """Return the stored state. Without a whole one, no local change belongs to a lease, so none goes up."""
        return checksummed.decode_as(_STATE, files.read_bytes(self._state_file)) or _State()

    def is_on_demand(self, name: str) -> bool:
        """Whether the bucket has a record that a pull brings only if it is `wanted`."""
        return bool(_ON_DEMAND.fullmatch(name)) and name in self.state().on_demand

    def traces(self) -> dict[str, Stamp]:
        """Return the local profiler traces. They are too large for records, so they go up apart and never come down."""
        stamps = {path.relative_to(self.folder).as_posix(): stamp_of(path) for path in self.folder.glob(f"{_TRACES}*")}
        return {name: stamp for name, stamp in stamps.items() if stamp}

    def lock(self) -> FileLock:
        """Return the lock that a pull and a push hold."""
        return self.copy.lock(f"records {self.key}")

    @contextmanager
    def _changing_state(self) -> Iterator[_State]:
        with self.lock():
            state = self.state()
            before = state.model_dump(mode="json")
            try:
                yield state
            finally:
                if (after := state.model_dump(mode="json")) != before:
                    self._state_file.parent.mkdir(parents=True, exist_ok=True)
                    files.write_bytes(self._state_file, checksummed.encode(after), durable=False)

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

    def mark_stored(self, name: str, stamp: Stamp, version: str, data: bytes) -> None:
        with self._changing_state() as state:
            state.files[name] = _Synced(versions={0: version}, stamp=stamp, checksums={0: _Checksum.of(data)})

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
        epoch = files.read_bytes(self._epoch_file)
        return epoch if epoch and _EPOCH.fullmatch(epoch) else None

    def pull(
        self, bucket: Bucket, token: str | None = None, *, discard: bool = False, wanted: str | None = None
    ) -> dict[str, Entry]:
        """Bring in what has changed in the bucket, and return its listing. `token` is the lease's, for its holder.

        Local changes stay while the lease under which they were made does, unless `discard` is given. `wanted` names
        a record that `is_on_demand`.
        """
        is_reader = token is None

        def stays_in_bucket(name: str) -> bool:
            return is_reader and name != wanted and bool(_ON_DEMAND.fullmatch(name))

        with self._changing_state() as state:
            listing = bucket.list(self.key)
            if token is None and RECORD in listing and (holder := read_lease(bucket, self.key).holder):
                token = state.token if holder is UNKNOWN else holder["token"]
            local = self._local_files()
            discard = discard or token is None or token != state.token or self._has_lost_metrics(state)
            damaged = self._find_damage(state, local, with_changed=not discard)
            if discard or any(self._had_unsent_work(name, state.synced(name)) for name in damaged):
                discard = True
                self._void_changes()
                local = self._local_files()
            deleted = self.deletions()
            stored = _versions_by_file(listing)
            outdated = {}  # by name: the version of the file that is here
            for name in sorted(local.keys() | stored.keys() | state.files.keys()):
                synced = state.synced(name)
                versions = stored.get(name, {})
                stamp = local.get(name)
                is_unchanged = stamp is not None and stamp == synced.stamp and name not in damaged
                if stamp and not is_unchanged and not discard and name not in damaged:  # it is to go up
                    kept = synced if versions else _Synced(stamp=synced.stamp)
                    state.files[name] = kept.model_copy(update={"versions": versions})
                elif not versions or _sealed_folder(name) in deleted or (not stamp and stays_in_bucket(name)):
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
            state.on_demand = sorted(filter(_ON_DEMAND.fullmatch, stored))
            self._has_checked_all = True
            if self.epoch() is None:
                self._epoch_file.parent.mkdir(parents=True, exist_ok=True)
                files.write_bytes(self._epoch_file, secrets.token_hex(8).encode(), durable=False)
        return listing

    def _void_changes(self) -> None:
        """Forget all that was noted of the local changes, before the bucket's files replace them."""
        self._epoch_file.unlink(missing_ok=True)  # first, so that no rank adds to what is found next
        self._metrics_mark.unlink(missing_ok=True)
        self.writes.forget()
        for checkpoint in self.deletions():
            self.forget_deletion(checkpoint)

    def _find_damage(self, state: _State, local: dict[str, Stamp], *, with_changed: bool) -> set[str]:
        """Return the local files that are damaged. Those that look unchanged are read once in each process."""

        def is_damaged(name: str) -> bool:
            synced = state.synced(name)
            if local[name] == synced.stamp:
                return not (self._has_checked_all or self._has_stored_bytes(name, synced, synced.checksums))
            if not with_changed:
                return False
            if _JOURNAL.fullmatch(name):
                offsets = sorted(synced.checksums)[-1:] if self._has_checked_all else synced.checksums
                return local[name].size < synced.stored_bytes or not self._has_stored_bytes(name, synced, offsets)
            data = files.read_bytes(self.folder / name)
            if data is None or self._may_go_up(name, data, state):
                return False
            return data == files.read_bytes(self.folder / name)  # or it was only replaced meanwhile

        damaged = set(filter(is_damaged, local))
        for name in sorted(damaged):
            log.warning("%s is damaged, so the bucket's version takes its place", self.folder / name)
        return damaged

    def _has_stored_bytes(self, name: str, synced: _Synced, offsets: Iterable[int]) -> bool:
        """Whether a local file still has what went into its objects at these offsets."""
        with suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
            if stamp_of(self.folder / name) != synced.stamp and not _JOURNAL.fullmatch(name):
                return True  # it has just been replaced
            for offset in offsets:
                expected = synced.checksums[offset]
                if _Checksum.of(os.pread(file.fileno(), expected.size, offset)) != expected:
                    return False
        return True

    def _may_go_up(self, name: str, data: bytes, state: _State) -> bool:
        """Whether a changed file, which is no journal, has content that was meant."""
        if _sealed_folder(name):
            return sealed.decode_manifest(data) is not None
        checksums = state.synced(name).checksums
        if self.writes.has_written(name, data) or checksums.get(0) == _Checksum.of(data):
            return True
        if self.writes.checksums(name):
            return False
        # It was put there by other means, as the tokenizer of a run that is being created is.
        return not checksums or not state.synced(manifest.NAME).versions

    def _had_unsent_work(self, name: str, synced: _Synced) -> bool:
        """Whether a damaged file held something that the bucket lacks, and that the other local changes build on."""
        if name == _METRICS or _sealed_folder(name):
            stamp = stamp_of(self.folder / name)
            return not synced.stamp or not stamp or (name == _METRICS and stamp != synced.stamp)
        stored = {checksum.crc32 for checksum in synced.checksums.values()}
        return "/" not in name and bool(self.writes.checksums(name) - stored)

    def _has_lost_metrics(self, state: _State) -> bool:
        """Whether the metrics have shrunk. A checkpoint that is not uploaded yet would then leave a gap in them."""
        least_bytes = max(state.synced(_METRICS).stored_bytes, int(self._metrics_mark.exists()))
        stamp = stamp_of(self.folder / _METRICS)
        return (stamp.size if stamp else 0) < least_bytes

    def _object_key(self, name: str, offset: int) -> str:
        return f"{self.key}/{name}@{offset:012d}" if offset else f"{self.key}/{name}"

    def _remove_files_under(self, manifest_name: str) -> None:
        """Delete the large files that go with a manifest. For the run's own, those are the origin and the traces."""
        if manifest_name == manifest.NAME:
            for name in (INIT_MODEL, *self.traces()):
                self.copy.remove(f"{self.key}/{name}")
        elif folder := _sealed_folder(manifest_name):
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
                end = first if intact.versions else 0
                for offset, content in contents.items():
                    if offset > end:
                        url = f"{bucket.url}/{self.key}/{name}"
                        log.warning("%s lacks its bytes %d to %d: restore the segment that had them", url, end, offset)
                    end = offset + len(content.data)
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
        checksums = {offset: checksum for offset, checksum in intact.checksums.items() if offset < first}
        checksums |= {offset: _Checksum.of(_whole_lines(name, content.data)) for offset, content in contents.items()}
        return _Synced(versions=versions, stamp=stamp, stored_bytes=stored_bytes, checksums=checksums)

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
                    state.files[name] = self._upload(bucket, name, state)
                except (Conflict, FileNotFoundError):
                    return False
                return True

            if state.token != bucket.tenure.token or not all(in_parallel(send, set(changed) - {manifest.NAME})):
                raise Changing(bucket)
            if manifest.NAME in changed and not (run_exists and send(manifest.NAME)):
                raise Changing(bucket)

    def _upload(self, bucket: Bucket, name: str, state: _State) -> _Synced:
        """Upload a file. Of a journal, only the last segment goes up, or a new one once that is full."""
        synced = state.synced(name)
        is_journal = bool(_JOURNAL.fullmatch(name))
        last_segment = max(synced.versions, default=0)
        start = last_segment if synced.stored_bytes - last_segment < SEGMENT_BYTES else synced.stored_bytes
        with (self.folder / name).open("rb") as file:
            stat = os.fstat(file.fileno())
            file.seek(start)
            data = _whole_lines(name, file.read(stat.st_size - start))
        if is_journal:
            before = synced.checksums.get(start)
            is_whole = stat.st_size >= synced.stored_bytes and (
                not before or before == _Checksum.of(data[: before.size])
            )
        else:
            is_whole = self._may_go_up(name, data, state)
        if not is_whole:  # the next pull sees to it
            raise Conflict
        versions, checksums = dict(synced.versions), dict(synced.checksums)
        if start + len(data) > synced.stored_bytes or not is_journal:
            versions[start] = bucket.put_if(self._object_key(name, start), data, versions.get(start))
            checksums[start] = _Checksum.of(data)
        stored_bytes = start + len(data) if is_journal else 0
        stamp = Stamp(stat.st_size, stat.st_mtime_ns)
        return _Synced(versions=versions, stamp=stamp, stored_bytes=stored_bytes, checksums=checksums)
