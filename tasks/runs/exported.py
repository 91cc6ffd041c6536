"""A run's export: the record of which weights it has and how they scored, and replacing one that is damaged."""

import logging
import time
from typing import Self

from pydantic import BaseModel

from ...errors import KilnError
from ...recipes.schema import Recipe
from ...storage.formats import manifest
from ...storage.formats.export import CARD, WeightsRef
from ...storage.run.folder import EXPORT_RECORD, Run
from ...storage.workspace import Workspace
from ..export import model_card
from .resume import require_same_experiment

log = logging.getLogger(__name__)


class Exported(BaseModel):
    """The weights that a run has exported, registered and handed on."""

    step: int
    averaged: list[int] | None
    """The steps, if the weights are the mean of several checkpoints."""
    metrics: dict[str, float]
    """The scores of these very weights."""
    reason: str = ""
    """Why these were chosen, if there was a choice."""
    caveat: str = ""
    """Why the scores are rough, if they are."""

    @classmethod
    def of(cls, run: Run, weights: WeightsRef, reason: str = "") -> Self:
        metrics = model_card.scores_of(run, weights, final=True)
        caveat = run.dataset().scarcity(run.manifest.given.get("task", "lm")) or ""
        return cls(step=weights.step, averaged=weights.averaged, metrics=metrics, reason=reason, caveat=caveat)

    @classmethod
    def read(cls, run: Run) -> Self:
        """Return the record of a finished run. Without one, it follows from the export and the metrics log."""
        stored = run.record(EXPORT_RECORD).read()
        return cls(**stored) if stored else cls.of(run, run.export_manifest().run)

    def write(self, run: Run) -> None:
        run.record(EXPORT_RECORD).write(self.model_dump())


def _discard_export(run: Run, corruption: str) -> None:
    """Take a damaged export away, so that it is written again. Raise if it could not be."""
    record = run.record(EXPORT_RECORD).read()
    steps = (record["averaged"] or [record["step"]]) if record else []
    if any(map(run.checkpoints.find_corruption, {run.last_step, *steps})):
        raise KilnError(f"{run.location}/export: {corruption}, and its checkpoint is lost too. {run.way_out}")
    log.warning("%s/export: %s; exporting it again", run.location, corruption)
    with run.lease.hold():
        if run.verdict.find_damage():  # the export is what tells that the run was promoted
            run.verdict.mend()
        if run.store.holds_whole_cache:  # in a folder, its user may have edited it or added to it
            aside = run.export_path.rename(run.folder / f"damaged-export-{time.strftime('%Y%m%d-%H%M%S')}")
            log.warning("the old one is now %s, and can be deleted", aside)
        run.store.delete(f"{run.key}/export")


def discard_damaged_exports(recipe: Recipe, workspace: Workspace) -> None:
    """Leave each of a recipe's runs whose export is damaged with the export still to do.

    Like the cache, an export is taken on trust while its timestamps show no change.
    """
    runs = [workspace.run(stage.name) for stage in recipe.stages()]
    for run in filter(Run.is_finished, runs):
        if corruption := manifest.check(run.store, f"{run.key}/export", workspace.stat_cache, editable=CARD):
            if runs[0].exists():
                require_same_experiment(runs[0], recipe)  # a command that is refused must change nothing
            _discard_export(run, corruption)
