"""What the readers share: the row that they yield, its columns and conditions, and a file's bytes as text."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from ....errors import InputError
from ....recipes.conditions import Condition, NotANumber
from ....recipes.fields import JsonDict
from ....recipes.source import SourceConfig
from .pages import Page
from .streams import FileSlice, open_stream

BAD_ROW = "bad row"
"""The drop reason of a row that cannot be read."""
TOLERATED_BAD_ROWS = 5
"""So many bad rows never refuse a file, whatever their share."""

MAX_ROW_CHARS = 2**26
MAX_ROW_VALUES = 2**20  # each becomes a Python object of up to 100 bytes

_ARCHIVE_MAGIC = re.compile(rb"PK\x03\x04|.{257}ustar( {2})?\0", re.S)


class Row(NamedTuple):
    """A row of a table, an object of a JSON file, or a document of a text file."""

    line: int
    """The line on which the row starts; in a format without lines, the row's number."""
    cells: JsonDict
    problem: str | None = None
    """Why the row could not be read, or is not wanted. Then it has no cells."""
    is_first: bool = True
    """A text document too large to hold in memory comes as several rows, from the first to the last."""
    is_last: bool = True
    is_plain_text: bool = False
    """Whether each line break in its text is also one in the file."""
    reason: str = BAD_ROW
    """The drop reason of a row that has a `problem`."""
    page: Page | None = None
    page_bytes: int = 0
    """The size of the page that its text was extracted from."""
    address: str | None = None
    """The URL of a web page."""

    @property
    def is_bad(self) -> bool:
        return self.problem is not None and self.reason == BAD_ROW

    def dropped(self, reason: str, problem: str) -> "Row":
        return self._replace(cells={}, page=None, reason=reason, problem=problem)

    def get(self, column: str, missing: Any = None) -> Any:
        """Return a column's cell. Dots reach into nested cells, as in `page.text` or `turns.1`."""
        if key := find_column(column, self.cells):
            return self.cells[key]
        value: Any = self.cells
        for name in column.split("."):
            if isinstance(value, list) and name.isdecimal() and 1 <= int(name) <= len(value):
                value = value[int(name) - 1]
            elif isinstance(value, dict) and (key := find_column(name, value)):
                value = value[key]
            else:
                return missing
        return value

    def has(self, column: str) -> bool:
        """Whether the row has the column, even if its cell is null."""
        return self.get(column, ...) is not ...

    def flat_cells(self) -> JsonDict:
        """Return the cells, with those of nested objects under their dotted names, up to four levels deep."""
        cells = self.cells
        for _ in range(3):
            flatter: JsonDict = {}
            for name, value in cells.items():
                if isinstance(value, dict) and value:
                    flatter |= {f"{name}.{key}": inner for key, inner in value.items()}
                else:
                    flatter[name] = value
            cells = flatter
        return cells


def find_column(wanted: str, columns: Collection[str]) -> str | None:
    """Return the column of that name; or else the only one that differs from it in case or surrounding space."""
    if wanted in columns:
        return wanted
    alike = [column for column in columns if column.strip().casefold() == wanted.casefold()]
    return alike[0] if len(alike) == 1 else None


def missing_column_error(file: FileSlice, wanted: str, columns: Sequence[str]) -> InputError:
    shown = ", ".join(repr(column[:40]) for column in columns[:20]) or "none"
    return InputError(
        f"{file.name} has no column {wanted!r}; its columns are {shown}. Name the right one in the source"
    )


def select_columns(file: FileSlice, wanted: Sequence[str], header: Sequence[str]) -> dict[str, int]:
    """Return the position of each wanted column, or of the one that it is nested in, under the header's spelling.

    If none is wanted, return all. A name that the header repeats then gets its position added, as in `id (3)`.
    """
    if not wanted:
        counts = Counter(header)
        names = [name if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(header, 1)]
        return {name: index for index, name in enumerate(names) if header[index].strip()}
    positions = {}
    for name in wanted:
        column = find_column(name, set(header)) or find_column(name.partition(".")[0], set(header))
        if column is None:
            raise missing_column_error(file, name, header)
        if header.count(column) > 1:
            raise InputError(f"{file.name} has two columns called {column!r}")
        positions[column] = header.index(column)
    return positions


