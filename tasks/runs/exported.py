"""The record of which weights a run has exported, and how they scored."""

from typing import Self

from pydantic import BaseModel

from ...storage.formats.export import WeightsRef
from ...storage.run.folder import EXPORT_RECORD, Run
from ..export import model_card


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
