"""Folders that never change: their files go up before their manifest, and come down one by one as they are needed."""

import logging
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from .. import files
from ..formats import manifest
from ..formats.manifest import FileEntry, Manifest
from ..threads import in_parallel
from .client import Bucket, Entry
from .working_copy import WorkingCopy

log = logging.getLogger(__name__)

UPLOAD_THREADS = 8
_VERSION_FILE = ".version"


def decode_manifest(data: bytes | None) -> Manifest | None:
    """Return the manifest with this content, or None if it is missing or damaged."""
    try:
        return Manifest.model_validate(manifest.decode(data or b""))
    except ValueError:
        return None


def listed_files(folder: Path) -> dict[str, FileEntry]:
    """Return the files in a local folder's manifest; none if that is missing or damaged."""
    stored = decode_manifest(files.read_bytes(folder / manifest.NAME))
    return stored.files if stored else {}


def list_same_files(one: bytes | None, other: bytes | None) -> bool:
    """Whether two manifests are whole, and list the same files with the same hashes."""
    first, second = decode_manifest(one), decode_manifest(other)
    return bool(first and second and first.files == second.files)


def _version_note(version: str, manifest_data: bytes) -> bytes:
    """Return what tells that a local manifest is the bucket's of this version, and undamaged."""
    return f"{version} {zlib.crc32(manifest_data)}".encode()


