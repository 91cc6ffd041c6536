"""TMX, the XML format of translation memories: a row for each translation unit, and a column for each language."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from lxml import etree

from .....errors import InputError
from .....recipes.source import SourceConfig
from ..rows import MAX_ROW_CHARS, Row
from ..streams import FileSlice, blocks, open_stream

MAX_LANGUAGES = 1000

_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
# The inline elements that hold the original document's markup. Any other, such as `hi` or XLIFF's `g`, holds words.
_CODES = ("bpt", "ept", "it", "ph", "ut", "itag")
_BREAK_TYPES = ("lb", "x-br", "x-tab")
_BREAK_MARKUP = re.compile(r"<br\b|\\(line|tab)\b", re.I)  # in HTML and RTF


def _name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _is_break(element: Any) -> bool:
    """Whether an inline element stands for a line break or a tab."""
    is_break_markup = _name(element) in _CODES and _BREAK_MARKUP.match(element.text or "")
    return bool(is_break_markup) or element.get("type", element.get("ctype")) in _BREAK_TYPES


def _text(element: Any) -> str:
    """Return a segment's words, without the original document's markup. A break between two words becomes a space."""
    parts = [element.text or ""]
    for child in element:
        tail = child.tail or ""
        if _is_break(child):
            tail = tail if parts[-1][-1:].isspace() or tail[:1].isspace() else f" {tail}"
        elif _name(child) not in _CODES:
            tail = _text(child) + tail
        if tail:
            parts.append(tail)
    return "".join(parts)


def _cells(unit: Any) -> dict[str, str]:
    """Return a unit's segments by language. `en-US` is also `en`, unless the unit has two kinds of English."""
    cells = {}
    for variant in unit:
        for segment in variant if _name(variant) == "tuv" else ():
            if _name(segment) == "seg":
                cells[variant.get(_LANGUAGE, variant.get("lang", "")).lower().replace("_", "-")] = _text(segment)
                break
    languages = [code.partition("-")[0] for code in cells]
    counts = Counter(languages)
    return {code: text for code, text in zip(languages, cells.values(), strict=True) if counts[code] == 1} | cells


def _units(file: FileSlice, encoding: str) -> Iterator[Any]:
    """Yield each translation unit, which is valid until the next. Any `encoding` but UTF-8 overrules the file's."""
    is_overruled = encoding != "utf-8"
    parser = etree.XMLPullParser(
        encoding="utf-8" if is_overruled else None,
        tag="{*}tu",
        resolve_entities="internal",
        remove_comments=True,
        remove_pis=True,
        huge_tree=True,
    )
    number = 1
    unit_bytes = 0
    with open_stream(file) as stream:
        for block in map(str.encode, codecs.iterdecode(blocks(stream), encoding)) if is_overruled else blocks(stream):
            unit_bytes += len(block)
            if unit_bytes > MAX_ROW_CHARS:
                raise InputError(f"{file.name}, unit {number}: longer than the limit of {MAX_ROW_CHARS:,} bytes")
            parser.feed(block)
            for _, unit in parser.read_events():
                yield unit
                unit.clear(keep_tail=True)  # or the tree would keep every unit
                while (parent := unit.getparent()) is not None and unit.getprevious() is not None:
                    del parent[0]
                number += 1
                unit_bytes = 0
    parser.close()


def read_tmx(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    """Read TMX in the encoding that it declares. A unit gets an empty cell for each earlier language that it lacks."""
    empty_cells: dict[str, str] = {}
    try:
        for number, unit in enumerate(_units(file, source.encoding), 1):
            cells = _cells(unit)
            empty_cells |= dict.fromkeys(cells, "")
            if len(empty_cells) > MAX_LANGUAGES:
                raise InputError(f"{file.name}, unit {number}: more than the limit of {MAX_LANGUAGES:,} languages")
            yield Row(number, empty_cells | cells)
    except etree.XMLSyntaxError as error:
        advice = ". Set `encoding` to the file's real one, such as cp932 or gbk" if "encoding" in error.msg else ""
        raise InputError(f"{file.name} is not valid XML: {error.msg}{advice}") from None
    except RecursionError:
        raise InputError(f"{file.name} is not valid TMX: a segment's elements are nested too deeply") from None
