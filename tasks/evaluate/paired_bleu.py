"""Whether two translations of the same sentences differ in BLEU and chrF: sacrebleu's paired test, and an interval."""

import logging
import math
from typing import Any

import numpy as np

from ...modeling.objectives.translation import scorers_for
from .intervals import Difference

_RESAMPLES = 1000


def paired_test(one: list[str], other: list[str], references: list[str]) -> dict[str, tuple[Difference, float]]:
    """Return, by metric, the difference of the scores and the p-value of approximate randomisation.

    sacrebleu gives no interval of a difference, so its statistics of each sentence are resampled here.
    """
    from sacrebleu.significance import PairedTest

    logging.getLogger("sacrebleu").setLevel(logging.ERROR)
    scorers = scorers_for(references)
    _, results = PairedTest([("one", one), ("other", other)], scorers, [references], test_type="ar")()
    p_values: list[Any] = [result[1] for name, result in results.items() if name != "System"]
    rng = np.random.default_rng(0)
    weights = rng.multinomial(len(references), np.full(len(references), 1 / len(references)), _RESAMPLES)
    weights = np.vstack([np.ones(len(references), np.int64), weights])  # the first row is the sample itself
    by_metric = {}
    for (name, scorer), tested in zip(scorers.items(), p_values, strict=True):
        totals = (
            weights @ np.array(scorer._extract_corpus_statistics(system, [references])) for system in (one, other)
        )
        scores = [[scorer._compute_score_from_stats(row.tolist()).score for row in statistics] for statistics in totals]
        value, *resampled = np.subtract(scores[0], scores[1]).tolist()
        stderr = float(np.std(resampled)) if len(references) > 1 else math.inf
        # sacrebleu counts only greater differences, so two equal systems would get the least p-value there is.
        by_metric[name] = Difference(value, value, stderr, len(references) - 1), float(tested.p_value) if value else 1.0
    return by_metric