def upload(bucket: Bucket, folder: Path, key: str) -> dict[str, int]:
    """Replace a folder of the bucket with a local one. Return the sizes of its files but the manifest, by key."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    earlier = bucket.list(key)
    stored = bucket.get(f"{key}/{manifest.NAME}") if manifest.NAME in earlier else None
    # Two machines may build one output. It then stays whole for its readers, as each file gets the same bytes.
    if stored and not list_same_files(stored.data, files.read_bytes(folder / manifest.NAME)):
        bucket.delete(f"{key}/{manifest.NAME}")
    in_parallel(bucket.delete, [f"{key}/{name}" for name in earlier if name not in names])

    def send(name: str) -> None:
        with (folder / name).open("rb") as file:
            bucket.upload(f"{key}/{name}", file)

    contents = [name for name in names if name != manifest.NAME]
    in_parallel(send, contents, UPLOAD_THREADS)
    if manifest.NAME in names:
        send(manifest.NAME)
    return {f"{key}/{name}": (folder / name).stat().st_size for name in contents}


def delete(bucket: Bucket, key: str) -> None:
    """Delete an object of the bucket, or a folder with its manifest first."""
    bucket.delete(f"{key}/{manifest.NAME}")
    names = bucket.list(key)
    in_parallel(bucket.delete, [f"{key}/{name}" for name in names])
    if bucket.connection.scheme == "az":  # a hierarchical namespace has real folders, which go only once they are empty
        subfolders = {str(parent) for name in names for parent in PurePosixPath(name).parents[:-1]}
        for subfolder in sorted(subfolders, reverse=True):
            bucket.delete(f"{key}/{subfolder}")
    bucket.delete(key)


def download(bucket: Bucket, copy: WorkingCopy, entries: Mapping[str, FileEntry]) -> set[str]:
    """Put files, by key, into the working copy. Return those that the bucket lacks, or has with another hash.

    A file that is there already, and has been touched since it was verified, is hashed and if need be replaced.
    """
    copy.use({key: entry.size for key, entry in entries.items()}, pin=True)

    def is_intact(key: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(entries[key].sha256) and files.sha256(copy.root / key) == entries[key].sha256
        return False

    def download_one(key: str) -> bool:
        path = copy.root / key
        temporary = path.with_name(f".{path.name}.partial")
        with copy.lock(key), files.naming_full_disk(path):  # the ranks of a node ask for the same files
            if copy.is_verified(key):
                return True
            if not is_intact(key):
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    sha256 = bucket.download(key, temporary)
                    if sha256 is None:
                        return False
                    if entries[key].sha256 not in (sha256, ""):
                        log.warning("%s/%s is damaged; `lmkiln gc --verify` says what to do", bucket.url, key)
                        return False
                    temporary.replace(path)
                finally:
                    temporary.unlink(missing_ok=True)
            copy.note_verified(key)
            return True

    wanted = [key for key in entries if not copy.is_verified(key)]
    return {key for key, arrived in zip(wanted, in_parallel(download_one, wanted), strict=True) if not arrived}


class SealedFolders:
    """The sealed folders outside the runs: the cache's outputs, bases, and deployed recipes.

    Another machine may replace one, as with `--rebuild`, so each process looks at a manifest once before it trusts
    the local copy.
    """

    def __init__(self, bucket: Bucket, copy: WorkingCopy) -> None:
        self._bucket = bucket
        self._copy = copy
        self.trusted: set[str] = set()
        """The folders whose local manifests this process has compared with the bucket's."""
        self._entries: dict[str, dict[str, FileEntry]] = {}
        self._listed: dict[str, dict[str, Entry]] = {}  # by folder, from the last `survey`
        self.surveyed_at = 0.0

    def survey(self, parent: str) -> list[str]:
        """Return the keys of the folders inside another that have a manifest, and bring those into the copy."""
        began = self.surveyed_at = time.time()
        listed: dict[str, dict[str, Entry]] = {}
        for path, entry in self._bucket.list(parent).items():
            name, _, file_name = path.partition("/")
            listed.setdefault(f"{parent}/{name}", {})[file_name] = entry
        listed = {key: entries for key, entries in listed.items() if manifest.NAME in entries and "/." not in key}

        def is_current(key: str) -> bool:
            folder = self._copy.root / key
            expected = _version_note(
                listed[key][manifest.NAME].version, files.read_bytes(folder / manifest.NAME) or b""
            )
            return files.read_bytes(folder / _VERSION_FILE) == expected

        in_parallel(self._get_manifest, [key for key in listed if not is_current(key)])
        # Folders that the bucket lacks go, unless another process has just made them.
        for folder in (self._copy.root / parent).glob("[!.]*"):
            with suppress(FileNotFoundError):
                if f"{parent}/{folder.name}" not in listed and folder.stat().st_mtime < began:
                    self.forget(f"{parent}/{folder.name}")
        elsewhere = {key: entries for key, entries in self._listed.items() if not key.startswith(f"{parent}/")}
        self._listed = elsewhere | listed
        self.trusted |= listed.keys()
        self._entries = {}
        return sorted(listed)

    def _get_manifest(self, key: str) -> None:
        stored = self._bucket.get(f"{key}/{manifest.NAME}")
        folder = self._copy.root / key
        with self._copy.lock(key):
            if stored is None or stored.data != files.read_bytes(folder / manifest.NAME):
                self.forget(key)
            if stored:
                folder.mkdir(parents=True, exist_ok=True)
                files.write_bytes(folder / manifest.NAME, stored.data, durable=False)
                files.write_bytes(folder / _VERSION_FILE, _version_note(stored.version, stored.data), durable=False)
                self.trusted.add(key)

    def open(self, key: str) -> bool:
        """Bring a folder's manifest into the copy, and return whether it has one."""
        if key not in self.trusted or not (self._copy.root / key / manifest.NAME).exists():
            self._get_manifest(key)
        return key in self.trusted

    def entries(self, key: str) -> dict[str, FileEntry]:
        """Return the files that a folder's manifest lists."""
        if not self.open(key):
            return {}
        entries = self._entries[key] = self._entries.get(key) or listed_files(self._copy.root / key)
        return entries

    def sizes(self, key: str) -> dict[str, int]:
        """Return the sizes of the files that the bucket has of a folder, by name."""
        return {name: entry.size for name, entry in (self._listed.get(key) or self._bucket.list(key)).items()}

    def fetch(self, key: str, only: str) -> None:
        """Bring a folder's files into the copy: the one with this name, or for the empty name all."""
        if only == manifest.NAME:
            self.open(key)
        elif wanted := {f"{key}/{name}": entry for name, entry in self.entries(key).items() if only in (name, "")}:
            download(self._bucket, self._copy, wanted)

    def commit(self, staging_dir: Path, key: str) -> None:
        """Upload a filled folder, and keep it as the local copy."""
        sizes = upload(self._bucket, staging_dir, key)
        with self._copy.lock(key):
            self.forget(key)
            files.replace_dir(staging_dir, self._copy.root / key)
            for file_key in sizes:
                self._copy.note_verified(file_key)
        self.trusted.add(key)
        self._copy.use(sizes)

    def forget(self, key: str) -> None:
        """Delete a folder's local copy."""
        self.trusted.discard(key)
        self._entries.pop(key, None)
        self._listed.pop(key, None)
        self._copy.remove(key)
