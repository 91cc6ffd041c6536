"""Plain text and line-aligned files, and how a long text is cut at paragraph, line or word boundaries."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import IO

from .....errors import InputError
from .....recipes.source import SourceConfig
from ..rows import Row, missing_column_error, open_text, read_lines
from ..streams import FileSlice, naming_the_file

LONG_CHARS = 65_536
CHUNK_CHARS = 16_384
BLOCK_CHARS = 2**22
_SEPARATORS = {"line": r"(\n)", "paragraph": r"(\n(?:[ \t]*\n)+)"}  # between two documents


def last_boundary(text: str, start: int, stop: int) -> int:
    """Return the last end of a paragraph in the range; failing that of a line, or of a word; failing that `stop`."""
    for separator in ("\n\n", "\n", " "):
        if (index := text.rfind(separator, start, stop)) >= 0:
            return index + len(separator)
    return stop


def chunks(text: str) -> Iterator[str]:
    """Yield a text over LONG_CHARS in chunks of about CHUNK_CHARS that join up to it, and any other text whole."""
    start = 0
    if len(text) > LONG_CHARS:
        while len(text) - start > CHUNK_CHARS * 5 // 4:  # the slack keeps the last chunk from being tiny
            stop = last_boundary(text, start + CHUNK_CHARS // 4, start + CHUNK_CHARS)
            yield text[start:stop]
            start = stop
    yield text[start:]


def _text_blocks(handle: IO[str]) -> Iterator[tuple[str, bool]]:
    """Yield the text with LF line ends, in blocks that end at a natural boundary, each with whether it is the last."""
    text = handle.read(BLOCK_CHARS)
    while following := handle.read(BLOCK_CHARS):
        text = text.replace("\r\n", "\n")
        stop = last_boundary(text, len(text) // 2, len(text) - 1)
        yield text[:stop], False
        text = text[stop:] + following
    yield text.replace("\r\n", "\n"), True


def read_text(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    """Read plain text as one document, or as one for each paragraph or line. A document may span several rows."""
    if len(columns) > 1:  # there is only the text
        raise missing_column_error(file, columns[1], [])
    separator = _SEPARATORS.get(source.documents)  # None: the file is one document
    line = file.first_line
    is_first = separator is not None or file.span is None or file.span[0] == 0
    ends_a_document = separator is not None or file.is_last
    with open_text(file, source) as handle:
        for block, is_last_block in _text_blocks(handle):
            parts = re.split(separator, block) if separator else [block]  # documents and separators alternate
            for part, ending in zip_longest(parts[::2], parts[1::2], fillvalue=""):
                is_last = bool(ending) or (is_last_block and ends_a_document)
                body = part.lstrip("\n") if is_first else part
                body_line = line + len(part) - len(body)
                if is_last:  # a whole file ends in one line break, however it was saved
                    body = body.rstrip("\n") + ("" if separator else "\n")
                if body.strip() or not separator:
                    yield Row(body_line, {source.text: body}, is_first=is_first, is_last=is_last, is_plain_text=True)
                line += part.count("\n") + ending.count("\n")
                is_first = is_last or (is_first and not body)


def _sentences(file: FileSlice, source: SourceConfig) -> Iterator[str]:
    """Yield an aligned file's lines. Only LF ends one: a lone CR, U+0085 or U+2028 would misalign all that follows."""
    with naming_the_file(file), open_text(file, source) as handle:
        yield from read_lines(handle, file)


def read_aligned(file: FileSlice, target_file: FileSlice, source: SourceConfig) -> Iterator[Row]:
    """Yield a row for each pair of lines. Files of different lengths are refused, once both have been read."""
    lines = target_lines = 0
    is_misaligned = False
    for line, target_line in zip_longest(_sentences(file, source), _sentences(target_file, source)):
        lines += line is not None
        target_lines += target_line is not None
        if line is not None and target_line is not None:
            yield Row(lines, {str(source.source): line, str(source.target): target_line})
        elif (line or target_line).strip():  # blank lines at the end of one file do no harm
            is_misaligned = True
    if is_misaligned:
        raise InputError(
            f"{file.name} has {lines:,} lines and {target_file.name} has {target_lines:,}; they must be aligned"
        )
