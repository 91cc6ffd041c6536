"""The benchmark stage: read a benchmark's files, and store its questions."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from ....errors import InputError
from ....recipes.benchmarks import BenchmarkConfig
from ....recipes.source import SourceConfig
from ....storage import files
from ....storage.cache import Cache, Job, Output
from ....storage.formats.benchmark import FILE, Question, read_questions, require_enough_questions, write_questions
from ....storage.workspace import Workspace
from ..read import readers
from ..read.listing import list_source
from ..read.retries import with_retries
from ..read.rows import Row
from ..read.streams import FileSlice, is_remote
from ..task_formats.base import BadRow
from . import shapes
from .letters import RUN_LETTERS, can_be_found, count_letters
from .shapes import Parsed

VERSION = 2
MAX_QUESTIONS = 500_000
MAX_CHARS = 50_000_000
MAX_DEPTH = 100


class QuestionCounts(TypedDict):
    """What a benchmark's files hold."""

    questions: int
    too_short: int
    """How many are too short to be looked for in the training text."""
    unscorable: str | None
    """If some row has no known shape: the reason why the benchmark can only decontaminate."""


QuestionsOutput = Output[QuestionCounts]


def job(config: BenchmarkConfig, folder: Path, workspace: Workspace) -> Job[QuestionCounts]:
    """Return the job that stores a benchmark's questions. Its files, relative to `folder`, are hashed now."""
    listing = list_source(config.source(), folder, workspace)
    inputs = listing.all_files(workspace)
    digests = {file.name: files.digest([file.content, file.format, file.compression]) for file in inputs}
    settings = config.model_dump(include={"format", "encoding", "delimiter", "quoting"}, exclude_defaults=True)
    if config.name in shapes.SHAPES_BY_NAME:
        settings["name"] = config.name
    make = partial(_make, listing.source, inputs)
    is_local = not all(is_remote(file.url) for file in inputs)
    latest = Job("benchmark", VERSION, config.name, f"benchmark {config.name}", digests, settings, make, 0, is_local)
    # Version 2 changed only the white space before a choice. Questions that it leaves alone keep their cache key,
    # by which runs know that their scores are comparable, and which spares a new search of the training text.
    first = replace(latest, version=1)
    is_built_in = not (config.files or config.hub)
    return first if is_built_in or _is_cached_with_single_spaces(first, workspace) else latest


def _is_cached_with_single_spaces(job: Job[QuestionCounts], workspace: Workspace) -> bool:
    """Whether the cache has the job's questions, and no option has further white space beside its joining space."""
    output = Cache(workspace).lookup(job)
    return output.cached and not any(
        context.endswith((" ", "\t")) or continuation[1:2].isspace()
        for question in read_questions(output.fetch(FILE))
        for context, continuation in question.options
    )


def require_scorable(counts: QuestionCounts, fetch_file: Callable[[], Path], config: BenchmarkConfig) -> None:
    """Raise an InputError unless the questions can be scored. Their file is fetched only if there are shots."""
    if counts["unscorable"]:
        raise InputError(counts["unscorable"])
    if config.shots:
        require_enough_questions(config.name, read_questions(fetch_file()), config.shots)


def _is_too_deep(row: Row) -> bool:
    """Whether the row's lists and objects are nested more than MAX_DEPTH deep."""
    level: list[Any] = [row.cells]
    for _ in range(MAX_DEPTH):
        cells = (cell for outer in level for cell in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [cell for cell in cells if isinstance(cell, dict | list)]):
            return False
    return True


def _rows(source: SourceConfig, inputs: list[FileSlice]) -> Iterator[tuple[str, Row]]:
    """Yield each row with its place. Unlike a source, a benchmark tolerates no broken row."""
    count = 0
    chars = 0
    for file in inputs:
        for member, row in readers.read_member_rows(file, source, [], []):
            place = f"{member.name}, line {row.line}"
            if row.problem:
                raise InputError(f"{place}: {row.problem}")
            if _is_too_deep(row):
                raise InputError(f"{place}: its lists and objects are nested more than {MAX_DEPTH} deep")
            count += 1
            chars += len(str(row.cells))
            if count > MAX_QUESTIONS or chars > MAX_CHARS:
                raise InputError(f"{place}: a benchmark may have {MAX_QUESTIONS:,} rows and {MAX_CHARS:,} characters")
            yield place, row


def _settled_answer(place: str, parsed: Parsed, everywhere: set[str]) -> int:
    """Return the right option. An ambiguous answer is read in the way that fits `everywhere`: in every row."""
    for readings in (parsed.readings.keys(), parsed.readings.keys() & everywhere):
        if len(answers := {parsed.readings[reading] for reading in readings}) == 1:
            return answers.pop()
    raise InputError(
        f"{place}: the answer may be {' or '.join(parsed.readings)}, which differ here. Give the answers as letters"
    )


def _passages(parsed: Parsed, answer: int) -> list[str]:
    """Return the question with its answer and, since a short passage must match whole, alone."""
    context, continuation = parsed.options[answer]
    answered = (context if parsed.has_blank else parsed.stem) + continuation
    stands_alone = parsed.has_blank or 0 < count_letters(parsed.stem) < RUN_LETTERS
    return [answered, parsed.stem] if stands_alone else [answered]


def _texts_in(cell: object) -> list[str]:
    """Return the texts in a cell, however deep."""
    if isinstance(cell, dict):
        cell = list(cell.values())
    if isinstance(cell, list):
        return [text for item in cell for text in _texts_in(item)]
    return [cell] if isinstance(cell, str) else []


def _read(source: SourceConfig, inputs: list[FileSlice]) -> tuple[list[Question], str | None]:
    """Return the questions, and why they cannot be scored if that is so."""
    rows: list[tuple[str, Row, Parsed | None]] = []
    unscorable = None
    for place, row in _rows(source, inputs):
        try:
            parsed = shapes.parse(row, source.name)
        except BadRow as error:
            raise InputError(f"{place}: {error.text}") from None
        if parsed is None and unscorable is None:
            columns = ", ".join(repr(name[:40]) for name in list(row.cells)[:20]) or "none"
            unscorable = f"{place} has the columns {columns}; {shapes.COLUMNS_HINT}"
        rows.append((place, row, parsed))
    if not rows:
        raise InputError(f"{inputs[0].name} holds no questions")
    readings = [set(parsed.readings) for _, _, parsed in rows if parsed]
    everywhere = set.intersection(*readings) if readings else set()
    # In rows without a shape, a short text that recurs is a label, such as a subject's name.
    occurrences = Counter(text for _, row, parsed in rows if not parsed for text in set(_texts_in(row.cells)))
    questions = []
    for place, row, parsed in rows:
        if parsed:
            answer = _settled_answer(place, parsed, everywhere)
            question = Question(row.line, parsed.options, answer, _passages(parsed, answer))
        else:
            texts = _texts_in(row.cells)
            passages = [text for text in texts if occurrences[text] == 1 or count_letters(text) >= RUN_LETTERS]
            question = Question(row.line, [], 0, passages)
        try:
            "".join([*question.passages, *(text for option in question.options for text in option)]).encode()
        except UnicodeError:
            raise InputError(f"{place}: the text holds a lone surrogate") from None
        questions.append(question)
    return questions, unscorable


def _make(source: SourceConfig, inputs: list[FileSlice], out: Path) -> QuestionCounts:
    questions, unscorable = with_retries(source.name, lambda: _read(source, inputs))
    write_questions(out, questions)
    too_short = sum(not any(map(can_be_found, question.passages)) for question in questions)
    return {"questions": len(questions), "too_short": too_short, "unscorable": unscorable}
