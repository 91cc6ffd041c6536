"""Local files: atomic writes, which a crash cannot leave half done, and hashes."""

import errno
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ..errors import Damaged, KilnError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DiskFull(KilnError):
    """A write failed for lack of space or quota."""


def is_disk_full(error: BaseException) -> bool:
    """Whether an error is that of a full disk. The text decides, since Rust and C++ libraries pass on no errno."""
    return any(os.strerror(number) in str(error) for number in _NO_ROOM)


def disk_full(path: object) -> DiskFull:
    return DiskFull(f"the disk is full at {path}. Make room, as with `lmkiln gc`, and run the same command again")


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Turn any library's error about a full disk into a DiskFull that names the path."""
    try:
        yield
    except Exception as error:
        if is_disk_full(error):
            raise disk_full(path) from None
        raise


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def slug(name: str) -> str:
    """Return a user's text in a form that is safe inside a file name."""
    return re.sub(r"\W+", "-", name).strip("-")[:40] or "unnamed"


def fsync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_bytes(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replace the file atomically. Without `durable` there is no fsync, so a power cut may lose it."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        temporary.write_bytes(data)
        if durable:
            fsync(temporary)
        temporary.replace(path)
    except OSError as error:
        error.filename = str(path)  # a failed write names no file
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_array_header(file: IO[bytes], dtype: "DTypeLike", shape: tuple[int, ...]) -> None:
    """Begin a `.npy` file. The values follow, in C order."""
    import numpy as np

    description = np.lib.format.dtype_to_descr(np.dtype(dtype))
    np.lib.format.write_array_header_1_0(file, {"descr": description, "fortran_order": False, "shape": shape})


def write_array(path: Path, array: "NDArray[Any]") -> None:
    """Write a `.npy` file. On a full disk, `np.save` would give no cause, and a memory map would die of SIGBUS."""
    with path.open("wb") as file:
        write_array_header(file, array.dtype, array.shape)
        file.write(array.ravel().data)


def encode_json(value: Any) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    write_bytes(path, encode_json(value), durable=durable)


def read_bytes(path: Path) -> bytes | None:
    """Return the file's content, or None if there is no such file."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_json(path: Path, default: Any = None) -> Any:
    """Return the file's value, or `default` if there is no such file. Raise Damaged if it is not JSON."""
    data = read_bytes(path)
    try:
        return default if data is None else json.loads(data)
    except ValueError:
        raise Damaged(path) from None


def remove(path: Path) -> None:
    """Delete a file or a folder atomically. A folder is renamed first, so that nobody sees a part of it."""
    if path.is_dir():
        shutil.rmtree(path.rename(path.with_name(f".removed-{secrets.token_hex(4)}")), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_hidden_folders(parent: Path) -> None:
    """Delete what interrupted writes and deletions have left in a folder."""
    for folder in parent.glob(".*"):
        shutil.rmtree(folder, ignore_errors=True)


def copy_contents(source: Path, folder: Path) -> None:
    """Copy a folder's files into another, except the hidden ones, which belong to the store."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)


def replace_dir(staging_dir: Path, folder: Path) -> None:
    """Rename a finished folder into place, over whatever stood there."""
    fsync(staging_dir)
    remove(folder)
    staging_dir.rename(folder)
    fsync(folder.parent)


@contextmanager
def atomic_dir(folder: Path) -> Iterator[Path]:
    """Yield an empty staging folder, which becomes `folder` if the block succeeds. It allows one writer at a time."""
    staging_dir = folder.with_name(f".{folder.name}.partial")
    remove(staging_dir)
    try:
        with naming_full_disk(folder):
            staging_dir.mkdir(parents=True)
            yield staging_dir
            replace_dir(staging_dir, folder)
    finally:
        shutil.rmtree(staging_dir, ignore_errors=True)
