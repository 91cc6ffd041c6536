"""From the rows of a benchmark's file to questions, with the prompts of lm-evaluation-harness.

A shape is a set of columns. Beside lmkiln's own four, there are those in which the Hub has the built-in benchmarks.
"""

import re
from collections.abc import Callable, Iterable
from string import ascii_uppercase
from typing import Any, NamedTuple

from ....modeling.chat.messages import as_text, parse_literal
from ..read.rows import Row
from ..task_formats.base import BadRow

MAX_CHOICES = 100
MAX_DIGITS = 4300  # Python prints no longer integer
_TOO_LARGE = 10**MAX_DIGITS
COLUMNS_HINT = (
    "a benchmark has the columns question, choices and answer; context, choices and answer; "
    "context and continuation; or sentence_good and sentence_bad"
)


class Parsed(NamedTuple):
    """A question whose answer is not yet settled."""

    options: list[tuple[str, str]]
    stem: str
    """The question's own words, without the prompt's."""
    readings: dict[str, int]
    """The right option under each way to read the answer's cell, such as `an index`."""
    has_blank: bool = False
    """Whether the answer goes inside the stem, and not after it."""


def _text(row: Row, column: str, *, may_be_blank: bool = False) -> str:
    cell = row.get(column)
    if isinstance(cell, list | dict | bytes):
        raise BadRow(f"`{column}` is {type(cell).__name__}, not text")
    if not (as_text(cell).strip() or may_be_blank):
        raise BadRow(f"`{column}` is blank")
    return as_text(cell)


def _choices(row: Row, column: str) -> list[str]:
    cell = parse_literal(row.get(column))
    if not isinstance(cell, list) or not 2 <= len(cell) <= MAX_CHOICES:
        raise BadRow(f'`{column}` is not a list of 2 to {MAX_CHOICES} choices, such as ["yes", "no"]')
    if any(isinstance(choice, int) and abs(choice) >= _TOO_LARGE for choice in cell):
        raise BadRow(f"`{column}` has a number of over {MAX_DIGITS:,} digits; put it in quotes")
    if not all(isinstance(choice, str | int | float) and as_text(choice).strip() for choice in cell):
        raise BadRow(f"`{column}` has a choice that is blank, or no text")
    return list(map(as_text, cell))


def _index_reading(cell: Any, count: int, first: int = 0) -> dict[str, int]:
    number = re.fullmatch(r"\s*(\d{1,3})(\.0)?\s*", as_text(cell), re.A)
    return {"an index": int(number[1]) - first} if number and 0 <= int(number[1]) - first < count else {}


def _numbered(row: Row, column: str, count: int, first: int = 0) -> dict[str, int]:
    """Return the one reading of an answer that must be a choice's number, counted from `first`."""
    if not (reading := _index_reading(row.get(column), count, first)):
        raise BadRow(f"`{column}` is {as_text(row.get(column))[:40]!r}, and not from {first} to {first + count - 1}")
    return reading


def _answer(row: Row, choices: list[str]) -> dict[str, int]:
    """Return each way to read the answer: as an index, a letter or the choice's text.

    A number is only an index, unless the choices are numbers too.
    """
    cell = row.get("answer")
    text = as_text(cell).strip()
    readings = _index_reading(cell, len(choices))
    if isinstance(cell, str | bool) or not all(isinstance(choice, str) for choice in parse_literal(row.get("choices"))):
        letters = list(ascii_uppercase[: len(choices)])
        texts = [choice.strip() for choice in choices]
        folded = [choice.casefold() for choice in texts]
        if text.upper() in letters:
            readings["a letter"] = letters.index(text.upper())
        if text in texts:
            readings["the choice's text"] = texts.index(text)
        elif not readings and folded.count(text.casefold()) == 1:
            readings["the choice's text"] = folded.index(text.casefold())  # a spreadsheet saves `True` as `TRUE`
    if not readings:
        raise BadRow(
            f"the answer {text[:40]!r} is none of the {len(choices)} choices: give an index from 0 to "
            f"{len(choices) - 1}, a letter, or the choice's text"
        )
    return readings


def _joined(context: str, choice: str) -> tuple[str, str]:
    """Return an option with one space before the choice, unless the row has a line break or an indentation there."""
    words = choice.lstrip(" ")
    starts_a_line = context.rstrip(" \t").endswith("\n")
    if words[0].isspace() or (starts_a_line and words != choice):
        return context, choice
    if starts_a_line and not context.endswith("\n"):  # a choice is measured without its first character
        return context[:-1], context[-1] + choice
    return context.rstrip(" "), f" {words}"


def _after(context: str, choices: Iterable[str]) -> list[tuple[str, str]]:
    """Return the options of one of lmkiln's own shapes."""
    return [_joined(context, choice) for choice in choices]


