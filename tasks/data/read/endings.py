"""What a file's name tells: its format, its compression, or that it is an archive."""

from posixpath import splitext
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from ....recipes.source import FileFormat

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
