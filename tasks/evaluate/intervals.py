"""Paired 95% intervals: whether two models differ on the same documents or questions."""

import math
from typing import NamedTuple

import numpy as np

from ...modeling.data.batch import Array

LEVEL = 0.95
FEW_DOCUMENTS = 30
"""Below this many, stretches of the text are paired in place of its documents."""


class Difference(NamedTuple):
    """An estimated difference, with its standard error around `centre`."""

    value: float
    centre: float
    stderr: float
    degrees_of_freedom: float

    def interval(self, comparisons: int = 1) -> tuple[float, float] | tuple[None, None]:
        """Return the bounds, if there is more than one pair. Among so many `comparisons`, all hold at once."""
        from scipy.special import stdtrit

        if self.degrees_of_freedom < 1:
            return None, None
        margin = self.stderr * float(stdtrit(self.degrees_of_freedom, 1 - (1 - LEVEL) / 2 / comparisons))
        return self.centre - margin, self.centre + margin

    def sign(self, comparisons: int = 1) -> int:
        """Return 1 if the interval is above zero, -1 if it is below, and else 0."""
        low, high = self.interval(comparisons)
        return 0 if low is None or high is None else (low > 0) - (high < 0)


def of_ratios(one: Array, other: Array, sizes: Array) -> Difference:
    """Return `one.sum() / sizes.sum()` less the same of `other`, as for the bits and the bytes of documents.

    The error is the jackknife's. A few long documents can make up most of the text, so the degrees of freedom are
    those of as many equal ones as would weigh the same (Kish).
    """
    differences = one - other
    value = float(differences.sum() / sizes.sum())
    if np.count_nonzero(sizes) < 2:
        return Difference(value, value, math.inf, 0)
    leaving_one_out = (differences.sum() - differences) / (sizes.sum() - sizes)
    stderr = math.sqrt((len(sizes) - 1) * leaving_one_out.var())
    equal_documents = float(sizes.sum()) ** 2 / float(np.square(sizes, dtype=float).sum())
    return Difference(value, value, stderr, max(1, equal_documents - 1))


def of_settings(one: Array, other: Array, sizes: Array) -> Difference:
    """Like `of_ratios`, for the means over some runs of each side: both are (seeds, documents).

    The variance is the documents' and, given several seeds, each side's. Its degrees of freedom are Welch's.
    """
    by_document = of_ratios(one.mean(0), other.mean(0), sizes)
    if len(one) < 2 or by_document.degrees_of_freedom < 1:
        return by_document
    parts = [(by_document.stderr**2, by_document.degrees_of_freedom)]
    parts += [(float((side.sum(1) / sizes.sum()).var(ddof=1)) / len(side), len(side) - 1) for side in (one, other)]
    variance = sum(part for part, _ in parts)
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts) if variance else math.inf
    return by_document._replace(stderr=math.sqrt(variance), degrees_of_freedom=max(1, freedom))


def of_accuracies(one: Array, other: Array) -> Difference:
    """Return the difference of two accuracies, from whether each question was right (Agresti and Min, 2005).

    Half a question is added to each of the four outcomes, so that a few disagreements do not look decisive.
    """
    count = len(one) + 2
    wins = (one & ~other).sum() + 0.5
    losses = (other & ~one).sum() + 0.5
    stderr = math.sqrt(wins + losses - (wins - losses) ** 2 / count) / count
    return Difference(float(one.mean() - other.mean()), float(wins - losses) / count, stderr, math.inf)


def sums_by_length(values: Array, lengths: Array) -> Array:
    """Return the sum of each of the consecutive stretches of these lengths."""
    return np.bincount(np.arange(len(lengths)).repeat(lengths), values, len(lengths))


def document_numbers(files: Array, lines: Array) -> Array:
    """Number the documents that some rows belong to, given the file and the line where each row's document starts."""
    return np.unique(np.stack([files, lines], axis=1), axis=0, return_inverse=True)[1].ravel()
