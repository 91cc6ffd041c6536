"""TMX, the XML format of translation memories: a row for each translation unit, and a column for each language."""

from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from .....errors import InputError
from .....recipes.source import SourceConfig
from ..rows import MAX_ROW_CHARS, Row
from ..streams import BLOCK_BYTES, FileSlice, open_stream

_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _text(element: Element) -> str:
    """Return a segment's text, without the inline elements that hold the original document's markup."""
    inner = ((_text(child) if _name(child) == "hi" else "") + (child.tail or "") for child in element)
    return (element.text or "") + "".join(inner)


def _cells(unit: Element) -> dict[str, str]:
    """Return a unit's segments by language. `en-US` is also `en`, unless the unit has two kinds of English."""
    cells = {}
    for variant in unit.iterfind("{*}tuv"):
        if (segment := variant.find("{*}seg")) is not None:
            cells[variant.get(_LANGUAGE, variant.get("lang", "")).lower().replace("_", "-")] = _text(segment)
    languages = [code.partition("-")[0] for code in cells]
    unique = {code: text for code, text in zip(languages, cells.values(), strict=True) if languages.count(code) == 1}
    return unique | cells


def read_tmx(file: FileSlice, source: SourceConfig, columns: Sequence[str]) -> Iterator[Row]:
    """Read TMX in the encoding that it declares. A unit gets an empty cell for each earlier language that it lacks."""
    parser: Any = XMLPullParser(["start", "end"])
    body = Element("body")
    empty_cells: dict[str, str] = {}
    number = 0
    unit_bytes = 0
    try:
        with open_stream(file) as stream:
            while block := stream.read(max(BLOCK_BYTES, unit_bytes // 2)):  # expat starts a long tag anew each time
                unit_bytes += len(block)
                if unit_bytes > MAX_ROW_CHARS:
                    where = f"{file.name}, unit {number + 1}"
                    raise InputError(f"{where}: longer than the limit of {MAX_ROW_CHARS:,} bytes")
                parser.feed(block)
                for event, element in parser.read_events():
                    if event == "start" and _name(element) == "body":
                        body = element
                    elif event == "end" and _name(element) == "tu":
                        number += 1
                        cells = _cells(element)
                        empty_cells |= dict.fromkeys(cells, "")
                        yield Row(number, empty_cells | cells)
                        body.clear()  # or the tree would keep every unit
                        unit_bytes = 0
        parser.close()
    except (ParseError, LookupError, RecursionError) as error:
        raise InputError(f"{file.name} is not valid XML: {error}") from None
