"""Web pages: a row for each HTML file, and for each record of a crawl's WARC or WET archive."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from html import unescape
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

from .....recipes.source import SourceConfig
from ..pages import MAX_PAGE_BYTES, Page, is_binary
from ..rows import BAD_ROW, Row
from ..streams import BLOCK_BYTES, FileSlice, blocks, open_stream
from .warc_records import gzip_members, records

NOT_HTML = "warc: not HTML"

_CANONICAL_LINK = re.compile(rb"<link\s[^<>]{0,2000}?rel=[\"']?canonical[^<>]{0,2000}>")
_HREF = re.compile(rb"href=[\"']?(https?://[^\s\"'>]+)")

_CHUNK_START = re.compile(rb"[0-9A-Fa-f]{1,16}[ \t]*(;[^\r\n]*)?\r\n")
_HTML_START = re.compile(rb"\s*<(!doctype html|html|head|body)\b", re.I)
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


def named_encoding(source: SourceConfig) -> str | None:
    """Return the source's `encoding`, unless it is the default, which leaves the choice to each page."""
    return None if source.encoding == "utf-8" else source.encoding


def _with_page(row: Row, html: bytes, source: SourceConfig, content_type: str | None = None) -> Row:
    return row._replace(page=Page(html, content_type, named_encoding(source), row.address))


def read_html(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    """Read one page. Its address is that of its canonical link."""
    with open_stream(file) as stream:
        html = b"".join(islice(blocks(stream), MAX_PAGE_BYTES // BLOCK_BYTES + 1))
    link = _CANONICAL_LINK.search(html)
    href = link and _HREF.search(link[0])
    address = unescape(href[1].decode(errors="replace")) if href else None
    yield _with_page(_row_at(1, address), html, source)


def _body(record: Any) -> bytes:
    """Return a response's body, decoded, up to just over the limit of a page. Raises OSError if it is damaged.

    Many crawlers store the body decoded, under the headers that it came with. So text that does not decode is taken
    as it is. FastWARC's own decoding fails on that, and lacks `x-gzip` and raw `deflate`.
    """
    from fastwarc.stream_io import ChunkedReader  # of the extra `web`
    from urllib3 import HTTPResponse
    from urllib3.exceptions import HTTPError

    body: bytes = record.reader.read()
    if "chunked" in record.http_headers.get("Transfer-Encoding", "").lower() and _CHUNK_START.match(body):
        body = ChunkedReader(io.BytesIO(body)).read()
    if encoding := record.http_headers.get("Content-Encoding"):
        response = HTTPResponse(io.BytesIO(body), {"Content-Encoding": encoding}, preload_content=False)
        try:
            return response.read(MAX_PAGE_BYTES + 1)
        except HTTPError as error:
            if is_binary(body):
                raise OSError(f"it is not valid {encoding}") from error
    return body


def _with_response(row: Row, record: Any, source: SourceConfig) -> Row:
    """Return the row with the page of an HTTP response, or dropped if the response is no page."""
    record.parse_http(auto_decode="none", quirks_mode=True)
    status = record.http_headers.status_code
    if not isinstance(status, int):
        return row.dropped(BAD_ROW, "the response has no status")
    if status != 200:
        return row.dropped(f"warc: status {status}", "not a successful response")
    media_type = record.http_content_type or record.headers.get("WARC-Identified-Payload-Type")
    if media_type and media_type.lower() not in _HTML_TYPES:
        return row.dropped(NOT_HTML, media_type)
    body = _body(record)
    if not media_type and not _HTML_START.match(body):
        return row.dropped(NOT_HTML, "no type")
    return _with_page(row, body, source, record.http_headers.get("Content-Type"))


def _damaged(number: int) -> Row:
    return Row(number, {}, "the WARC record is damaged or cut short")


def _row(number: int, data: bytes, source: SourceConfig) -> Row:
    """Return a record as a row: with a response's page, with a conversion's text, or dropped."""
    from fastwarc.warc import ArchiveIterator  # of the extra `web`

    record: Any = None
    with suppress(OSError, StopIteration):  # such as for a version of WARC that does not exist
        record = next(ArchiveIterator(io.BytesIO(data), parse_http=False, quirks_mode=True, stream_detect=False))
    if record is None:
        return _damaged(number)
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
        return row.dropped(NOT_HTML, headers.get("Content-Type") or "no type")
    try:
        return _with_response(row, record, source)
    except OSError as error:
        return row.dropped(BAD_ROW, f"the response cannot be decoded: {error}")


def read_warc(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    is_gzip = file.compression == ".gz"
    with open_stream(replace(file, compression="") if is_gzip else file) as stream:
        for number, data in enumerate(records(gzip_members(stream) if is_gzip else blocks(stream)), 1):
            yield _row(number, data, source) if data else _damaged(number)
