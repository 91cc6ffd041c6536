"""Ranking a sweep's settings by their runs' bits on each document, and saying how sure that is."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

from ...modeling.data.batch import Array
from ...recipes.fields import JsonDict
from ..evaluate import intervals

_CAUTION = 2
"""Halves the 5% that an interval may miss. With two or three seeds, Welch's misses more often than it should."""


class Scored(NamedTuple):
    """A setting, with its runs' bits (seeds, documents); or with why one of them has none."""

    setting: JsonDict
    bits: Array | None
    failure: str | None = None
    diverged: bool = False


class Ranked(TypedDict):
    """One setting's place. The numbers are None if a run of it has failed."""

    setting: JsonDict
    bits_per_byte: float | None
    """The mean over the seeds."""
    by_seed: list[float]
    difference: float | None
    """To the best setting. `low` and `high` are its 97.5% interval, which the best itself lacks."""
    low: float | None
    high: float | None
    diverged: bool
    failure: str | None


def rank(results: Sequence[Scored], sizes: Array) -> list[Ranked]:
    """Return the settings from the best to the worst. `sizes` has the bytes of each document."""
    scored = [(result, result.bits) for result in results if result.bits is not None]
    scored.sort(key=lambda pair: pair[1].sum(1).mean())
    ranking: list[Ranked] = []
    for result, bits in scored:
        difference = intervals.of_settings(bits, scored[0][1], sizes)
        low, high = difference.interval(_CAUTION) if ranking else (None, None)
        by_seed = bits.sum(1) / sizes.sum()
        entry = _entry(result)
        entry.update({"bits_per_byte": float(by_seed.mean()), "by_seed": by_seed.tolist()})
        entry.update({"difference": difference.value, "low": low, "high": high})
        ranking.append(entry)
    failed = sorted((result for result in results if result.bits is None), key=lambda result: result.diverged)
    return ranking + [_entry(result) for result in failed]


def _entry(result: Scored) -> Ranked:
    return Ranked(
        setting=result.setting,
        bits_per_byte=None,
        by_seed=[],
        difference=None,
        low=None,
        high=None,
        diverged=result.diverged,
        failure=result.failure,
    )


def rivals(ranking: Sequence[Ranked]) -> list[Ranked]:
    """Return the settings that the best one has not surely beaten.

    It must beat each by that one's interval. That needs no allowance for their number, nor for having picked the best:
    the claim fails if any one of them does (Hung and Fithian, 2019).
    """
    return [entry for entry in ranking[1:] if not entry["diverged"] and not (entry["low"] or 0) > 0]


def is_decisive(ranking: Sequence[Ranked]) -> bool:
    """One seed never decides, since nothing then shows how much two runs of one setting differ."""
    return len(ranking) > 1 and len(ranking[0]["by_seed"]) > 1 and not rivals(ranking)


def edge_warnings(ranking: Sequence[Ranked]) -> Iterator[str]:
    """Warn of each numeric key whose best value is the smallest or the largest that was tried."""
    for key, best in ranking[0]["setting"].items():
        values = {value for entry in ranking if type(value := entry["setting"][key]) in (int, float)}
        if len(values) > 1 and type(best) in (int, float) and best and best in (min(values), max(values)):
            end, further = ("smallest", "smaller") if best == min(values) else ("largest", "larger")
            yield f"The best {key}, {best:g}, is the {end} that was tried. A {further} one may be better still."
