"""A recipe's benchmarks through the data stage: their questions, the search for those, and the records of both."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....recipes.benchmarks import BenchmarkConfig
from ....recipes.schema import Recipe
from ....storage.cache import Cache, Job, RunJobs, cache_key_of, job_of_existing_output
from ....storage.formats import benchmark
from ....storage.formats.benchmark import BenchmarkOverlap, PackedBenchmark, Question
from ....storage.formats.dataset import Dataset
from ....storage.workspace import Workspace
from ..clean_output import CleanOutput
from ..task_formats.registry import TASK_FORMATS
from . import overlap, questions, search
from .questions import QuestionsOutput
from .search import SearchOutput


def load_questions(config: BenchmarkConfig, folder: Path, workspace: Workspace) -> list[Question]:
    """Return the questions to score, from the cache or else from their files in `folder`. Nothing is stored."""
    output = Cache(workspace).lookup(questions.job(config, folder, workspace))
    if output.cached:
        questions.require_scorable(output.counts, config)
        return benchmark.read_questions(output.file(benchmark.FILE))
    with tempfile.TemporaryDirectory() as out:
        questions.require_scorable(output.job.make(Path(out)), config)
        return benchmark.read_questions(Path(out, benchmark.FILE))


def _record(config: BenchmarkConfig, output: QuestionsOutput, *, decontaminated: bool) -> PackedBenchmark:
    return PackedBenchmark(
        folder=output.location,
        config=config.model_dump(mode="json"),
        questions=output.counts["questions"],
        too_short=output.counts["too_short"],
        decontaminated=decontaminated,
    )


class BenchmarkStage:
    """Reads the benchmarks at once, so that a fault in one costs no hours of cleaning.

    An `earlier` record of the same entry is taken in place of the files, as long as the cache has its questions.
    """

    def __init__(
        self, recipe: Recipe, workspace: Workspace, run_jobs: RunJobs, earlier: Sequence[PackedBenchmark] = ()
    ) -> None:
        self._recipe = recipe
        self._run_jobs = run_jobs
        self._task_format = TASK_FORMATS[recipe.task]
        self._known_overlaps = {cache_key_of(packed.folder): packed.overlap for packed in earlier}

        def job(config: BenchmarkConfig) -> Job[Any]:
            for packed in earlier:
                if packed.config == config.model_dump(mode="json") and not workspace.find_corruption(packed.folder):
                    return job_of_existing_output(workspace.store, packed.folder, config.name)
            return questions.job(config, recipe.folder, workspace)

        self._removed: list[QuestionsOutput] = run_jobs(list(map(job, recipe.data.decontaminate)))
        self._scored: list[QuestionsOutput] = run_jobs(list(map(job, recipe.eval.benchmarks)))
        for config, output in zip(recipe.eval.benchmarks, self._scored, strict=True):
            if output.cached:
                questions.require_scorable(output.counts, config)

    @property
    def removed_keys(self) -> list[list[str]]:
        """The name and the cache key of each benchmark in `data.decontaminate`."""
        return [[output.job.source, output.job.key] for output in self._removed]

    def search_for_removed(self, units: list[CleanOutput]) -> list[SearchOutput]:
        return self._run_jobs([search.job(unit, self._removed, self._task_format) for unit in units])

    def removed_records(self) -> dict[str, PackedBenchmark] | None:
        """Return those of `data.decontaminate`; None from a dry run that found work to do."""
        if not all(output.cached for output in self._removed):
            return None
        pairs = zip(self._recipe.data.decontaminate, self._removed, strict=True)
        return {config.name: _record(config, output, decontaminated=True) for config, output in pairs}

    def scored_records(self, dataset: Dataset, units: list[CleanOutput] | None) -> dict[str, PackedBenchmark] | None:
        """Like `removed_records`, for `eval.benchmarks`. `units` is the cleaned training text, if it is still there."""
        if not all(output.cached for output in self._scored):
            return None
        removed_keys = {cache_key_of(packed.folder) for packed in dataset.decontaminated.values()}
        records = {}
        to_search = {}
        for config, output in zip(self._recipe.eval.benchmarks, self._scored, strict=True):
            records[config.name] = _record(config, output, decontaminated=output.job.key in removed_keys)
            records[config.name].overlap = self._known_overlaps.get(output.job.key)
            if output.job.key not in removed_keys and records[config.name].overlap is None:
                to_search[config.name] = output
        if to_search and units is not None:
            overlaps = self._overlaps(to_search, dataset, units)
            if overlaps is None:
                return None
            for name, benchmark_overlap in zip(to_search, overlaps, strict=True):
                records[name].overlap = benchmark_overlap
        return records

    def _overlaps(
        self, benchmarks: Mapping[str, QuestionsOutput], dataset: Dataset, units: list[CleanOutput]
    ) -> list[BenchmarkOverlap] | None:
        outputs = list(benchmarks.values())
        searches = self._run_jobs([search.job(unit, outputs, self._task_format) for unit in units])
        searched = list(zip(units, searches, strict=True))
        (summary,) = self._run_jobs([overlap.job(self._recipe.name, dataset, searched, outputs, self._task_format)])
        return [BenchmarkOverlap(**counts) for counts in summary.counts] if summary.cached else None
