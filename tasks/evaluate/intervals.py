"""Paired 95% intervals: whether two models differ on the same documents, questions or sentences."""

import logging
import math
from typing import Any, NamedTuple

import numpy as np
from sacrebleu.significance import PairedTest
from scipy.special import stdtrit

from ...modeling.data.batch import Array
from ...modeling.objectives.translation import scorers_for
from ...storage.run.translations import ScoredTranslations

LEVEL = 0.95
_MIN_DOCUMENTS = 30
_RESAMPLES = 1000


def too_few_documents(numbers: Array) -> bool:
    """Whether stretches of a text must be paired in place of its documents, whose `numbers` count from 0."""
    return bool(numbers.max() + 1 < _MIN_DOCUMENTS)


def sign_of(low: float | None, high: float | None) -> int:
    """Return 1 if the interval is above zero, -1 if it is below, and else 0."""
    return 0 if low is None or high is None else (low > 0) - (high < 0)


class Difference(NamedTuple):
    """An estimated difference, with its standard error around `centre`."""

    value: float
    centre: float
    stderr: float
    degrees_of_freedom: float
    p_value: float | None = None
    """That of a further test, which the difference must pass too."""

    def interval(self, level: float = LEVEL) -> tuple[float, float] | tuple[None, None]:
        """Return the bounds, if there is more than one pair."""
        if self.degrees_of_freedom < 1:
            return None, None
        margin = self.stderr * float(stdtrit(self.degrees_of_freedom, (1 + level) / 2))
        return self.centre - margin, self.centre + margin

    def sign(self, comparisons: int = 1) -> int:
        """Return 1 if the difference is surely positive, -1 if it is surely negative, and else 0.

        Among so many `comparisons`, all the signs hold at once (Bonferroni).
        """
        risk = (1 - LEVEL) / comparisons
        return sign_of(*self.interval(1 - risk)) if self.p_value is None or self.p_value < risk else 0


def paired(a: Array, b: Array, sizes: Array) -> Difference:
    """Return `a.sum() / sizes.sum()` less the same of `b`, as for the bits and the bytes of documents.

    `a` and `b` are (documents,), or (seeds, documents) for the means of several runs. The documents' variance is the
    jackknife's. A few long documents can make up most of the text, so the degrees of freedom are those of as many equal
    ones as would weigh the same (Kish). Several seeds add each side's variance, with Welch's degrees of freedom.
    """
    a, b = np.atleast_2d(a, b)
    differences = a.mean(0) - b.mean(0)
    value = float(differences.sum() / sizes.sum())
    if np.count_nonzero(sizes) < 2:
        return Difference(value, value, math.inf, 0)
    leaving_one_out = (differences.sum() - differences) / (sizes.sum() - sizes)
    variance = (len(sizes) - 1) * float(leaving_one_out.var())
    freedom = max(1, float(sizes.sum()) ** 2 / float(np.square(sizes, dtype=float).sum()) - 1)
    if len(a) > 1:
        parts = [(variance, freedom)]
        parts += [(float((side.sum(1) / sizes.sum()).var(ddof=1)) / len(side), len(side) - 1) for side in (a, b)]
        variance = sum(part for part, _ in parts)
        freedom = max(1, variance**2 / sum(part**2 / degrees for part, degrees in parts)) if variance else math.inf
    return Difference(value, value, math.sqrt(variance), freedom)


def paired_accuracies(a: Array, b: Array) -> Difference:
    """Return the difference of two accuracies, from whether each question was right (Agresti and Min, 2005).

    Half a question is added to each of the four outcomes, so that a few disagreements do not look decisive.
    """
    count = len(a) + 2
    wins = (a & ~b).sum() + 0.5
    losses = (b & ~a).sum() + 0.5
    stderr = math.sqrt(wins + losses - (wins - losses) ** 2 / count) / count
    return Difference(float(a.mean() - b.mean()), float(wins - losses) / count, stderr, math.inf)


def paired_translations(a: ScoredTranslations, b: ScoredTranslations) -> dict[str, Difference]:
    """Return the differences in BLEU and chrF, with the p-values of sacrebleu's approximate randomisation.

    sacrebleu gives no interval of a difference, so its statistics of each sentence are resampled here.
    """
    logging.getLogger("sacrebleu").setLevel(logging.ERROR)
    count = len(a.references)
    scorers = scorers_for(a.references)
    _, results = PairedTest([("a", a.translations), ("b", b.translations)], scorers, [a.references], test_type="ar")()
    tests: list[Any] = [result[1] for name, result in results.items() if name != "System"]
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)

    def resampled_scores(scorer: Any, side: ScoredTranslations) -> Array:
        totals = weights @ np.array(scorer._extract_corpus_statistics(side.translations, [side.references]))
        return np.array([scorer._compute_score_from_stats(row.tolist()).score for row in totals])

    differences = {}
    for (name, scorer), test in zip(scorers.items(), tests, strict=True):
        value = a.scores[name] - b.scores[name]
        stderr = float(np.std(resampled_scores(scorer, a) - resampled_scores(scorer, b)))
        # sacrebleu counts only greater differences, so two equal systems would get the least p-value there is.
        differences[name] = Difference(value, value, stderr, count - 1, float(test.p_value) if value else 1.0)
    return differences
