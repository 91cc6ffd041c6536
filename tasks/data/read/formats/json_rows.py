"""JSON: a row on each line, or one document that holds the rows. The content decides which, and not the ending."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO
from itertools import chain
from typing import Any

import orjson

from .....errors import InputError
from .....modeling.chat.messages import is_message_list
from .....recipes.fields import JsonDict
from .....recipes.source import SourceConfig
from ..rows import MAX_ROW_CHARS, MAX_ROW_VALUES, Row, open_text, read_lines, too_long_error, wrong_encoding_error
from ..streams import FileSlice

MAX_DOCUMENT_CHARS = 2**27
MAX_DOCUMENT_VALUES = 2**23

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_SPACE = re.compile(r"[\s\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")  # how `surrogateescape` hands on a byte that is not of the encoding
# Half of a surrogate pair, saved as UTF-8. Its bytes do not decode either, but they are no sign of another encoding.
_HALF_SURROGATE_PAIR = re.compile("\udced[\udca0-\udcbf][\udc80-\udcbf]")
_LISTS_IN_A_ROW = ("tools", "functions", "history")  # keys whose lists of objects belong to one row
# For what Python and pandas write, and orjson refuses: NaN, Infinity, huge numbers and lone surrogates.
_LENIENT = json.JSONDecoder(strict=False, parse_constant=lambda _: None)


def read_json(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    """Stream JSON Lines. Anything else is parsed in memory."""
    with open_text(file, source, "surrogateescape") as handle:
        if file.span:
            yield from _read_lines(read_lines(handle, file, file.first_line), file, source, columns)
            return
        head = handle.read(2**16) + handle.readline(MAX_DOCUMENT_CHARS)
        head += handle.readline(max(0, MAX_DOCUMENT_CHARS + 1 - len(head)))  # a second line, however long the first
        if not is_json_lines(head):
            head += handle.read(max(0, MAX_DOCUMENT_CHARS + 1 - len(head)))
            if (values := _parse_document(head, file, source)) is not None:
                yield from _document_rows(values, head, file, source, columns)
                return
            head += handle.readline(MAX_ROW_CHARS)
        lines = chain(StringIO(head), read_lines(handle, file, head.count("\n") + 1))
        yield from _read_lines(lines, file, source, columns)


def is_json_lines(head: str) -> bool:
    """Whether a file that starts with these whole lines has a value on each, and not one that spans or fills it."""
    first, _, rest = head.strip().partition("\n")
    if not first.startswith(("[", "{")):
        return True
    if not rest or not first.rstrip().endswith(("}", "]")):
        return False
    outside_strings = _JSON_STRING.sub("", first)  # the first line must close each bracket that it opens
    return sum(map(outside_strings.count, "[{")) == sum(map(outside_strings.count, "]}"))


def _limit_values(text: str, limit: int, where: str) -> None:
    """Refuse JSON with more values than the limit, judged by the commas and brackets outside its strings."""
    if sum(map(text.count, ",[:")) > limit and sum(map(_JSON_STRING.sub("", text).count, ",[:")) > limit:
        raise InputError(f"{where}: more than the limit of {limit:,} JSON values")


def _limit_row(text: str, file: FileSlice, line: int) -> None:
    if len(text) > MAX_ROW_CHARS:
        raise too_long_error(file, line)
    _limit_values(text, MAX_ROW_VALUES, f"{file.name}, line {line}")


def _row(line: int, value: Any, source: SourceConfig) -> Row:
    """Make a row of an object. A bare string counts as the text column, and a bare list of turns as `messages`."""
    if isinstance(value, dict):
        return Row(line, value)
    if isinstance(value, str):
        return Row(line, {source.text: value})
    return Row(line, {"messages": value}) if is_message_list(value) else Row(line, {}, "not a JSON object")


def _has_undecoded_bytes(row: Row, columns: Sequence[str]) -> bool:
    """Whether a cell that will be read is in another encoding."""
    cells = [row.get(column) for column in columns] or row.cells
    return bool(_UNDECODED.search(_HALF_SURROGATE_PAIR.sub("", json.dumps(cells, ensure_ascii=False))))


def _read_lines(lines: Iterable[str], file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, file.first_line):
        if len(line) > MAX_ROW_VALUES:  # a shorter line can break neither limit
            _limit_row(line, file, number)
        try:
            row = _row(number, orjson.loads(line), source)
        except orjson.JSONDecodeError as error:
            if not (line := line.lstrip("\ufeff").strip()):  # files joined by `cat` have a byte order mark inside
                continue
            try:
                row = _row(number, _LENIENT.decode(line), source)
            except (ValueError, RecursionError):
                row = Row(number, {}, f"not valid JSON ({error.msg})")
            if _UNDECODED.search(line) and _has_undecoded_bytes(row, columns):
                raise wrong_encoding_error(file, source, number) from None
        yield row


def _parse_document(text: str, file: FileSlice, source: SourceConfig) -> list[tuple[int, Any]] | None:
    """Return each of the text's top-level values, with its line. None if it may be JSON Lines with a broken start."""
    first_line = text.lstrip().partition("\n")[0].rstrip()
    is_surely_document = first_line.endswith(("[", "{")) or (first_line[0] == "[" and file.format == "json")
    if len(text) > MAX_DOCUMENT_CHARS:
        if is_surely_document or len(first_line) > MAX_ROW_CHARS:
            raise InputError(f"{file.name}: a JSON document may have {MAX_DOCUMENT_CHARS:,} characters; use JSON Lines")
        return None
    _limit_values(text, MAX_DOCUMENT_VALUES, file.name)
    values = []
    line = 1
    previous_start = stop = 0
    try:
        while (space := _SPACE.match(text, stop)) and (start := space.end()) < len(text):
            line += text.count("\n", previous_start, start)
            value, stop = _LENIENT.raw_decode(text, start)
            values.append((line, value))
            previous_start = start
    except (ValueError, RecursionError) as error:
        if is_surely_document:
            raise InputError(f"{file.name} is not valid JSON: {error}") from None
        return None
    return values


