"""A source's `boilerplate` and `classifier`, in that order: from its clean outputs to those that go on to dedup."""

from ....recipes.fields import JsonDict
from ....recipes.schema import Recipe
from ....recipes.source import SourceConfig
from ....storage.formats.dataset import Refinement
from ..clean_output import CleanOutput, may_have_rows
from ..jobs import JobRunner
from . import boilerplate, classifier
from .refiner import Refiner


def cache_settings(source: SourceConfig) -> JsonDict:
    """Return what these stages add to the settings of a source's last clean outputs."""
    settings = boilerplate.cache_settings(source) if source.boilerplate else {}
    return settings | (classifier.cache_settings(source.classifier) if source.classifier else {})


def is_own_reason(reason: str) -> bool:
    """Whether a drop reason comes from these stages."""
    return reason == classifier.REASON or reason.startswith(boilerplate.REASON_PREFIX)


def refine(
    outputs: list[CleanOutput], source: SourceConfig, recipe: Recipe, runner: JobRunner, earlier: Refinement | None
) -> tuple[list[CleanOutput], Refinement]:
    """Return a source's refined outputs, and the record of what was learnt.

    `earlier` is what a run learnt of the same source. Its lines stay common, and its model and its cut are used, so a
    few new files are judged as the old ones were.
    """
    record = Refinement(common_lines=earlier.common_lines, classifier=earlier.classifier) if earlier else Refinement()
    refiner = Refiner(source, recipe, runner, record)
    if source.boilerplate and any(map(may_have_rows, outputs)):
        outputs = boilerplate.remove_common_lines(refiner.keep(outputs), refiner)
    if source.classifier and any(map(may_have_rows, outputs)):
        outputs = classifier.keep_best(refiner.keep(outputs), source.classifier, refiner)
    return outputs, record
