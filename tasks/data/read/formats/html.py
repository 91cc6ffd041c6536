"""HTML files: a row for each, with the address that the page gives for itself."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from html import unescape
from itertools import islice
from typing import IO
from urllib.parse import urlsplit

from .....recipes.fields import JsonDict
from .....recipes.source import SourceConfig
from ..rows import Page, Row
from ..streams import FileSlice, open_stream

MAX_PAGE_BYTES = 2**23
TOO_LARGE = "page too large"

_BLOCK_BYTES = 2**16
_CANONICAL_LINK = re.compile(rb"<link\s[^<>]{0,2000}?rel=[\"']?canonical[^<>]{0,2000}>")
_HREF = re.compile(rb"href=[\"']?(https?://[^\s\"'>]+)")


def blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield a stream in pieces. One read of as much as a page may have would allocate all of that."""
    return iter(partial(stream.read, _BLOCK_BYTES), b"")


def host_of(address: str | None) -> str | None:
    with suppress(ValueError):
        return urlsplit(address or "").hostname
    return None


def address_cells(address: str | None) -> JsonDict:
    """Return the columns of a page that `where` can ask about."""
    return {"url": address, "host": host_of(address)}


def too_large(row: Row) -> Row:
    return row.dropped(TOO_LARGE, f"over the limit of {MAX_PAGE_BYTES:,} bytes")


def page_row(row: Row, html: bytes, source: SourceConfig, charset: str | None = None) -> Row:
    """Return the row with its page. An `encoding` that the source names wins over the server's `charset`."""
    return row._replace(page=Page(html, charset if source.encoding == "utf-8" else source.encoding))


def read_html(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    with open_stream(file) as stream:
        html = b"".join(islice(blocks(stream), MAX_PAGE_BYTES // _BLOCK_BYTES + 1))
    link = _CANONICAL_LINK.search(html)
    href = link and _HREF.search(link[0])
    address = unescape(href[1].decode(errors="replace")) if href else None
    yield page_row(Row(1, address_cells(address), address=address), html, source)
