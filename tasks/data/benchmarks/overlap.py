"""The overlap stage's last job: which of the searches' matches are in the training text."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ....recipes.fields import JsonDict
from ....storage import files
from ....storage.bucket.shards import among_hashes
from ....storage.cache import Job, cache_key_of, labelled_inputs
from ....storage.formats import benchmark
from ....storage.formats.benchmark import BenchmarkOverlap, OverlapExample
from ....storage.formats.dataset import Dataset
from .. import clean_output
from ..clean_output import CleanOutput
from ..task_formats.base import EXAMPLE_CHARS, EXAMPLES_PER_REASON, TaskFormat
from . import search
from .questions import QuestionsOutput
from .search import SearchOutput

VERSION = 1

Searched = tuple[CleanOutput, SearchOutput]


def job(
    name: str, dataset: Dataset, units: list[Searched], benchmarks: Sequence[QuestionsOutput], task_format: TaskFormat
) -> Job[list[JsonDict]]:
    """Return the job whose counts are each benchmark's BenchmarkOverlap. `name` is the recipe's."""
    inputs = labelled_inputs((output.job.label, output.job.key) for _, output in units)
    shards = [shard.path for shard in dataset.training_shards()]
    names = [[name, [file.name for file in source.files]] for name, source in dataset.sources.items()]
    settings = {"the training text": files.digest([[cache_key_of(path) for path in shards], names])[:12]}
    make = partial(_make, dataset, units, benchmarks, task_format)
    return Job("overlap", VERSION, name, "all sources", inputs, settings, make)


def _example(
    match: np.void, cleaned: CleanOutput, dataset: Dataset, questions: QuestionsOutput, task_format: TaskFormat
) -> OverlapExample:
    row = clean_output.read_row(cleaned, int(match["row"]))
    file = next(file for file in dataset.sources[cleaned.job.source].files if file.id == row["file"])
    name, line = clean_output.locate(file, row["line"], [cleaned.file(clean_output.MEMBERS_FILE)])
    text = search.plain_text(row["text"], task_format)[match["offset"] :][:EXAMPLE_CHARS]
    question = benchmark.read_questions(questions.file(benchmark.FILE))[match["question"]]
    return OverlapExample(source=cleaned.job.source, file=name, line=line, text=text, question_line=question.line)


def _make(
    dataset: Dataset, units: list[Searched], benchmarks: Sequence[QuestionsOutput], task_format: TaskFormat, _: Path
) -> list[JsonDict]:
    by_unit = [search.read_matches(output) for _, output in units]
    matches: NDArray[np.void] = np.concatenate([np.empty(0, search.MATCH), *by_unit])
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
