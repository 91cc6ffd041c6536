"""The paired intervals, on simulated pairs and against SciPy."""

import numpy as np
import pytest
from scipy import stats

from lmkiln.modeling.objectives.translation import bleu_chrf
from lmkiln.tasks.evaluate import intervals
from lmkiln.tasks.evaluate.evaluate import unigram_bits
from support import prose

TRIALS = 2000


@pytest.mark.parametrize(("documents", "spread"), [(30, 0.5), (100, 1.0), (1000, 1.5)])
def test_with_no_true_difference_in_bits_95_in_100_intervals_cover_zero(documents, spread):
    """Lengths are log-normal. A document's difference has a part for each byte, and one for the whole."""
    rng = np.random.default_rng(documents)
    covered = 0
    for _ in range(TRIALS):
        sizes = rng.lognormal(7, spread, documents).round()
        shared = sizes * rng.normal(1.5, 0.3, documents)
        one, other = shared + rng.normal(size=(2, documents)) * np.sqrt(sizes + (0.02 * sizes) ** 2)
        covered += intervals.paired(one, other, sizes).sign() == 0
    assert 0.93 <= covered / TRIALS <= 0.97


@pytest.mark.parametrize(("questions", "disagreeing"), [(100, 0.3), (500, 0.1), (5000, 0.02)])
def test_and_so_do_those_of_accuracies(questions, disagreeing):
    rng = np.random.default_rng(questions)
    covered = 0
    for _ in range(TRIALS):
        one = rng.random(questions) < 0.5
        covered += intervals.paired_accuracies(one, one ^ (rng.random(questions) < disagreeing)).sign() == 0
    assert 0.93 <= covered / TRIALS <= 0.97


def test_documents_of_one_size_get_the_paired_t_interval():
    one, other = np.random.default_rng(0).normal(size=(2, 12))
    expected = stats.ttest_rel(one, other).confidence_interval()
    assert intervals.paired(one, other, np.ones(12)).interval() == pytest.approx(expected)


def test_too_little_is_never_decisive():
    assert intervals.paired(np.array([9.0]), np.array([1.0]), np.array([5])).interval() == (None, None)
    assert intervals.paired_accuracies(np.arange(500) < 4, np.zeros(500, bool)).sign() == 0
    assert intervals.paired(np.arange(9.0), np.arange(9.0), np.ones(9)).sign() == 0


def test_the_unigram_model_pays_for_each_token_by_the_counts_before_it():
    tokens = np.random.default_rng(0).integers(5, size=60)
    chances = [((tokens[:n] == token).sum() + 0.5) / (n + 7 / 2) for n, token in enumerate(tokens)]
    assert unigram_bits(tokens, 7) == pytest.approx(-np.log2(chances).sum())


def test_translations_are_told_apart_by_sacrebleus_test():
    from sacrebleu import corpus_bleu

    references = prose(60, sentences=1)
    good, bad = ([" ".join(text.split()[:-lost]) for text in references] for lost in (1, 4))
    better, worse = bleu_chrf(good, references), bleu_chrf(bad, references)
    difference = intervals.paired_translations(better, worse)["bleu"]
    expected = corpus_bleu(good, [references]).score - corpus_bleu(bad, [references]).score
    assert (difference.value, difference.sign(), difference.p_value < 0.001) == (pytest.approx(expected), 1, True)
    assert [(own.sign(), own.p_value) for own in intervals.paired_translations(better, better).values()] == [(0, 1)] * 2