def wrong_encoding_error(file: FileSlice, source: SourceConfig, line: int | None = None) -> InputError:
    place = f"{file.name}, line {line}" if line else file.name
    return InputError(
        f"{place}: not {source.encoding} text. Set `encoding` on source {source.name!r} to the file's own, such as "
        "cp1252 or utf-16; or save the file as UTF-8"
    )


@contextmanager
def open_text(file: FileSlice, source: SourceConfig, errors: str = "strict", newline: str = "\n") -> Iterator[IO[str]]:
    """Open a file in the source's encoding, without any byte order mark. Another encoding is an InputError."""
    encoding = "utf-8-sig" if codecs.lookup(source.encoding).name == "utf-8" else source.encoding
    with open_stream(file) as stream:
        head = stream.peek(512)[:512]
        if _ARCHIVE_MAGIC.match(head):
            raise InputError(
                f"{file.name} is an archive, and not text. Give it in `files`, under a name that ends in .zip, "
                ".tar or .tar.gz"
            )
        # UTF-16 is half zeros, which are valid in most other encodings, so decoding it wrongly would not fail.
        head = head[:64]
        looks_like_utf16 = head.count(0) > len(head) // 4 or head[:2] in (b"\xff\xfe", b"\xfe\xff")
        expects_zeros = b"\0" in "a".encode(encoding)
        if looks_like_utf16 and not expects_zeros:
            raise wrong_encoding_error(file, source)
        try:
            yield io.TextIOWrapper(stream, encoding, errors, newline)
        except UnicodeError:
            raise wrong_encoding_error(file, source) from None


def too_long_error(file: FileSlice, line: int) -> InputError:
    return InputError(f"{file.name}, line {line}: longer than the limit of {MAX_ROW_CHARS:,} characters")


def read_lines(handle: IO[str], file: FileSlice, first_line: int = 1) -> Iterator[str]:
    """Yield the lines, and refuse one over MAX_ROW_CHARS without reading it whole."""
    number = first_line
    while line := handle.readline(MAX_ROW_CHARS + 1):
        if len(line) > MAX_ROW_CHARS:
            raise too_long_error(file, number)
        yield line
        number += 1


class Where:
    """Applies a source's `where` conditions to the rows of one file."""

    def __init__(self, source: SourceConfig) -> None:
        self._conditions = [Condition.parse(written) for written in source.where]
        self._text_column = source.text
        self.columns = [condition.column for condition in self._conditions]

    def check_row(self, row: Row) -> Row:
        """Return the row or, if it fails a condition, a dropped one that shows the cell."""
        for condition in self._conditions:
            cell = row.get(condition.column)
            try:
                if condition.holds(cell):
                    continue
                reason = f"where: {condition.written}"
                text = row.get(self._text_column)
                remark = f". {text}" if isinstance(text, str) and text != cell else ""
            except NotANumber:
                reason = BAD_ROW
                remark = ", which is not a number"
            return row.dropped(reason, f"`{condition.column}` is {'null' if cell is None else repr(cell)}{remark}")
        return row

    def check_rows(self, rows: Iterator[Row], file: FileSlice) -> Iterator[Row]:
        """Yield each row, checked. A file in which no row has one of the columns is refused."""
        missing_columns = self.columns
        seen_columns: list[str] = []
        for row in rows:
            if missing_columns and not row.problem:
                missing_columns = [column for column in missing_columns if not row.has(column)]
                seen_columns = seen_columns or list(row.flat_cells())
            yield row if row.problem else self.check_row(row)
        if missing_columns and seen_columns:
            raise missing_column_error(file, missing_columns[0], seen_columns)