def _document_rows(
    values: list[tuple[int, Any]], text: str, file: FileSlice, source: SourceConfig, columns: Sequence[str]
) -> Iterator[Row]:
    """Yield the rows inside a file's one value; or else a row for each value, as `jq` prints them."""
    numbered: Iterable[tuple[int, Any]] = values
    if len(values) == 1:
        line, document = values[0]
        if (inner := _rows_inside(document, file, columns)) is None:
            _limit_row(text, file, line)
        else:
            numbered = enumerate(inner, 1)
    may_be_undecoded = _UNDECODED.search(text)
    for line, value in numbered:
        row = _row(line, value, source)
        if may_be_undecoded and _has_undecoded_bytes(row, columns):
            raise wrong_encoding_error(file, source)
        yield row


def _rows_inside(value: Any, file: FileSlice, columns: Sequence[str]) -> list[Any] | None:
    """Return the rows that a document holds: as an array, under a key, or as a table. None if it is itself one row."""
    parts = [value, *value.values()] if isinstance(value, dict) else [value]
    if not columns and any(map(is_message_list, parts)):
        return None  # one conversation
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if columns and isinstance(Row(1, value).get(columns[0]), str):
        return None  # it has the text column itself
    if not columns and file.format == "jsonl" and sum(isinstance(part, str) for part in parts) > 1:
        return None  # such as a prompt and its reply
    arrays = {
        key: rows
        for key, rows in value.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict) and key not in _LISTS_IN_A_ROW
    }
    keys = list(arrays)
    if len(keys) > 1 and columns:
        keys = [key for key in keys if Row(1, arrays[key][0]).has(columns[0])] or keys
    if len(keys) > 1:
        raise InputError(f"{file.name} has an array under each of {', '.join(keys[:10])}; save the right one by itself")
    return arrays[keys[0]] if keys else _table_rows(value)


def _table_rows(table: JsonDict) -> list[Any] | None:
    """Return the rows of a table in one of pandas' `orient`s, or of an object with a list for each column."""
    parts = list(table.values())
    if table.keys() - {"index"} == {"columns", "data"} and all(isinstance(part, list) for part in parts):  # "split"
        names = [str(name) for name in table["columns"]]
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else None for row in table["data"]]
    if table and all(map(str.isdecimal, table)):  # "index"
        return parts
    if parts and all(isinstance(part, dict) and all(map(str.isdecimal, part)) for part in parts):  # "columns"
        return [{name: column.get(index) for name, column in table.items()} for index in parts[0]]
    if parts and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(table, cells, strict=True)) for cells in zip(*parts, strict=True)]
    return None