def _as_in_harness(context: str, choices: Iterable[str]) -> list[tuple[str, str]]:
    """Return the options of one of the Hub's shapes. The harness adds a space, even beside another."""
    return [(context, f" {choice}") for choice in choices]


def _prompt(question: str) -> str:
    return f"Question: {question}\nAnswer:"


def _question(row: Row) -> Parsed:
    choices = _choices(row, "choices")
    question = _text(row, "question")
    return Parsed(_after(_prompt(question), choices), question, _answer(row, choices))


def _context_and_choices(row: Row) -> Parsed:
    context = _text(row, "context", may_be_blank=True)
    choices = _choices(row, "choices")
    return Parsed(_after(context, choices), context, _answer(row, choices))


def _continuation(row: Row) -> Parsed:
    context = _text(row, "context", may_be_blank=True)
    return Parsed(_after(context, [_text(row, "continuation")]), context, {"": 0})


def _minimal_pair(row: Row) -> Parsed:
    return Parsed(_after("", [_text(row, "sentence_good"), _text(row, "sentence_bad")]), "", {"": 0})


def _arc(row: Row) -> Parsed:
    row = row._replace(cells=row.cells | {"choices": parse_literal(row.get("choices"))})
    choices = _choices(row, "choices.text")
    labels = _choices(row, "choices.label")[: len(choices)]
    if (key := _text(row, "answerKey")) not in labels:
        raise BadRow(f"the answer {key[:40]!r} is none of {', '.join(labels)}")
    question = _text(row, "question")
    return Parsed(_as_in_harness(_prompt(question), choices), question, {"": labels.index(key)})


def _piqa(row: Row) -> Parsed:
    solutions = [_text(row, column, may_be_blank=True) for column in ("sol1", "sol2")]
    goal = _text(row, "goal")
    return Parsed(_as_in_harness(_prompt(goal), solutions), goal, _numbered(row, "label", 2))


def _without_wikihow_markup(text: str) -> str:
    text = text.strip().replace(" [title]", ". ")
    # A bracket that is never closed matches too, and stays. Otherwise each would be read to the end of its line.
    return re.sub(r"\[[^\]\n]*(\])?", lambda match: "" if match[1] else match[0], text).replace("  ", " ")


def _hellaswag(row: Row) -> Parsed:
    scene = f"{_text(row, 'ctx_a')} {_text(row, 'ctx_b', may_be_blank=True).capitalize()}"
    context = _without_wikihow_markup(f"{_text(row, 'activity_label')}: {scene}")
    endings = list(map(_without_wikihow_markup, _choices(row, "endings")))
    readings = _numbered(row, "label", len(endings))
    return Parsed(_as_in_harness(context, endings), _without_wikihow_markup(scene), readings)


def _winogrande(row: Row) -> Parsed:
    """Return the sentence with each option in its blank. The rest of the sentence is scored."""
    before, blank, after = _text(row, "sentence").partition("_")
    if not blank:
        raise BadRow("`sentence` has no `_` to fill")
    options = [(before + _text(row, column), f" {after.strip()}") for column in ("option1", "option2")]
    return Parsed(options, before + after, _numbered(row, "answer", 2, first=1), has_blank=True)


def _lambada(row: Row) -> Parsed:
    context, _, last_word = _text(row, "text").rpartition(" ")
    return Parsed([(context, f" {last_word}")], context, {"": 0})


Shapes = dict[tuple[str, ...], Callable[[Row], Parsed]]

SHAPES: Shapes = {
    ("question", "choices", "answer"): _question,
    ("context", "choices", "answer"): _context_and_choices,
    ("context", "continuation"): _continuation,
    ("sentence_good", "sentence_bad"): _minimal_pair,
    ("question", "choices", "answerKey"): _arc,
    ("goal", "sol1", "sol2", "label"): _piqa,
    ("activity_label", "ctx_a", "ctx_b", "endings", "label"): _hellaswag,
    ("sentence", "option1", "option2", "answer"): _winogrande,
}
SHAPES_BY_NAME: dict[str, Shapes] = {"lambada": {("text",): _lambada}}
"""Columns that say too little, and so are a shape only in the benchmark of that name."""


def parse(row: Row, benchmark: str) -> Parsed | None:
    """Return the row's question, or None if it has no shape's columns. Raises BadRow."""
    shapes = SHAPES | SHAPES_BY_NAME.get(benchmark, {})
    columns = next((columns for columns in shapes if all(map(row.has, columns))), None)
    if columns and "question" in columns and as_text(row.get("context")).strip():
        raise BadRow("it has both `context` and `question`, of which only one would be shown. Join them in one column")
    return shapes[columns](row) if columns else None
