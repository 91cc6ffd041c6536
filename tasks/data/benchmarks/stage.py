"""A recipe's benchmarks through the data stage: their questions, the search for those, and the records of both."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ....recipes.benchmarks import BenchmarkConfig
from ....recipes.schema import Recipe
from ....storage.cache import Cache, Job, all_built, cache_key_of, job_of_existing_output
from ....storage.formats import benchmark
from ....storage.formats.benchmark import BenchmarkOverlap, PackedBenchmark, Question
from ....storage.formats.dataset import Dataset
from ....storage.workspace import Workspace
from ..clean_output import CleanOutput
from ..jobs import JobRunner
from ..task_formats import TASK_FORMATS
from ..task_formats.base import TaskFormat
from . import questions, search
from .questions import QuestionCounts, QuestionsOutput
from .search import SearchOutput


def load_questions(config: BenchmarkConfig, folder: Path, workspace: Workspace) -> list[Question]:
    """Return the questions to score, from the cache or else from their files in `folder`. Nothing is stored."""
    output = Cache(workspace).lookup(questions.job(config, folder, workspace))
    if output.cached:
        questions.require_scorable(output.counts, output.fetcher(benchmark.FILE), config)
        return benchmark.read_questions(output.fetch(benchmark.FILE))
    with tempfile.TemporaryDirectory() as out:
        path = Path(out, benchmark.FILE)
        questions.require_scorable(output.job.make(Path(out)), lambda: path, config)
        return benchmark.read_questions(path)


class BenchmarkSet:
    """The questions of `data.decontaminate` or of `eval.benchmarks`. Making the set runs the jobs that store them.

    An `earlier` record of the same entry is taken in place of its files, as long as the cache has its questions.
    """

    def __init__(
        self, configs: list[BenchmarkConfig], recipe: Recipe, runner: JobRunner, earlier: Sequence[PackedBenchmark]
    ) -> None:
        self._configs = configs
        self._recipe = recipe
        self._task_format = TASK_FORMATS[recipe.task]
        self._runner = runner
        self._earlier = earlier
        self.outputs = runner.run([self._job(config) for config in configs])

    def _job(self, config: BenchmarkConfig) -> Job[QuestionCounts]:
        workspace = self._runner.workspace
        for packed in self._earlier:
            if packed.config == config.model_dump(mode="json") and not workspace.find_corruption(packed.folder):
                return job_of_existing_output(workspace.store, packed.folder, config.name)
        return questions.job(config, self._recipe.folder, workspace)

    def require_scorable(self) -> None:
        for config, output in zip(self._configs, self.outputs, strict=True):
            if output.cached:
                questions.require_scorable(output.counts, output.fetcher(benchmark.FILE), config)

    def search(
        self, units: list[CleanOutput], task_format: TaskFormat, benchmarks: list[QuestionsOutput] | None = None
    ) -> list[SearchOutput]:
        """Search each unit for the questions of these benchmarks; by default, of the whole set."""
        return self._runner.run(search.jobs(units, benchmarks or self.outputs, task_format))

    def records(self, *, decontaminated: bool) -> dict[str, PackedBenchmark]:
        """Return each benchmark's record, without its overlap. The questions must be stored."""
        return {
            config.name: PackedBenchmark(
                folder=output.location,
                config=config.model_dump(mode="json"),
                questions=output.counts["questions"],
                too_short=output.counts["too_short"],
                decontaminated=decontaminated,
            )
            for config, output in zip(self._configs, self.outputs, strict=True)
        }

    def records_with_overlap(
        self, dataset: Dataset, training_text: list[CleanOutput] | None
    ) -> dict[str, PackedBenchmark] | None:
        """Return the records of benchmarks that are scored; None from a dry run that found work to do.

        `training_text` is None if the cache no longer has it. An overlap that is not known yet then stays unknown.
        """
        if not all_built(self.outputs):
            return None
        decontaminated_keys = {cache_key_of(packed.folder) for packed in dataset.decontaminated.values()}
        known_overlaps = {cache_key_of(packed.folder): packed.overlap for packed in self._earlier}
        records = self.records(decontaminated=False)
        unknown = {}
        for (name, record), output in zip(records.items(), self.outputs, strict=True):
            record.decontaminated = output.job.key in decontaminated_keys
            record.overlap = known_overlaps.get(output.job.key)
            if not record.decontaminated and record.overlap is None:
                unknown[name] = output
        if unknown and training_text is not None:
            benchmarks = list(unknown.values())
            searched = list(zip(training_text, self.search(training_text, self._task_format, benchmarks), strict=True))
            job = search.overlap_job(self._recipe.name, dataset, searched, benchmarks, self._task_format)
            overlaps = self._runner.run_one(job)
            if not overlaps.cached:
                return None
            for name, counts in zip(unknown, overlaps.counts, strict=True):
                records[name].overlap = BenchmarkOverlap(**counts)
        return records
