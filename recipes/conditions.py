"""The conditions of a source's `where`: `COLUMN OPERATOR VALUE`, parsed by a fixed grammar and never run as code."""

import operator
import re
from array import array
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

from .fields import MAX_DIGITS

_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
_TEXT_TESTS: dict[str, Callable[[str, str], bool]] = {
    "contains": operator.contains,
    "startswith": str.startswith,
    "endswith": str.endswith,
}
_OPERATORS = ("==", "!=", *_ORDERINGS, "in", "not in", *_TEXT_TESTS, *(f"not {name}" for name in _TEXT_TESTS))

_QUOTED = r""""[^"]*"|'[^']*'"""
_VALUE = rf"""{_QUOTED}|[^\s"',\[\]=<>][^\s,\[\]]*"""
_CONDITION = re.compile(
    rf"""(?P<column>{_QUOTED}|[^\s"'=!<>()]+)\s*
    (?P<operator>[=!<>]=|[<>]|(?<=\s)(?:not\ )?(?:in|{"|".join(_TEXT_TESTS)})\b)\s*
    (?P<values>{_VALUE}|\[\s*(?:{_VALUE})(?:\s*,\s*(?:{_VALUE}))*\s*\])""",
    re.VERBOSE,
)
_NUMBER = re.compile(r"[-+]?(\d++(\.\d*+)?|\.\d++)([eE][-+]?\d++)?", re.ASCII)


class NotANumber(ValueError):
    """A cell that was to be ordered against a number holds something else."""


def _number(cell: Any) -> float | None:
    """Return a cell as a number, if it is one or spells one, as all cells of a CSV file do."""
    if isinstance(cell, int | float):
        return cell
    text = str(cell).strip()
    if not _NUMBER.fullmatch(text):
        return None
    with suppress(ValueError):  # a long integer stays exact
        return int(text)
    return float(text)


def _text(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return cell.isoformat() if isinstance(cell, date) else str(cell)


def _is_null(cell: Any) -> bool:
    return cell is None or cell == "" or cell != cell  # the last is NaN


class Value(NamedTuple):
    """What a cell is compared with. In quotes it is always text, and never a number, a truth value or null."""

    text: str
    number: float | None
    keyword: str | None

    @classmethod
    def parse(cls, written: str) -> "Value":
        if written[0] in "\"'":
            return cls(written[1:-1], None, None)
        keyword = written.lower() if written.lower() in ("true", "false", "null") else None
        number = _number(written)
        if number is not None and abs(number) >= 10**MAX_DIGITS:
            raise ValueError(
                f"the number {written[:20]}… has more than the limit of {MAX_DIGITS} digits; in quotes it is text"
            )
        return cls(written, number, keyword)

    def cell_as_number(self, cell: Any) -> float | None:
        """A cell of 32 bits that is as near to this value as it can be counts as this value."""
        number = _number(cell)
        is_rounded = isinstance(number, float) and self.number is not None and number == array("f", [self.number])[0]
        return self.number if is_rounded else number

    def equals(self, cell: Any) -> bool:
        if self.keyword == "null":
            return _is_null(cell)
        if self.keyword:
            return _text(cell).strip().lower() == self.keyword
        if self.number is not None:
            return self.cell_as_number(cell) == self.number
        return cell is not None and _text(cell) == self.text


class Condition(NamedTuple):
    """One entry of `where`. A cell that is null, empty or missing meets only `== null` and the negated operators."""

    written: str
    column: str
    operator: str
    values: tuple[Value, ...]

    @classmethod
    def parse(cls, written: str) -> "Condition":
        """Raise a ValueError that gives the grammar, if this is no condition."""
        written = written.strip()
        match = _CONDITION.fullmatch(written)
        if not match:
            raise ValueError(
                f"write {written[:100]!r} as COLUMN OPERATOR VALUE, with one of {', '.join(_OPERATORS)}. "
                "Put a value that has spaces in quotes, and each further condition in an entry of its own"
            )
        is_list = match["values"].startswith("[")
        if is_list and match["operator"] in ("==", "!=", *_ORDERINGS):
            raise ValueError(f"{written[:100]!r}: `{match['operator']}` takes one value; for a list, use `in`")
        if not is_list and match["operator"] in ("in", "not in"):
            raise ValueError(f"{written[:100]!r}: `{match['operator']}` takes a list, such as [a, b]")
        values = tuple(map(Value.parse, re.findall(_VALUE, match["values"])))
        column = match["column"][1:-1] if match["column"][0] in "\"'" else match["column"]
        return cls(written, column, match["operator"], values)

    def holds(self, cell: Any) -> bool:
        """Whether a row with this cell meets the condition. Raises NotANumber."""
        if self.operator in _ORDERINGS:
            return not _is_null(cell) and self._is_in_order(cell)
        name = self.operator.removeprefix("not ")
        if name == "contains" and isinstance(cell, list):
            matches = any(value.equals(item) for value in self.values for item in cell)
        elif name in _TEXT_TESTS:
            matches = cell is not None and any(_TEXT_TESTS[name](_text(cell), value.text) for value in self.values)
        else:
            matches = any(value.equals(cell) for value in self.values)
        return matches != self.operator.startswith(("not ", "!"))

    def _is_in_order(self, cell: Any) -> bool:
        (value,) = self.values
        if value.number is None:
            return _ORDERINGS[self.operator](_text(cell), value.text)
        if (number := value.cell_as_number(cell)) is None:
            raise NotANumber
        return _ORDERINGS[self.operator](number, value.number)
