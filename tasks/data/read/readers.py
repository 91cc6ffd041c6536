"""From a file to its rows, by the reader of its format. No cell is converted, and a broken row says why."""

from collections.abc import Callable, Iterator, Sequence

from ....errors import missing_extra
from ....recipes.source import SourceConfig
from . import archives, extraction
from .formats import columnar, delimited, json_rows, plain_text, tmx, web
from .rows import Row, Where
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

    A row that fails the source's `where` is yielded as dropped, and its page is not extracted.
    """
    where = Where(source)
    has_pages = file.format in WEB_FORMATS or source.extractor != "auto"
    if has_pages and not extraction.has_libraries():
        raise missing_extra(file.name, "web")
    with naming_the_file(file):
        if file.target_file:
            rows = plain_text.read_aligned(file, file.target_file, source)
        else:
            rows = READERS[file.format](file, source, [*columns, *where.columns] if columns else [])
        if source.where:
            rows = where.check_rows(rows, file)
        if has_pages:
            rows = extraction.with_text(rows, file, source)
        yield from rows


def read_member_rows(
    file: FileSlice, source: SourceConfig, columns: Sequence[str], notes: list[str]
) -> Iterator[tuple[FileSlice, Row]]:
    """Yield the rows of a file, or of an archive's members, each with its file or member. See `archives.members`."""
    for member in archives.members(file, source, notes):
        for row in read_rows(member, source, columns):
            yield member, row
