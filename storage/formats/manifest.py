"""`manifest.json`: what made a folder, and each file's size and hash. It is written last, and has a checksum."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

from ...errors import Damaged, InputError
from ...recipes.fields import JsonDict
from .. import files
from ..stat_cache import StatCache
from ..store import Store
from ..upgrade import FORMAT_VERSION, upgrade_manifest

NAME = "manifest.json"


class Record(BaseModel):
    """A stored record. Fields that this version does not know are kept."""

    model_config = ConfigDict(extra="allow")


class FileEntry(Record):
    size: int
    sha256: str


class Manifest(Record):
    """The fields of every manifest. Each kind of folder has a subclass that adds its own."""

    format_version: int = FORMAT_VERSION
    created: float = 0
    kind: str = ""
    """`run`, `checkpoint`, `export`, or the name of a data stage."""
    files: dict[str, FileEntry] = {}


M = TypeVar("M", bound=Manifest)


def file_entry(path: Path) -> FileEntry:
    """Flush a written file to the disk, and hash what reads back."""
    files.fsync(path)
    return FileEntry(size=path.stat().st_size, sha256=files.sha256(path))


def write(folder: Path, manifest: Manifest) -> None:
    """Write a folder's manifest. Unless `manifest.files` is given, it lists and hashes all files in the folder."""
    entries = manifest.files or {path.name: file_entry(path) for path in sorted(folder.iterdir())}
    files.write_bytes(folder / NAME, encode(manifest.model_copy(update={"files": entries})))


def encode(manifest: Manifest) -> bytes:
    """Return the content of a new manifest's file."""
    fields = manifest.model_dump(exclude_unset=True)
    return _with_checksum({"format_version": FORMAT_VERSION, "created": time.time(), "kind": manifest.kind, **fields})


def amend(folder: Path, **fields: Any) -> None:
    """Change some fields of an existing manifest."""
    files.write_bytes(folder / NAME, amended(folder, **fields))


def amended(folder: Path, **fields: Any) -> bytes:
    """Return the content of a folder's manifest with some fields changed."""
    return _with_checksum(require(folder, Manifest).model_dump(exclude_unset=True) | fields)


def _with_checksum(fields: JsonDict) -> bytes:
    return files.encode_json({**fields, "checksum": files.digest(fields)})


def decode(data: bytes) -> JsonDict:
    """Return a manifest's fields as they are stored, or raise ValueError if it is damaged."""
    fields = json.loads(data)
    if not isinstance(fields, dict) or fields.pop("checksum", None) != files.digest(fields):
        raise ValueError("the checksum does not match")
    return fields


def _read_raw(path: Path) -> JsonDict | None:
    try:
        return decode(path.read_bytes())
    except ValueError:
        return None


def fetch(store: Store, key: str) -> Path:
    """Return a folder's local path, to read its manifest. Its other files need not be there."""
    return store.fetch(f"{key}/{NAME}").parent


def read(folder: Path, manifest_type: type[M], stat_cache: StatCache | None = None) -> M | None:
    """Return the folder's manifest, or None if it is missing or fails its checksum."""
    path = folder / NAME
    try:
        fields = stat_cache.get(path, "manifest", _read_raw, written_once=True) if stat_cache else _read_raw(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if fields is None:
        return None
    if fields["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {fields['format_version']}: upgrade lmkiln to open it")
    return manifest_type.model_validate(upgrade_manifest(fields))


def require(
    folder: Path, manifest_type: type[M], stat_cache: StatCache | None = None, way_out: str = "Restore it from a copy"
) -> M:
    """Like `read`, but raise Damaged for a manifest that is missing or damaged."""
    manifest = read(folder, manifest_type, stat_cache)
    if manifest is None:
        raise Damaged(folder / NAME, "damaged" if (folder / NAME).exists() else "missing", way_out)
    return manifest


def bad_files(
    folder: Path, stat_cache: StatCache | None = None, editable: str = "", prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Yield the name and the problem of each file, of those with the prefix, that does not match the manifest."""
    manifest = read(folder, Manifest, stat_cache)
    if manifest is None:
        yield NAME, "missing or damaged"
        return
    # The earlier of two clocks: a copied manifest has a new mtime, and a file server's clock may be behind.
    sealed_at = min(manifest.created, (folder / NAME).stat().st_mtime)
    sha256 = stat_cache.sha256 if stat_cache else files.sha256
    for name, entry in manifest.files.items():
        path = folder / name
        if name == editable or not name.startswith(prefix):
            continue
        if not path.is_file():
            yield name, "missing"
            continue
        stat = path.stat()
        untouched = stat_cache is not None and stat.st_ctime <= sealed_at
        if stat.st_size != entry.size or not (untouched or sha256(path) == entry.sha256):
            yield name, "damaged"


def find_corruption(folder: Path, stat_cache: StatCache | None = None, *, editable: str = "") -> str | None:
    """Check the folder against its manifest. Describe the first problem, or return None if it is intact.

    By default every file is hashed. Given a `stat_cache`, timestamps are trusted: a file that nothing has touched
    since the manifest was written is not read at all. `editable` names a file that its user may change.
    """
    return next((f"{name} is {problem}" for name, problem in bad_files(folder, stat_cache, editable)), None)


def require_intact(
    folder: Path, way_out: str, stat_cache: StatCache | None = None, *, editable: str = "", prefix: str = ""
) -> None:
    """Like `find_corruption`, but it raises Damaged. Only the files whose names begin with the prefix are checked."""
    for name, problem in bad_files(folder, stat_cache, editable, prefix):
        raise Damaged(folder / name, problem, way_out)


def check(store: Store, key: str, stat_cache: StatCache | None = None, *, editable: str = "") -> str | None:
    """Like `find_corruption`, but nothing is downloaded: in a bucket, sizes are trusted until a file is fetched."""
    if store.has_copy(key):
        return find_corruption(store.path(key), stat_cache, editable=editable)
    manifest = read(fetch(store, key), Manifest, stat_cache)
    if manifest is None:
        return f"{NAME} is missing or damaged"
    sizes = store.sizes(key)
    wrong = (name for name, entry in manifest.files.items() if name != editable and sizes.get(name) != entry.size)
    return next((f"{name} is {'damaged' if name in sizes else 'missing'}" for name in wrong), None)


def verify(store: Store, key: str) -> str | None:
    """Fetch a folder, and hash every file as `find_corruption` does. A damaged working copy is fetched again."""
    problem = find_corruption(store.fetch(key))
    return find_corruption(store.fetch(key)) if problem and store.evict(key) else problem
