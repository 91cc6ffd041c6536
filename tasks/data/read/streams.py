"""An input file, local or remote: what its extensions tell, and how its bytes are opened."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from posixpath import splitext
from typing import IO, Any, Literal, NamedTuple
from urllib.parse import urlsplit

import pyarrow as pa

from ....errors import InputError
from ....recipes.source import FileFormat, SourceConfig
from ....storage.formats.dataset import file_id
from .remote import is_http, open_remote
from .retries import is_transient

ArchiveFormat = Literal["zip", "tar"]

FORMATS: dict[str, FileFormat] = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".tmx": "tmx",
    ".warc": "warc",
    ".wet": "wet",
}
WEB_FORMATS = ("html", "warc", "wet")
ARCHIVES: dict[str, ArchiveFormat] = {".zip": "zip", ".tar": "tar"}
_COMPRESSED_TARS = {".tgz": ".gz", ".tbz2": ".bz2", ".txz": ".xz"}
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Arrow's, because the zstandard package reports no error for a truncated file.
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
    ".zstd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
BLOCK_BYTES = 2**16
MAX_BUFFERED_BYTES = 2**30
"""The largest Parquet file or zip archive inside an archive. It is held in memory, since it is read out of order."""
_READ_ERRORS = (
    *(OSError, EOFError, ValueError, pa.ArrowException),
    *(zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile),
)
ASSUMED_SIZE = 2**30  # of a remote file whose server does not tell it
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_POINTER_SIZES = range(120, 400)


class Ending(NamedTuple):
    """The meaning of a name's extensions."""

    format: FileFormat | None
    archive: ArchiveFormat | None
    compression: str
    """Such as `.gz`; empty for none."""
    suffix: str
    """The extensions themselves, in lower case."""

    @property
    def is_known(self) -> bool:
        return bool(self.format or self.archive)

    def read_as(self, source: SourceConfig) -> FileFormat | ArchiveFormat:
        """Return the format in which a source reads a file with this ending."""
        if self.archive:
            return self.archive
        return (self.format or "text") if source.format == "auto" else source.format


def describe_ending(url: str) -> Ending:
    path = urlsplit(url).path if is_http(url) else url
    stem, last = splitext(path.lower())
    if last in _COMPRESSED_TARS:
        return Ending(None, "tar", _COMPRESSED_TARS[last], last)
    compression = last if last in DECOMPRESSORS else ""
    extension = splitext(stem)[1] if compression else last
    return Ending(FORMATS.get(extension), ARCHIVES.get(extension), compression, extension + compression)


@dataclass(frozen=True)
class FileSlice:
    """An input file, a range of a large one, or a member of an archive."""

    name: str
    """The file's name in messages and reports."""
    url: str
    """A URL, or an absolute path."""
    content: str
    """A hash that changes with the whole file's content."""
    format: FileFormat | ArchiveFormat
    compression: str
    """The extension, such as `.gz`; empty for none."""
    size: int
    span: tuple[int, int] | None = None
    """A range of bytes or, in Parquet, of row groups. None for the whole file."""
    first_line: int = 1
    is_last: bool = True
    """Whether the slice reaches the end of the file."""
    rows: int | None = None
    """The number of rows, where the format tells it beforehand."""
    stamp: tuple[int, int] | None = None
    """A local file's size and modification time from before it was hashed, to notice a change."""
    target_file: "FileSlice | None" = None
    """For line-aligned files: the one with the translation of each line."""
    stream: IO[bytes] | None = None
    """For a member of an archive: its bytes, which can be read once. `url` and `content` are the archive's."""

    @property
    def is_archive(self) -> bool:
        return self.format in ARCHIVES.values()

    @property
    def file_id(self) -> int:
        return file_id(self.content)

    @property
    def text_size(self) -> int:
        """An estimate of the size after decompression."""
        return self.size * (3 if self.compression or self.format == "zip" else 1)


def is_remote(url: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", url) is not None


def file_stamp(url: str) -> tuple[int, int] | None:
    """Return a local file's size and modification time; None for a remote or missing one."""
    if is_remote(url):
        return None
    try:
        stat = Path(url).stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns


def open_url(url: str, *, seekable: bool = False, listed_size: int = 0) -> Any:
    """Open a local or remote file for binary reading. Only a `seekable` one may be read out of order."""
    return open_remote(url, seekable=seekable, listed_size=listed_size) if is_remote(url) else Path(url).open("rb")


class RawReader(io.RawIOBase):
    """Wraps anything that has `read` as a raw stream of at most `limit` bytes. `on_read` gets each read's size."""

    def __init__(self, file: Any, limit: int = 2**62, on_read: Callable[[int], None] | None = None) -> None:
        self._file = file
        self._remaining = limit
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._remaining))
        buffer[: len(data)] = data
        self._remaining -= len(data)
        if self._on_read:
            self._on_read(len(data))
        return len(data)


def _buffered(stream: Any, limit: int = 2**62) -> io.BufferedReader:
    return io.BufferedReader(RawReader(stream, limit), 2**20)


@contextmanager
def open_stream(file: FileSlice) -> Iterator[io.BufferedReader]:
    """Open a slice's bytes, decompressed, to be read from front to back."""
    with ExitStack() as stack:
        listed_size = 0 if file.size == ASSUMED_SIZE else file.size
        stream = file.stream or stack.enter_context(open_url(file.url, listed_size=listed_size))
        if file.span:
            start, stop = file.span
            stream.seek(start)
            buffered = _buffered(stream, stop - start)
        else:
            buffered = _buffered(stream)
        if file.size in _LFS_POINTER_SIZES and buffered.peek().startswith(_LFS_POINTER):
            raise InputError(
                f"{file.name} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository"
            )
        if file.compression:
            buffered = _buffered(stack.enter_context(DECOMPRESSORS[file.compression](buffered)))
        yield buffered


def blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield a stream in small blocks. One large `read` would allocate all that it asks for, however little comes."""
    while block := stream.read(BLOCK_BYTES):
        yield block


def open_random_access(file: FileSlice) -> IO[bytes]:
    """Open a whole file for a reader that seeks. An archive's member, or a compressed file, goes into memory first."""
    may_be_lfs_pointer = file.size in _LFS_POINTER_SIZES and not file.span  # which `open_stream` checks
    if not (file.stream or file.compression or may_be_lfs_pointer):
        opened: IO[bytes] = open_url(file.url, seekable=True)
        return opened
    buffer = io.BytesIO()
    with open_stream(file) as stream:
        while max(file.size, buffer.tell()) <= MAX_BUFFERED_BYTES:
            if not buffer.write(stream.read(2**22)):
                buffer.seek(0)
                return buffer
    raise InputError(f"{file.name} is larger than the limit of {MAX_BUFFERED_BYTES:,} bytes; unpack it first")


@contextmanager
def naming_the_file(file: FileSlice) -> Iterator[None]:
    """Turn a library's error in reading a file into an InputError that names it. Transient errors pass through."""
    try:
        yield
    except _READ_ERRORS as error:
        if is_transient(error):
            raise
        raise InputError(
            f"{file.name} cannot be read as {file.format}{file.compression}; it may be cut short or damaged: {error}"
        ) from None
