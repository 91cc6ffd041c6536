"""A condition of `where` on the first line, and a cell on each further line: as text, as bytes and as JSON."""

import json
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

from lmkiln.recipes.conditions import Condition, NotANumber
from lmkiln.recipes.schema import Recipe

SEEDS = [
    b"score >= 3\n3.5\n4\nnull",
    b"lang in [en, 'de', 7]\nen\n[1, 2]",
    b'"a b" not contains [x, null]\n["x", null]\n{"x": 1}',
    b"day < 2020-01-01\n2019-05-05",
    b"flag == true\ntrue\nNaN",
    b"id != 1e400\n" + b"9" * 400 + b"\n1e400",
    b"id <= " + b"9" * 400 + b"\n0.5",
]
WORDS = ["==", "!=", "<=", " in ", " not ", "contains", "startswith", "endswith", "null", "e999", "9" * 60, "Infinity"]


def run(data):
    written, *lines = data.decode(errors="replace").split("\n")
    Recipe.checked({"name": "a", "data": {"sources": [{"name": "a", "files": "a", "where": written}]}}, origin="fuzz")
    condition = Condition.parse(written)
    cells = [datetime(2020, 1, 1), Decimal("1.5"), Decimal("NaN"), *lines, *map(str.encode, lines)]
    for line in lines:
        with suppress(ValueError, RecursionError):
            cells.append(json.loads(line))
    for cell in cells:
        with suppress(NotANumber):  # a counted bad row
            condition.holds(cell)
