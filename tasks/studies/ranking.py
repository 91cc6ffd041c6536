"""Ranking a sweep's settings by their runs' bits on each document, and saying how sure that is."""

from collections.abc import Iterator, Sequence

from ...modeling.data.batch import Array
from ...recipes.fields import JsonDict
from ...storage.run.study import Ranked
from ..evaluate import intervals
from ..tracking.charts import describe

_LEVEL = 0.975  # with 2 or 3 seeds, Welch's 95% interval is too narrow


def rank(scored: Sequence[tuple[JsonDict, Array]], sizes: Array, failed: Sequence[Ranked] = ()) -> list[Ranked]:
    """Return the settings from the best to the worst, then those that failed, and last those that diverged.

    Each scored setting comes with its runs' bits, (seeds, documents). `sizes` has the bytes of each document.
    """
    scored = sorted(scored, key=lambda pair: pair[1].sum(1).mean())
    ranking: list[Ranked] = []
    for setting, bits in scored:
        difference = intervals.paired(bits, scored[0][1], sizes)
        by_seed = bits.sum(1) / sizes.sum()
        entry = Ranked(
            setting=setting, bits_per_byte=by_seed.mean(), by_seed=by_seed.tolist(), difference=difference.value
        )
        if ranking:
            entry.low, entry.high = difference.interval(_LEVEL)
        ranking.append(entry)
    return ranking + sorted(failed, key=lambda entry: entry.diverged)


def rivals(ranking: Sequence[Ranked]) -> list[Ranked]:
    """Return the settings that the best one has not surely beaten.

    The intervals need no correction for their number, nor for having picked the best, since the best is decisive only
    if every one of them is above zero (Hung and Fithian, 2019).
    """
    return [entry for entry in ranking[1:] if not entry.diverged and intervals.sign_of(entry.low, entry.high) < 1]


def is_decisive(ranking: Sequence[Ranked]) -> bool:
    """One seed never decides, since nothing then shows how much two runs of one setting differ."""
    return len(ranking) > 1 and len(ranking[0].by_seed) > 1 and not rivals(ranking)


def verdict(ranking: Sequence[Ranked]) -> str:
    best = describe(ranking[0].setting)
    if len(ranking) == 1:
        return f"{best} is the only setting"
    if is_decisive(ranking):
        return f"{best} is decisively the best"
    if len(ranking[0].by_seed) == 1:
        return (
            f"{best} is ahead, but one seed cannot be decisive: the intervals cover only the choice of documents. "
            "--seeds 3 adds the runs that would tell"
        )
    close = [describe(rival.setting) for rival in rivals(ranking) if not rival.failure]
    if not close:
        return f"not decisive: {best} is ahead, but some runs failed. The same command tries them again"
    shown = close if len(close) <= 3 else [*close[:3], "and more"]
    return f"not decisive: {best} is ahead, but cannot be told from {'; '.join(shown)}"


def edge_warnings(ranking: Sequence[Ranked]) -> Iterator[str]:
    """Warn of each numeric key whose best value is the smallest or the largest that was tried."""
    for key, best in ranking[0].setting.items():
        values = {value for entry in ranking if type(value := entry.setting[key]) in (int, float)}
        if len(values) > 1 and type(best) in (int, float) and best and best in (min(values), max(values)):
            end, further = ("smallest", "smaller") if best == min(values) else ("largest", "larger")
            yield f"The best {key}, {best:g}, is the {end} that was tried. A {further} one may be better still."
