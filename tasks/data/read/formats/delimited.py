"""CSV and TSV."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from .....errors import InputError
from .....recipes.source import COLUMN_KEYS, SourceConfig
from ..rows import MAX_ROW_CHARS, Row, find_column, open_text, read_lines, select_columns
from ..streams import FileSlice

_DELIMITERS = ",;\t|"
_JUDGED_LINES = 1000
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_CELL = f'(?:{_QUOTED_CELL.pattern}|[^"\\t\\r\\n]*+)'
_QUOTED_ROWS = re.compile(f"(?:{_CELL}(?:\\t{_CELL})*+(?:[\\r\\n]++|\\Z))*+")
_OPEN_ROW = re.compile(f'(?:{_CELL}\\t)*+"(?:[^"]++|"")*+')


class LooksQuoted(InputError):
    """A TSV file seems to have quoted cells, and its source does not say whether it has."""


def _delimiter(first_line: str, file: FileSlice, source: SourceConfig) -> str:
    """Return the source's delimiter; or else the one under which the header has the wanted column, or the commonest."""
    if file.format == "tsv":
        return "\t"
    if source.delimiter:
        return source.delimiter
    for delimiter in _DELIMITERS:
        if find_column(source.source or source.text, next(csv.reader([first_line], delimiter=delimiter))):
            return delimiter
    return max(_DELIMITERS, key=_QUOTED_CELL.sub("", first_line).count)


def _looks_quoted(lines: list[str], first_line: str) -> bool:
    """Whether a program that quotes cells may have written these lines. Prose with quotation marks seldom passes."""
    text = "".join(lines)
    valid = _QUOTED_ROWS.match(text)
    assert valid is not None
    rest = text[valid.end() :]
    is_cut_inside_a_cell = len(lines) > _JUDGED_LINES and _OPEN_ROW.fullmatch(rest)
    if rest and not is_cut_inside_a_cell:
        return False
    cells = _QUOTED_CELL.findall(valid[0])
    tabs = first_line.count("\t")
    if tabs and all(line.count("\t") == tabs for line in lines):  # then a quote that spans lines would swallow rows
        cells = [cell for cell in cells if "\n" not in cell]
    quotes_all_text = bool(_QUOTED_CELL.fullmatch(first_line.strip().rpartition("\t")[2]))
    return any(quotes_all_text or re.search('[",\t\r\n]', cell[1:-1]) for cell in cells)


def _refusing_quoted(lines: Iterator[str], first_line: str, number: int, file: FileSlice) -> Iterator[str]:
    """Yield the lines, which start at line `number`. Raises LooksQuoted, judging from the first quote on."""
    for offset, line in enumerate(lines):
        if '"' in line:
            ahead = [line, *islice(lines, _JUDGED_LINES)]
            if _looks_quoted(ahead, first_line):
                raise LooksQuoted(
                    f"{file.name}, line {number + offset}: its cells look quoted, as spreadsheets and pandas save "
                    "them. Set `quoting: true` on the source to read them so, or `quoting: false` to keep the quotes"
                )
            yield from chain(ahead, lines)
            return
        yield line


def _name_by_number(header: list[str], file: FileSlice, source: SourceConfig) -> list[str]:
    """Return the header, with each column that the source gives by its number called by that number."""
    names = [getattr(source, key) for key in COLUMN_KEYS]
    numbers = {name for name in names if name and name.isdecimal() and not find_column(name, header)}
    if numbers and source.header is None:
        raise InputError(
            f"{file.name}: source {source.name!r} gives columns by number, so say whether the first row is a header: "
            "`header: true` or `header: false`"
        )
    return [str(number) if str(number) in numbers else name for number, name in enumerate(header, 1)]


def read_delimited(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    """Read CSV, whose cells may be quoted; or TSV, in which a quote is by default a character like any other."""
    csv.field_size_limit(MAX_ROW_CHARS)
    with open_text(file, source, newline="") as handle:
        lines = read_lines(handle, file)
        skipped = 0
        for first_line in lines:  # spreadsheets write empty rows and `sep=;` above the header
            if first_line.strip(",;\t\r\n ") and not re.fullmatch(r"sep=.\s*", first_line):
                break
            skipped += 1
        else:
            return
        number = skipped + 1
        lines = chain([first_line], lines)
        if file.format == "tsv" and source.quoting is None:
            lines = _refusing_quoted(lines, first_line, number, file)
        is_quoted = file.format == "csv" if source.quoting is None else source.quoting
        reader = csv.reader(
            lines,
            strict=True,
            delimiter=_delimiter(first_line, file, source),
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        )
        try:
            first_cells = next(reader)
            if source.header is False:
                names = [str(n) for n in range(1, len(first_cells) + 1)] if len(first_cells) > 1 else [source.text]
                body = chain([first_cells], reader)
            else:
                names = _name_by_number(first_cells, file, source)
                body = chain(reader)
                number = skipped + reader.line_num + 1
            wanted = select_columns(file, columns, names)
            for cells in body:
                fits_header = len(cells) > max(wanted.values()) and not any(cells[len(names) :])
                if fits_header and any(cells):
                    yield Row(number, {name: cells[index].replace("\r\n", "\n") for name, index in wanted.items()})
                elif any(cell.strip() for cell in cells):
                    above = "first row" if source.header is False else "header"
                    yield Row(number, {}, f"{len(cells)} cells under a {above} of {len(names)}")
                number = skipped + reader.line_num + 1
        except csv.Error as error:  # what follows a stray quote cannot be told from the inside of a cell
            raise InputError(f"{file.name}, line {number}: a quote is not closed, or not doubled ({error})") from None
