"""Web pages: a row for each HTML file, and for each record of a crawl's WARC or WET archive.

FastWARC parses the records. Its own iterator ends at the first broken one, and takes a wrong length on trust, so
their bounds are found here.
"""

import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from html import unescape
from itertools import islice
from typing import IO, Any
from urllib.parse import urlsplit

from .....recipes.source import SourceConfig
from ..rows import BAD_ROW, Page, Row
from ..streams import BLOCK_BYTES, FileSlice, blocks, open_stream

MAX_PAGE_BYTES = 2**23

_CANONICAL_LINK = re.compile(rb"<link\s[^<>]{0,2000}?rel=[\"']?canonical[^<>]{0,2000}>")
_HREF = re.compile(rb"href=[\"']?(https?://[^\s\"'>]+)")

_MAX_HEADER_BYTES = 2**15
_GZIP_START = re.compile(b"\x1f\x8b\x08")
_RECORD_START = re.compile(rb"WARC/[01]\.\d\d?\r\n")
_RECORD_END = re.compile(rb"[\r\n]*(WARC/|\Z)")
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,18})[ \t]*\r\n", re.I)
_BROKEN_RECORD = b"WARC/1.0\r\n\r\n"
_OTHER_KINDS = ("warcinfo", "request", "metadata", "resource", "revisit", "continuation")
_HTML_TYPES = ("text/html", "application/xhtml+xml")


def host_of(address: str | None) -> str | None:
    with suppress(ValueError):
        return urlsplit(address or "").hostname
    return None


def _row_at(number: int, address: str | None, **cells: str | None) -> Row:
    """Return a row for the page at an address, with the columns that `where` can ask about."""
    return Row(number, {"url": address, "host": host_of(address), **cells}, address=address)


def too_large(row: Row) -> Row:
    return row.dropped("page too large", f"over the limit of {MAX_PAGE_BYTES:,} bytes")


def _with_page(row: Row, html: bytes, source: SourceConfig, charset: str | None = None) -> Row:
    """Return the row with its page. An `encoding` that the source names wins over the server's `charset`."""
    return row._replace(page=Page(html, charset if source.encoding == "utf-8" else source.encoding))


