"""Extracting the text of web pages. It is done in child processes, since a pathological page may hang or crash."""

import atexit
import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from multiprocessing import Pipe

from ....errors import KilnError
from ....modeling import lifeline
from ....recipes.source import Extractor, SourceConfig
from ....storage.timing import TIMING
from . import extractor_process
from .formats.web import NOT_HTML, named_encoding, too_large
from .pages import MAX_PAGE_BYTES, Page, is_garbled
from .rows import Row, find_column
from .streams import WEB_FORMATS, FileSlice

_CRASHES = (1, -signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS)


class _Process:
    """A running extractor. It ends when its connection is closed, or when this process dies."""

    def __init__(self, extractor: Extractor) -> None:
        self.connection, theirs = Pipe()
        command = [sys.executable, "-P", "-m", extractor_process.__name__, extractor, str(TIMING.page_extraction)]
        env = os.environ | lifeline.environment()
        with theirs:
            end = theirs.fileno()
            self._child = subprocess.Popen(
                command, stdin=end, stdout=end, stderr=subprocess.DEVNULL, env=env, start_new_session=True
            )
        try:
            self.connection.recv()
        except EOFError:
            self.close()
            raise KilnError(f"the extractor does not start; see why with: {' '.join(command)}") from None

    def close(self) -> int:
        """End the process, and return its exit status."""
        self.connection.close()
        return self._child.wait()


_idle: defaultdict[Extractor, list[_Process]] = defaultdict(list)
"""Processes are kept between jobs, since trafilatura takes as long to import as thirty pages take to extract."""


@atexit.register
def close_idle_processes() -> None:
    for processes in _idle.values():
        while processes:
            processes.pop().close()


os.register_at_fork(after_in_child=_idle.clear)


@cache
def has_libraries() -> bool:
    return all(map(find_spec, ("fastwarc", "resiliparse", "trafilatura", "urllib3", "w3lib")))


def _extracted(row: Row, page: Page, extractor: Extractor, column: str) -> Row:
    """Return the row with its page's text in `column`, or dropped if the page ended the extractor."""
    try:
        process = _idle[extractor].pop()  # atomic, as threads share the list
    except IndexError:
        process = _Process(extractor)
    with suppress(EOFError, ConnectionError):  # the process has ended
        process.connection.send(page)
        text = process.connection.recv()
        _idle[extractor].append(process)
        if is_garbled(text):
            return row.dropped("page garbled", "it is partly binary, or not in the charset that it declares")
        return row._replace(cells=row.cells | {column: text}, page=None, page_bytes=len(page.html))
    status = process.close()
    if status == -signal.SIGPROF:
        return row.dropped("page too slow", f"over the limit of {TIMING.page_extraction:g} CPU seconds")
    if status in _CRASHES:
        return row.dropped("page not extracted", f"the extractor `{extractor}` failed on it")
    raise KilnError(f"the extractor was ended from outside, with the status {status}; run again")


def with_text(rows: Iterator[Row], file: FileSlice, source: SourceConfig) -> Iterator[Row]:
    """Yield the rows, with each page's text in the source's column. Given an `extractor`, a table's text is a page."""
    by_format: Extractor = "fast" if file.format == "warc" else "precise"
    extractor = by_format if source.extractor == "auto" else source.extractor
    is_table = file.format not in (*WEB_FORMATS, "text")
    for row in rows:
        page = row.page
        if is_table and isinstance(cell := row.get(source.text), str | bytes):
            is_decoded = isinstance(cell, str)
            html = cell.encode(errors="replace") if isinstance(cell, str) else cell
            page = Page(html, encoding="utf-8" if is_decoded else named_encoding(source))
        if page is None:
            yield row
        elif len(page.html) > MAX_PAGE_BYTES:
            yield too_large(row)
        elif page.is_other_file():
            yield row.dropped(NOT_HTML if file.format == "warc" else "not HTML", f"it starts with {page.html[:8]!r}")
        else:
            yield _extracted(row, page, extractor, find_column(source.text, row.cells) or source.text)
