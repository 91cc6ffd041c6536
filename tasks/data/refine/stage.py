"""A source's `boilerplate` and `classifier`, in that order: from its clean outputs to those that go on to dedup."""

from typing import Any

import numpy as np

from ....recipes.fields import JsonDict
from ....recipes.schema import Recipe
from ....recipes.source import SourceConfig
from ....storage.cache import Job, Output, all_built
from ....storage.formats.dataset import Classifier, Refinement
from ..clean_output import CleanOutput
from ..jobs import JobRunner
from . import boilerplate, classifier


def cache_settings(source: SourceConfig) -> JsonDict:
    """Return what these stages add to the settings of a source's last clean outputs."""
    settings = boilerplate.cache_settings(source) if source.boilerplate else {}
    return settings | (classifier.cache_settings(source.classifier) if source.classifier else {})


def is_own_reason(reason: str) -> bool:
    """Whether it is these stages that drop a document for this reason."""
    return reason == classifier.REASON or reason.startswith(boilerplate.REASON_PREFIX)


def _may_have_text(outputs: list[CleanOutput]) -> bool:
    return any(not output.cached or output.counts["kept"] for output in outputs)


class Refiner:
    """Runs one source's jobs, and fills `record`. In a dry run it only looks them up.

    `earlier` is what a run learnt of the same source. Its lines stay common, and its model and its cut are used, so a
    few new files are judged as the old ones were.
    """

    def __init__(self, source: SourceConfig, recipe: Recipe, runner: JobRunner, earlier: Refinement | None) -> None:
        self._source = source
        self._recipe = recipe
        self._runner = runner
        self.record = earlier.model_copy(update={"folders": []}) if earlier else Refinement()

    def refined(self, outputs: list[CleanOutput]) -> list[CleanOutput]:
        if self._source.boilerplate and _may_have_text(outputs):
            outputs = self._without_boilerplate(self._noted(outputs))
        if self._source.classifier and _may_have_text(outputs):
            outputs = self._best_share(self._noted(outputs))
        return outputs

    def _noted(self, outputs: list[Output[Any]]) -> list[Output[Any]]:
        """Record outputs that are only steps on the way, so that `gc` keeps them."""
        self.record.folders += [output.location for output in outputs]
        return outputs

    def _run(self, *jobs: Job[Any]) -> list[Output[Any]]:
        return self._noted(self._runner.run(list(jobs)))

    def _existing(self, location: str | None) -> Output[Any] | None:
        if location is None or self._runner.workspace.find_corruption(location):
            return None
        return self._noted(self._runner.existing([location], self._source.name))[0]

    def _without_boilerplate(self, outputs: list[CleanOutput]) -> list[CleanOutput]:
        source = self._source
        hashed = self._run(*(boilerplate.hashing_job(output, source) for output in outputs))
        documents = sum(output.counts["documents"] for output in outputs if output.cached)
        common = self._existing(self.record.common_lines)
        if common is None or not {output.job.key for output in hashed} <= set(common.job.inputs.values()):
            (common,) = self._run(boilerplate.counting_job(source, hashed, documents, common))
        self.record.common_lines = common.location
        code_folder = self._recipe.code_folder
        return self._runner.run([boilerplate.removing_job(output, common, source, code_folder) for output in outputs])

    def _best_share(self, outputs: list[CleanOutput]) -> list[CleanOutput]:
        config = self._source.classifier
        assert config
        earlier = self.record.classifier
        threshold = None
        if earlier and (model := self._existing(earlier.model)):
            threshold = earlier.threshold
        else:
            job = classifier.training_job(self._source, outputs, self._recipe.folder, self._runner.workspace)
            (model,) = self._run(job)
        scored = self._run(*(classifier.scoring_job(output, model) for output in outputs))
        if threshold is None:
            (cut,) = self._run(classifier.cutting_job(self._source.name, scored, config.keep))
            threshold = cut.counts["threshold"] if cut.cached else None
        if threshold is not None and all_built([model, *scored]):
            histogram = np.sum([output.counts["histogram"] for output in scored], axis=0).tolist()
            self.record.classifier = Classifier(
                model=model.location, threshold=threshold, histogram=histogram, **model.counts
            )
        units = zip(outputs, scored, strict=True)
        return self._runner.run([classifier.selecting_job(unit, scores, threshold, config) for unit, scores in units])
