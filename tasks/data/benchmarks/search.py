"""The overlap stage: search each clean output for benchmarks' questions, and count the matches in training."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ....recipes.fields import JsonDict
from ....storage import files
from ....storage.cache import Job, Output, cache_key_of, keys_of
from ....storage.formats import benchmark
from ....storage.formats.benchmark import BenchmarkOverlap, OverlapExample
from ....storage.formats.dataset import Dataset
from ....storage.formats.shards import among_hashes
from .. import clean_output
from ..clean_output import CleanOutput
from ..task_formats.base import EXAMPLE_CHARS, EXAMPLES_PER_REASON, TaskFormat
from .instructions import own_passages
from .letters import PassageFinder
from .questions import QuestionsOutput

VERSION = 2
COUNT_VERSION = 1
"""The version of the job that sums up the searches."""
MATCH = np.dtype([("row", "<u4"), ("hash", "<u8"), ("benchmark", "u1"), ("question", "<u4"), ("offset", "<u4")])
"""A question that was found: in which row of the clean output, and at which offset of the row's plain text."""

_FILE = "matches.npy"

SearchOutput = Output[JsonDict]
Searched = tuple[CleanOutput, SearchOutput]


def jobs(
    units: list[CleanOutput], benchmarks: Sequence[QuestionsOutput], task_format: TaskFormat
) -> list[Job[JsonDict]]:
    """Return the job that searches each unit. A match's `benchmark` is an index into `benchmarks`."""
    # Version 1 looks for shared instructions too. A run of the first rules keeps it, and so do benchmarks that
    # have none, which spares a new search of the training text.
    without_instructions = task_format.rules_version > 1 and any(map(_has_instructions, benchmarks))
    version = VERSION if without_instructions else 1
    fetchers = [output.fetcher(benchmark.FILE) for output in benchmarks]
    make = partial(_make, fetchers, without_instructions, task_format)
    inputs = keys_of(benchmarks)
    return [clean_output.job_on(unit, "overlap", version, inputs, {}, partial(make, unit)) for unit in units]


def _has_instructions(output: QuestionsOutput) -> bool:
    """Whether the search leaves out a part of some question. False in a dry run that has no questions yet."""
    questions = benchmark.read_questions(output.fetch(benchmark.FILE)) if output.cached else []
    return bool(questions) and own_passages(questions) != [question.passages for question in questions]


def read_matches(output: SearchOutput) -> NDArray[np.void]:
    """Return the MATCHes, in the order of their rows."""
    matches: NDArray[np.void] = np.load(output.fetch(_FILE)) if output.counts["matches"] else np.empty(0, MATCH)
    return matches


def plain_text(stored: str, task_format: TaskFormat) -> str:
    """Return a document, a conversation or a pair as the plain text that is searched."""
    return "\n".join(task_format.plain_texts(stored))


@lru_cache(maxsize=1)
def _finder(*question_files: Path, without_instructions: bool) -> tuple[PassageFinder, NDArray[np.intp]]:
    """Return the finder, and each passage's benchmark and question as (passages, 2). Both stay for the next job."""
    passages = []
    owners = []
    for number, path in enumerate(question_files):
        questions = benchmark.read_questions(path)
        by_question = own_passages(questions) if without_instructions else [question.passages for question in questions]
        for index, own in enumerate(by_question):
            passages += own
            owners += [(number, index)] * len(own)
    return PassageFinder(passages), np.array(owners, np.intp).reshape(-1, 2)


def _make(
    fetchers: list[Callable[[], Path]],
    without_instructions: bool,
    task_format: TaskFormat,
    cleaned: CleanOutput,
    out: Path,
) -> JsonDict:
    finder, owners = _finder(*(fetch() for fetch in fetchers), without_instructions=without_instructions)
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


def overlap_job(
    name: str, dataset: Dataset, units: list[Searched], benchmarks: Sequence[QuestionsOutput], task_format: TaskFormat
) -> Job[list[JsonDict]]:
    """Return the job whose counts are each benchmark's BenchmarkOverlap. `name` is the recipe's."""
    inputs = keys_of(output for _, output in units)
    shards = [shard.path for shard in dataset.training_shards()]
    names = [[key, [file.name for file in source.files]] for key, source in dataset.sources.items()]
    settings = {"the training text": files.digest([[cache_key_of(path) for path in shards], names])[:12]}
    make = partial(_count_overlap, dataset, units, benchmarks, task_format)
    return Job("overlap", COUNT_VERSION, name, "all sources", inputs, settings, make)


def _example(
    match: np.void, cleaned: CleanOutput, dataset: Dataset, questions: QuestionsOutput, task_format: TaskFormat
) -> OverlapExample:
    row = clean_output.read_row(cleaned, int(match["row"]))
    file = next(file for file in dataset.sources[cleaned.job.source].files if file.id == row["file"])
    name, line = clean_output.locate(file, row["line"], [cleaned.fetch(clean_output.MEMBERS_FILE)])
    text = plain_text(row["text"], task_format)[match["offset"] :][:EXAMPLE_CHARS]
    question = benchmark.read_questions(questions.fetch(benchmark.FILE))[match["question"]]
    return OverlapExample(source=cleaned.job.source, file=name, line=line, text=text, question_line=question.line)


def _count_overlap(
    dataset: Dataset, units: list[Searched], benchmarks: Sequence[QuestionsOutput], task_format: TaskFormat, _: Path
) -> list[JsonDict]:
    by_unit = [read_matches(output) for _, output in units]
    matches: NDArray[np.void] = np.concatenate([np.empty(0, MATCH), *by_unit])
    unit_numbers = np.arange(len(units)).repeat([len(unit_matches) for unit_matches in by_unit])
    is_trained_on = among_hashes(matches["hash"], dataset.training_shards(), benchmarks[0].store)
    overlaps = []
    for number, questions in enumerate(benchmarks):
        hits = np.flatnonzero(is_trained_on & (matches["benchmark"] == number))
        firsts = np.unique(matches["hash"][hits], return_index=True)[1]
        shown = hits[np.sort(firsts)[:EXAMPLES_PER_REASON]]
        examples = [_example(matches[at], units[unit_numbers[at]][0], dataset, questions, task_format) for at in shown]
        count = len(np.unique(matches["question"][hits]))
        overlaps.append(BenchmarkOverlap(questions=count, documents=len(firsts), examples=examples).model_dump())
    return overlaps
