"""An exam: fixed texts on which several models are scored by a run's own measure, and compared document by document."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from ...modeling.data.batch import Array
from ...modeling.inference import TrainedModel, default_device
from ...storage.run.documents import Document
from ...storage.run.folder import Run
from ..runs import held_out
from . import intervals, text_scores
from .intervals import Difference
from .text_scores import ScoredText


class Losses(NamedTuple):
    """A model's loss on each of N documents. One that the model cannot read has no targets."""

    nats: Array
    """(N,)"""
    targets: Array
    """(N,): the predicted tokens or, of a preference, 1."""

    @classmethod
    def joined(cls, parts: "list[Losses]") -> "Losses":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def mean(self) -> float:
        return float(self.nats.sum() / max(1, self.targets.sum()))


class Comparison(NamedTuple):
    """Two mean losses, and the first less the second."""

    first: float
    second: float
    difference: Difference


def compare(first: Losses, second: Losses) -> Comparison | None:
    """Compare the losses on the documents that both have, if there are any.

    Both are divided by the targets of the first, so that another tokenizer makes no difference.
    """
    in_both = (first.targets > 0) & (second.targets > 0)
    if not in_both.any():
        return None
    a, b, targets = first.nats[in_both], second.nats[in_both], first.targets[in_both]
    return Comparison(float(a.sum() / targets.sum()), float(b.sum() / targets.sum()), intervals.paired(a, b, targets))


class Exam:
    """The measure is the cross-entropy or, for `dpo`, the preference loss against the model that the run started from.

    With `keep_cut`, a conversation that is longer than the context is scored as far as it fits.
    """

    def __init__(self, run: Run, texts: Mapping[Hashable, list[Document]], *, keep_cut: bool = True) -> None:
        self._recipe = recipe = run.recipe()
        self._keep_cut = keep_cut
        self._texts = {name: ScoredText.of(documents, recipe.task) for name, documents in texts.items() if documents}
        self.device = default_device(recipe.compute)
        self._reference_margins: dict[Hashable, Array] = {}
        if recipe.task == "dpo":
            reference = TrainedModel.from_init_model(run, self.device)
            self._reference_margins = {name: self._margins(reference, name) for name in self._texts}

    def _margins(self, model: TrainedModel, name: Hashable) -> Array:
        return text_scores.preference_margins(model, self._texts[name], keep_cut=self._keep_cut)

    def losses(self, model: TrainedModel, name: Hashable) -> Losses:
        """Return the model's losses on one of the texts. The chunks of a long document count as one."""
        text = self._texts.get(name)
        if text is None:
            return Losses(np.zeros(0), np.zeros(0))
        if self._recipe.task == "dpo":
            rewards = self._recipe.train.beta * (self._margins(model, name) - self._reference_margins[name])
            is_scored = np.isfinite(rewards)
            return Losses(is_scored * np.logaddexp(0, -np.nan_to_num(rewards)), is_scored.astype(float))
        scores = text_scores.score(model, text, reverse=self._recipe.data.reverse, keep_cut=self._keep_cut)
        numbers = held_out.numbered(text.documents)
        nats = np.bincount(numbers, scores.nats)
        return Losses(nats, np.bincount(numbers[scores.target_documents], minlength=len(nats)))
