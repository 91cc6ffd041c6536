"""An input file: what its name tells, and how its bytes are opened."""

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
from urllib.parse import quote, urlsplit

import fsspec
import pyarrow as pa

from ....errors import InputError
from ....recipes.source import FileFormat
from ....storage.formats.dataset import file_id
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
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_COMPRESSED_TARS = {".tgz": ".gz", ".tbz2": ".bz2", ".txz": ".xz"}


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


def describe_ending(url: str) -> Ending:
    stem, last = splitext((urlsplit(url).path if url.startswith(("http://", "https://")) else url).lower())
    if last in _COMPRESSED_TARS:
        return Ending(None, "tar", _COMPRESSED_TARS[last], last)
    compression = last if last in _COMPRESSIONS else ""
    extension = splitext(stem)[1] if compression else last
    return Ending(FORMATS.get(extension), ARCHIVES.get(extension), compression, extension + compression)


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Arrow's, because the zstandard package reports no error for a truncated file.
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
    ".zstd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
MAX_BUFFERED_BYTES = 2**30
"""The largest Parquet file or zip archive inside an archive. It is held in memory, since it is read out of order."""
_READ_ERRORS = (
    *(OSError, EOFError, ValueError, pa.ArrowException),
    *(zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile),
)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_POINTER_SIZES = range(120, 400)
_HUB_FILE = re.compile(r"hf://datasets/([^@]+)@(\w+)/(.*)", re.S)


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
    """Whether it reaches the end of the file."""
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
        """An estimate of its size after decompression."""
        return self.size * (3 if self.compression or self.format == "zip" else 1)


def is_remote(url: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", url) is not None


def file_stamp(url: str) -> tuple[int, int] | None:
    """Return a local file's size and modification time; None for a remote or missing one."""
    try:
        stat = None if is_remote(url) else Path(url).stat()
    except OSError:
        return None
    return (stat.st_size, stat.st_mtime_ns) if stat else None


def remote_filesystem(url: str) -> tuple[Any, str]:
    """Return a URL's fsspec file system, and its path there.

    A Hub file is fetched by plain HTTP. The Hub's own file system would list its folders again in each worker, and
    the Hub allows few such calls.
    """
    if hub_file := _HUB_FILE.fullmatch(url):
        from huggingface_hub import constants, get_token

        token = get_token()
        headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})
        filesystem = fsspec.filesystem("http", headers=headers, client_kwargs={"trust_env": True})
        return filesystem, f"{constants.ENDPOINT}/datasets/{hub_file[1]}/resolve/{hub_file[2]}/{quote(hub_file[3])}"
    filesystem, path = fsspec.core.url_to_fs(url)
    return filesystem, path


def open_seekable(url: str, **options: Any) -> Any:
    """Open a local or remote file for binary reading. The options are fsspec's."""
    if not is_remote(url):
        return Path(url).open("rb")
    filesystem, path = remote_filesystem(url)
    return filesystem.open(path, "rb", **options)


def open_front_to_back(url: str) -> Any:
    """Open a file for a reader that does not seek. Over HTTP, that takes a single request."""
    return open_seekable(url, **({"block_size": 0} if url.startswith(("http", "hf:")) else {}))


class RawReader(io.RawIOBase):
    """Makes a raw stream, of at most `limit` bytes, of anything that has `read`. `on_read` gets each read's size."""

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


def _refuse_lfs_pointer(head: bytes, file: FileSlice) -> None:
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{file.name} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository")


@contextmanager
def open_stream(file: FileSlice) -> Iterator[io.BufferedReader]:
    """Open a slice's bytes, decompressed, to be read from front to back."""
    with ExitStack() as stack:
        stream = file.stream or stack.enter_context(open_front_to_back(file.url))
        if file.span:
            stream.seek(file.span[0])
        buffered = _buffered(stream, file.span[1] - file.span[0] if file.span else 2**62)
        if file.size in _LFS_POINTER_SIZES:
            _refuse_lfs_pointer(buffered.peek(), file)
        if file.compression:
            buffered = _buffered(stack.enter_context(DECOMPRESSORS[file.compression](buffered)))
        yield buffered


def open_random_access(file: FileSlice) -> IO[bytes]:
    """Open a whole file for a reader that seeks. An archive's member, or a compressed file, goes into memory first."""
    if not (file.stream or file.compression or (file.size in _LFS_POINTER_SIZES and not file.span)):
        opened: IO[bytes] = open_seekable(file.url)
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
