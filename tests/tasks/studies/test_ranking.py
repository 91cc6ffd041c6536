"""A sweep's statistics, on made-up scores."""

import numpy as np
import pytest
from scipy import stats

from lmkiln.storage.run.study import Ranked
from lmkiln.tasks.evaluate import intervals
from lmkiln.tasks.studies import sweep


def simulated(rng, levels, seeds, seed_spreads, documents=60, liking=0.02):
    """Each setting likes some documents better, each seed has its luck, and each run its own on each document."""
    sizes = rng.lognormal(7, 1, documents)
    hardness = rng.normal(0, 0.2, documents)
    results = []
    for number, (level, spread) in enumerate(zip(levels, seed_spreads, strict=True)):
        luck = rng.normal(0, spread, (seeds, 1)) + rng.normal(0, 0.02, (seeds, documents))
        results.append(({"x": number}, sizes * (level + hardness + rng.normal(0, liking, documents) + luck)))
    return sweep.rank(results, sizes)


@pytest.mark.parametrize(
    ("seeds", "spreads"),
    [(2, [0.02] * 2), (3, [0.02] * 2), (3, [0.03, 0.01]), (3, [0] * 2), (2, [0.02] * 6), (5, [0.01] * 4)],
)
def test_at_most_one_in_twenty_sweeps_without_a_difference_is_decisive(seeds, spreads):
    rng = np.random.default_rng(0)
    decisive = [sweep.is_decisive(simulated(rng, [2] * len(spreads), seeds, spreads)) for _ in range(1000)]
    assert np.mean(decisive) <= 0.05


def test_a_real_difference_is_decisive_but_never_with_one_seed():
    rng = np.random.default_rng(0)
    rankings = [simulated(rng, [2.1, 2, 2.1], 3, [0.01] * 3) for _ in range(100)]
    assert sum(sweep.is_decisive(own) and own[0].setting == {"x": 1} for own in rankings) >= 95
    assert not sweep.is_decisive(simulated(rng, [3, 2], 1, [0, 0]))


def test_where_only_the_seeds_vary_the_interval_is_welchs():
    one, other, sizes = np.array([2.0, 2.1, 2.3]), np.array([1.9, 1.95, 1.92]), np.arange(1, 41)
    interval = intervals.paired(np.outer(one, sizes), np.outer(other, sizes), sizes).interval()
    assert interval == pytest.approx(tuple(stats.ttest_ind(one, other, equal_var=False).confidence_interval()))


def test_a_setting_that_diverged_is_last_and_one_that_failed_leaves_the_sweep_open():
    sizes = np.ones(40)
    good, bad = (({"x": x}, np.outer([x, x + 0.001], sizes)) for x in (2, 3))
    diverged, failed = Ranked(setting={"x": 9}, failure="NaN", diverged=True), Ranked(setting={"x": 1}, failure="OOM")
    assert [own.setting["x"] for own in sweep.rank([bad, good], sizes, [diverged, failed])] == [2, 3, 1, 9]
    assert sweep.is_decisive(sweep.rank([bad, good], sizes, [diverged]))
    assert not sweep.is_decisive(sweep.rank([bad, good], sizes, [failed]))


@pytest.mark.parametrize(
    ("values", "said"),
    [([1, 2, 3], "smallest"), ([0.3, 0.1, 0.2], "largest"), ([2, 1, 3], ""), ([0, 1], ""), ([True, False], "")],
)
def test_a_best_value_at_the_edge_is_warned_of(values, said):
    warnings = list(sweep.edge_warnings([Ranked(setting={"x": value}) for value in values]))
    assert [said in warning for warning in warnings] == [True] * bool(said)
