"""From a file to its rows, by the reader of its format. Cells come as they were typed, and a broken row as such."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from ....errors import InputError
from ....recipes.source import SourceConfig
from . import archives, extraction
from .formats import columnar, delimited, json_rows, plain_text, tmx, web
from .rows import Row, Where, open_text, read_lines
from .streams import WEB_FORMATS, FileSlice, naming_the_file

READERS: dict[str, Callable[[FileSlice, SourceConfig, Sequence[str]], Iterator[Row]]] = {
    "jsonl": json_rows.read_json,
    "json": json_rows.read_json,
    "csv": delimited.read_delimited,
    "tsv": delimited.read_delimited,
    "parquet": columnar.read_parquet,
    "arrow": columnar.read_arrow,
    "text": plain_text.read_text,
    "tmx": tmx.read_tmx,
    "html": web.read_html,
    "warc": web.read_warc,
    "wet": web.read_warc,
}


def read_rows(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    """Yield the file's rows, with at least these columns decoded; given none, with all.

    One that fails the source's `where` comes as dropped, and its page is not extracted.
    """
    where = Where(source)
    has_pages = file.format in WEB_FORMATS or source.extractor != "auto"
    if has_pages:
        extraction.require_libraries(file.name)
    with naming_the_file(file):
        if file.target_file:
            rows = _read_aligned(file, file.target_file, source)
        else:
            rows = READERS[file.format](file, source, [*columns, *where.columns] if columns else [])
        if source.where:
            rows = where.applied(rows, file)
        if has_pages:
            rows = extraction.with_text(rows, file, source)
        yield from rows


def read_member_rows(
    file: FileSlice, source: SourceConfig, columns: Sequence[str], notes: list[str]
) -> Iterator[tuple[FileSlice, Row]]:
    """Yield the rows of a file, or of an archive's members, each with where it is from. See `archives.members`."""
    for member in archives.members(file, source, notes):
        for row in read_rows(member, source, columns):
            yield member, row


def _sentences(file: FileSlice, source: SourceConfig) -> Iterator[str]:
    """Yield an aligned file's lines. Only LF ends one: a lone CR, U+0085 or U+2028 would misalign all that follows."""
    with naming_the_file(file), open_text(file, source) as handle:
        yield from read_lines(handle, file)


def _read_aligned(file: FileSlice, target_file: FileSlice, source: SourceConfig) -> Iterator[Row]:
    """Yield a row for each pair of lines. Files of different lengths are refused, once both have been read."""
    counts = [0, 0]
    misaligned = False
    for number, lines in enumerate(zip_longest(_sentences(file, source), _sentences(target_file, source)), 1):
        counts = [count + (line is not None) for count, line in zip(counts, lines, strict=True)]
        if None not in lines:
            yield Row(number, dict(zip((str(source.source), str(source.target)), lines, strict=True)))
        elif any(line and line.strip() for line in lines):  # blank lines at the end of one file do no harm
            misaligned = True
    if misaligned:
        raise InputError(
            f"{file.name} has {counts[0]:,} lines and {target_file.name} has {counts[1]:,}; they must be aligned"
        )
