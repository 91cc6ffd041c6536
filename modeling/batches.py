"""Batches as a pure function of the data plan, the seed and the step. Steps count from 1.

Nothing here has state or a table of windows, so step 1,000,000 costs what step 1 does, on any number of ranks.
"""

import hashlib
import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..recipes.schema import Recipe
from ..storage.dataset import Dataset, Ingredient, Segment
from ..storage.shards import TokenStream

IGNORED = -100
"""A target that counts for nothing."""

_MASK = 2**64 - 1


@dataclass(frozen=True)
class Batch:
    """A rank's rows of a global batch."""

    tokens: NDArray[np.int64]
    targets: NDArray[np.int64]
    global_targets: int


class Window(NamedTuple):
    """A row of a batch: where it starts in which source's tokens."""

    source: str
    start: int


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def share(count: int, index: int, parts: int) -> slice:
    """One of `parts` nearly equal runs of `count` items."""
    return slice(count * index // parts, count * (index + 1) // parts)


def shuffled(index: int, size: int, key: int) -> int:
    """Where a permutation of `range(size)` sends `index`: a Feistel network, applied until it lands in range."""
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    half = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & half
        for turn in range(6):
            mixed = ((right ^ key) + turn * 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9 & _MASK
            mixed = (mixed ^ mixed >> 29) * 0x94D049BB133111EB & _MASK
            left, right = right, left ^ (mixed >> 32 & half)
        index = left << bits | right
        if index < size:
            return index


def apportion(rows: int, weights: list[float]) -> list[int]:
    """How many of the first `rows` rows each source gives. No count ever falls as `rows` grows."""
    counts = []
    remaining = sum(map(Fraction, weights))
    for weight in map(Fraction, weights):
        counts.append(math.floor(rows * weight / remaining + Fraction(1, 2)))
        rows, remaining = rows - counts[-1], remaining - weight
    return counts


def first_segment(recipe: Recipe, dataset: Dataset) -> Segment:
    sources = []
    for source in recipe.data.sources:
        train = dataset.sources[source.name].train
        weight = source.weight or train.tokens * source.repeat
        sources.append(Ingredient(name=source.name, weight=weight, shards=train.shards))
    return Segment(first_step=1, batch_size=recipe.train.batch_size, sources=sources)


def total_steps(recipe: Recipe, dataset: Dataset) -> int:
    train = recipe.train
    epoch = sum(dataset.sources[source.name].train.tokens * source.repeat for source in recipe.data.sources)
    tokens = train.tokens or (train.epochs or 1) * epoch
    return train.steps or math.ceil(tokens / (train.batch_size * recipe.model.context))


def passes(recipe: Recipe, dataset: Dataset) -> dict[str, float]:
    """How many times the run will read each source."""
    sources = first_segment(recipe, dataset).sources
    rows = apportion(total_steps(recipe, dataset) * recipe.train.batch_size, [s.weight for s in sources])
    return {
        source.name: count * recipe.model.context / dataset.sources[source.name].train.tokens
        for source, count in zip(sources, rows, strict=True)
    }


class Windows:
    """Cuts each source into windows of one context, shuffled anew for each pass over it.

    A window's last target is the next window's first token, and the last window runs on into the source's start.
    So one pass makes every token a target.
    """

    def __init__(self, plan: list[Segment], root: Path, seed: int, context: int) -> None:
        self._plan, self._seed, self._context = plan, seed, context
        self._streams = {
            (segment.first_step, source.name): TokenStream(
                [root / shard.path for shard in source.shards], [shard.tokens for shard in source.shards]
            )
            for segment in plan
            for source in segment.sources
        }

    def _segment(self, step: int) -> Segment:
        return next(segment for segment in reversed(self._plan) if segment.first_step <= step)

    def at(self, step: int) -> list[Window]:
        """The global batch."""
        segment = self._segment(step)
        weights = [source.weight for source in segment.sources]
        rows = (step - segment.first_step) * segment.batch_size
        before, after = apportion(rows, weights), apportion(rows + segment.batch_size, weights)
        windows = []
        for source, first, last in zip(segment.sources, before, after, strict=True):
            size = -(-len(self._streams[segment.first_step, source.name]) // self._context)
            for drawn in range(source.position + first, source.position + last):
                epoch, index = divmod(drawn, size)
                place = shuffled(index, size, derive_seed(self._seed, source.name, epoch))
                windows.append(Window(source.name, place * self._context))
        return windows

    def batch(self, step: int, rank: int = 0, ranks: int = 1) -> Batch:
        windows = self.at(step)
        first_step = self._segment(step).first_step
        mine = windows[share(len(windows), rank, ranks)]
        rows = np.empty((len(mine), self._context + 1), dtype=np.int64)
        for row, (source, start) in zip(rows, mine, strict=True):
            row[:] = self._streams[first_step, source].read(start, self._context + 1)
        return Batch(rows[:, :-1], rows[:, 1:], len(windows) * self._context)
