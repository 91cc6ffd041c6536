"""A run's export: the record of which weights it has and how they scored, and replacing one that is damaged."""

import logging
from typing import Self

from pydantic import BaseModel

from ...errors import KilnError
from ...recipes.schema import Recipe
from ...storage.formats import manifest
from ...storage.formats.export import CARD, WeightsRef
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..export import model_card

log = logging.getLogger(__name__)

_RECORD = "exported.json"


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
        stored = run.record(_RECORD).read()
        return cls(**stored) if stored else cls.of(run, run.export_manifest().run)

    def write(self, run: Run) -> None:
        run.record(_RECORD).write(self.model_dump())


def _discard_if_damaged(run: Run) -> None:
    """Delete a run's export if it is damaged, so that it is written again. Raise if it could not be.

    Like the cache, it is taken on trust while its timestamps show no change.
    """
    key = f"{run.key}/export"
    stat_cache = Workspace(run.store).stat_cache
    corruption = run.is_finished() and manifest.check(run.store, key, stat_cache, editable=CARD)
    if not corruption:
        return
    record = run.record(_RECORD).read()
    steps = (record["averaged"] or [record["step"]]) if record else []
    if any(map(run.checkpoints.find_corruption, {run.last_step, *steps})):
        raise KilnError(f"{run.location}/export: {corruption}, and its checkpoint is lost too. {run.way_out}")
    log.warning("%s/export: %s; exporting it again", run.location, corruption)
    with run.lease.hold():
        if run.verdict.find_damage():  # the export is what tells that the run was promoted
            run.verdict.mend()
        run.store.delete(key)


def discard_damaged_exports(recipe: Recipe, workspace: Workspace) -> None:
    """Leave each of a recipe's runs whose export is damaged with the export still to do."""
    for stage in recipe.stages():
        _discard_if_damaged(workspace.run(stage.name))