def read_html(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    """Read one page. Its address is that of its canonical link."""
    with open_stream(file) as stream:
        html = b"".join(islice(blocks(stream), MAX_PAGE_BYTES // BLOCK_BYTES + 1))
    link = _CANONICAL_LINK.search(html)
    href = link and _HREF.search(link[0])
    address = unescape(href[1].decode(errors="replace")) if href else None
    yield _with_page(_row_at(1, address), html, source)


class _Lookahead:
    """A buffer over a stream of blocks. `data` is the start of what is not yet consumed."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._blocks = pieces
        self.data = bytearray()

    def fill(self, size: int) -> bool:
        """Buffer at least `size` bytes, or all that are left. Return whether there are any."""
        while len(self.data) < size and (block := next(self._blocks, None)) is not None:
            self.data += block
        return bool(self.data)

    def skip_to(self, pattern: re.Pattern[bytes]) -> None:
        """Discard at least one byte, and all up to the next match of a short pattern."""
        while not (match := pattern.search(self.data, 1)):
            del self.data[:-32]  # the start of a match may be in the last bytes
            held = len(self.data)
            self.fill(held + 1)
            if len(self.data) == held:
                self.data.clear()
                return
        del self.data[: match.start()]


def _gzip_members(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield the stream decompressed. Crawlers compress each record alone, so a damaged one gives one broken record.

    A member that is larger than a page may be a whole file, so damage there is an error.
    """
    ahead = _Lookahead(blocks(stream))
    is_lost = False  # whether the next member is being searched for, after damage
    while ahead.fill(1):
        member = zlib.decompressobj(zlib.MAX_WBITS | 16)
        text = bytearray()
        used = 0
        is_large = False
        try:
            while not member.eof:
                ahead.fill(used + 1)
                if not (piece := ahead.data[used : used + 2**13]):
                    raise zlib.error("it ends too early")
                text += member.decompress(piece)
                used += len(piece) - len(member.unused_data)
                is_large = is_large or max(used, len(text)) > MAX_PAGE_BYTES
                if is_large:  # pass it on as it comes
                    yield bytes(text)
                    text.clear()
                    del ahead.data[:used]
                    used = 0
        except zlib.error:
            if is_large or len(_RECORD_START.findall(text)) > 1:
                raise
            if not is_lost:
                yield _BROKEN_RECORD
            is_lost = True
            ahead.skip_to(_GZIP_START)
        else:
            is_lost = False
            yield bytes(text)
            del ahead.data[:used]


def _records(pieces: Iterator[bytes]) -> Iterator[bytes | None]:
    """Yield each record's bytes: only the header if it is too large, and None if its stated length is wrong."""
    ahead = _Lookahead(pieces)
    while ahead.fill(_MAX_HEADER_BYTES):
        header_size = ahead.data.find(b"\r\n\r\n", 0, _MAX_HEADER_BYTES) + 4
        length = _LENGTH.search(ahead.data, 0, header_size) if _RECORD_START.match(ahead.data) else None
        size = header_size + int(length[1]) if length else 0
        if size > MAX_PAGE_BYTES + 2 * _MAX_HEADER_BYTES:
            yield bytes(ahead.data[:header_size])
        else:
            ahead.fill(size + _MAX_HEADER_BYTES)
            if 0 < size <= len(ahead.data) and (end := _RECORD_END.match(ahead.data, size)):
                yield bytes(ahead.data[:size])
                del ahead.data[: end.start(1)]
                continue
            yield None
        ahead.skip_to(_RECORD_START)


def _with_response(row: Row, record: Any, source: SourceConfig) -> Row:
    """Return the row with the page of an HTTP response, or dropped if the response is no page."""
    record.parse_http(auto_decode="all", quirks_mode=True)
    status = record.http_headers.status_code
    if not isinstance(status, int):
        return row.dropped(BAD_ROW, "the response has no status")
    if status != 200:
        return row.dropped(f"warc: status {status}", "not a successful response")
    media_type = record.http_content_type or record.headers.get("WARC-Identified-Payload-Type") or "no type"
    if media_type.lower() not in _HTML_TYPES:
        return row.dropped("warc: not HTML", media_type)
    return _with_page(row, record.reader.read(MAX_PAGE_BYTES + 1), source, record.http_charset)


def _row(number: int, data: bytes, source: SourceConfig) -> Row:
    """Return a record as a row: with a response's page, with a conversion's text, or dropped."""
    from fastwarc.warc import ArchiveIterator  # of the extra `web`

    record: Any = next(ArchiveIterator(io.BytesIO(data), parse_http=False, quirks_mode=True, stream_detect=False))
    headers = record.headers
    address = headers.get("WARC-Target-URI", "").strip("<>") or None
    language = headers.get("WARC-Identified-Content-Language")
    row = _row_at(number, address, date=headers.get("WARC-Date"), language=language)
    kind = headers.get("WARC-Type", "").lower()
    if kind not in ("response", "conversion"):
        return row.dropped(f"warc: {kind if kind in _OTHER_KINDS else 'unknown'} record", "not a response")
    if record.content_length > len(data):
        return too_large(row)
    if kind == "conversion":
        return row._replace(cells={source.text: record.reader.read()} | row.cells)
    if not record.is_http:
        return row.dropped("warc: not HTML", headers.get("Content-Type") or "no type")
    try:
        return _with_response(row, record, source)
    except OSError as error:
        return row.dropped(BAD_ROW, f"the response cannot be decoded: {error}")


def read_warc(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    is_gzip = file.compression == ".gz"
    with open_stream(replace(file, compression="") if is_gzip else file) as stream:
        for number, data in enumerate(_records(_gzip_members(stream) if is_gzip else blocks(stream)), 1):
            yield _row(number, data, source) if data else Row(number, {}, "the WARC record is damaged or cut short")
