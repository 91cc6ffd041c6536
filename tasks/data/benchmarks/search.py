"""The overlap stage's first job: search a clean output for the questions of some benchmarks."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from ....storage import files
from ....storage.cache import Job, Output, labelled_inputs
from ....storage.formats import benchmark
from .. import clean_output
from ..clean_output import CleanOutput
from ..task_formats.base import TaskFormat
from .letters import PassageFinder
from .questions import QuestionsOutput

VERSION = 1
MATCH = np.dtype([("row", "<u4"), ("hash", "<u8"), ("benchmark", "u1"), ("question", "<u4"), ("offset", "<u4")])
"""A row of the clean output and its hash, a question by index, and where in the row's plain text it shows."""

_FILE = "matches.npy"

_finders: dict[tuple[str, ...], tuple[PassageFinder, NDArray[np.intp]]] = {}


class SearchCounts(TypedDict):
    """What a search found."""

    matches: int


SearchOutput = Output[SearchCounts]


def job(cleaned: CleanOutput, benchmarks: Sequence[QuestionsOutput], task_format: TaskFormat) -> Job[SearchCounts]:
    """Return the job that searches one unit. A match's `benchmark` is an index into `benchmarks`."""
    inputs = labelled_inputs(
        [("its text", cleaned.job.key), *((output.job.label, output.job.key) for output in benchmarks)]
    )
    fetchers = [partial(output.store.fetch, f"{output.location}/{benchmark.FILE}") for output in benchmarks]
    make = partial(_make, cleaned, tuple(output.job.key for output in benchmarks), fetchers, task_format)
    return Job("overlap", VERSION, cleaned.job.source, cleaned.job.label, inputs, {}, make, cleaned.job.size)


def read_matches(output: SearchOutput) -> NDArray[np.void]:
    """Return the MATCHes, in the order of their rows."""
    matches: NDArray[np.void] = np.load(output.file(_FILE)) if output.counts["matches"] else np.empty(0, MATCH)
    return matches


def plain_text(stored: str, task_format: TaskFormat) -> str:
    """Return the text that is searched of a document, a conversation or a pair."""
    return "\n".join(task_format.plain_texts(stored))


def _finder(keys: tuple[str, ...], fetchers: Sequence[Callable[[], Path]]) -> tuple[PassageFinder, NDArray[np.intp]]:
    """Return the finder, and each passage's benchmark and question, (passages, 2). The next job may reuse them."""
    if (cached := _finders.get(keys)) is None:
        owned = [
            (passage, number, index)
            for number, fetch in enumerate(fetchers)
            for index, question in enumerate(benchmark.read_questions(fetch()))
            for passage in question.passages
        ]
        _finders.clear()
        owners = np.array([owner for _, *owner in owned], np.intp).reshape(-1, 2)
        cached = _finders[keys] = PassageFinder([passage for passage, _, _ in owned]), owners
    return cached


def _make(
    cleaned: CleanOutput,
    keys: tuple[str, ...],
    fetchers: Sequence[Callable[[], Path]],
    task_format: TaskFormat,
    out: Path,
) -> SearchCounts:
    finder, owners = _finder(keys, fetchers)
    parts = [np.empty(0, MATCH)]
    first_row = 0
    for batch in clean_output.read_batches(cleaned, "text", "hash"):
        hits = finder.find([plain_text(stored, task_format) for stored in batch["text"].to_pylist()])
        columns = [first_row + hits.texts, batch["hash"].to_numpy()[hits.texts], *owners[hits.passages].T]
        parts.append(np.rec.fromarrays([*columns, hits.offsets], MATCH))
        first_row += len(batch)
    matches = np.concatenate(parts)
    files.write_array(out / _FILE, matches)
    return {"matches": len(matches)}
