"""A source's `boilerplate` and `classifier`, in that order: from its clean outputs to those that go on to dedup."""

from typing import Any

from ....recipes.fields import JsonDict
from ....recipes.schema import Recipe
from ....recipes.source import SourceConfig
from ....storage.cache import Job, Output, RunJobs, job_of_existing_output
from ....storage.formats.dataset import Classifier, Refinement
from ....storage.workspace import Workspace
from ..clean_output import CleanOutput
from ..read.listing import list_source
from . import boilerplate, classifier


def cache_settings(source: SourceConfig) -> JsonDict:
    """Return what these stages add to the settings of a source's last clean outputs."""
    settings = boilerplate.cache_settings(source) if source.boilerplate else {}
    return settings | (classifier.cache_settings(source.classifier) if source.classifier else {})


def is_own_reason(reason: str) -> bool:
    """Whether it is these stages that drop a document for this reason."""
    return reason == classifier.REASON or reason.startswith(boilerplate.REASON_PREFIX)


class Refiner:
    """Runs one source's jobs, and fills `record`. In a dry run it only looks them up.

    `earlier` is what a run learnt of the same source. Its lines stay common, and its model and its cut are used, so a
    few new files are judged as the old ones were.
    """

    def __init__(
        self, source: SourceConfig, recipe: Recipe, workspace: Workspace, run_jobs: RunJobs, earlier: Refinement | None
    ) -> None:
        self._source = source
        self._recipe = recipe
        self._workspace = workspace
        self._run_jobs = run_jobs
        self._earlier = earlier or Refinement()
        self.record = Refinement(common_lines=self._earlier.common_lines, classifier=self._earlier.classifier)

    def refined(self, outputs: list[CleanOutput]) -> list[CleanOutput]:
        steps = ((self._source.boilerplate, self._without_boilerplate), (self._source.classifier, self._best_share))
        for is_wanted, step in steps:
            if is_wanted and any(not output.cached or output.counts["kept"] for output in outputs):
                self.record.folders += [output.location for output in outputs]
                outputs = step(outputs)
        return outputs

    def _run(self, *jobs: Job[Any]) -> list[Output[Any]]:
        """Run jobs whose outputs are only steps on the way."""
        outputs = self._run_jobs(list(jobs))
        self.record.folders += [output.location for output in outputs]
        return outputs

    def _existing(self, location: str | None) -> Output[Any] | None:
        if location is None or self._workspace.find_corruption(location):
            return None
        return self._run(job_of_existing_output(self._workspace.store, location, self._source.name))[0]

    def _without_boilerplate(self, outputs: list[CleanOutput]) -> list[CleanOutput]:
        source = self._source
        hashed = self._run(*(boilerplate.hashing_job(output, source) for output in outputs))
        documents = sum(output.counts.get("documents", 0) for output in outputs if output.cached)
        common = self._existing(self._earlier.common_lines)
        if common is None or not {output.job.key for output in hashed} <= set(common.job.inputs.values()):
            (common,) = self._run(boilerplate.counting_job(source, hashed, documents, common))
        self.record.common_lines = common.location
        code_folder = self._recipe.code_folder
        return self._run_jobs([boilerplate.removing_job(output, common, source, code_folder) for output in outputs])

    def _best_share(self, outputs: list[CleanOutput]) -> list[CleanOutput]:
        config = self._source.classifier
        like = self._source.like_source()
        assert config and like
        earlier = self._earlier.classifier
        threshold = None
        if earlier and (model := self._existing(earlier.model)):
            threshold = earlier.threshold
        else:
            like_files = list_source(like, self._recipe.folder, self._workspace).all_files(self._workspace)
            (model,) = self._run(classifier.training_job(self._source, like_files, outputs))
        scored = self._run(*(classifier.scoring_job(output, model) for output in outputs))
        if threshold is None:
            (cut,) = self._run(classifier.cutting_job(self._source.name, scored, config.keep))
            threshold = cut.counts["threshold"] if cut.cached else None
        if threshold is not None and model.cached and all(output.cached for output in scored):
            histogram = list(map(sum, zip(*(output.counts["histogram"] for output in scored), strict=True)))
            self.record.classifier = Classifier(
                model=model.location, threshold=threshold, histogram=histogram, **model.counts
            )
        units = zip(outputs, scored, strict=True)
        return self._run_jobs([classifier.selecting_job(output, scores, threshold, config) for output, scores in units])
