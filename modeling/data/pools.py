"""The order in which a source is read: pool by pool, so that a batch costs the same in any size of corpus.

A pool is what is shuffled together. The shards are dealt into sets like cards, so each set has some from every stretch
of the corpus, however that is sorted. For windows, a set is one pool. For conversations and pairs, a rank holds an
index of a pool's rows, so a set is cut into several pools to keep that index small. Each epoch takes the sets in a new
order, and the pools within each set too. A small source is one pool.
"""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from ...storage.formats.dataset import MixtureSource, PoolLimits, Shard
from ...storage.formats.shards import ShardSlice
from ..common import ceil_div, derive_seed, even_slice
from .sampler import permute_index

LIMITS = PoolLimits(shards=128, rows=2**20)
"""The limits of a new run. Each run stores its own, so these may change."""

Pool = list[ShardSlice]


def _part(whole: ShardSlice, index: int, parts: int) -> ShardSlice:
    part = even_slice(whole.size, index, parts)
    return ShardSlice(whole.path, whole.start + part.start, part.stop - part.start)


def _deal(wholes: list[ShardSlice], limits: PoolLimits) -> list[Pool]:
    """Return sets of at most `limits.shards` slices. They depend on no seed, and are the same in each epoch."""
    if len(wholes) <= limits.shards:
        return [wholes]
    # A large shard goes into several sets, or its text would all be read in one stretch of the epoch.
    mean_size = ceil_div(sum(whole.size for whole in wholes), len(wholes))
    counts = [max(1, whole.size // mean_size) for whole in wholes]
    slices = [_part(whole, index, count) for whole, count in zip(wholes, counts, strict=True) for index in range(count)]
    sets: list[Pool] = [[] for _ in range(ceil_div(len(slices), limits.shards))]
    # Each round of dealing has its own order, in case the files come in a cycle, as of languages.
    keys = [derive_seed("deal", round_number) for round_number in range(limits.shards)]
    for number, shard_slice in enumerate(slices):
        round_number, index = divmod(number, len(sets))
        sets[permute_index(index, len(sets), keys[round_number])].append(shard_slice)
    return sets


def token_pools(shards: list[Shard], limits: PoolLimits) -> list[Pool]:
    """Return the pools of a source of windows, as slices of tokens."""
    return _deal([ShardSlice(shard.path, 0, shard.tokens) for shard in shards], limits)


def row_pools(shards: list[Shard], limits: PoolLimits) -> list[list[Pool]]:
    """Return the pools of a source of conversations or pairs, as slices of rows, for each set of shards."""
    sets = _deal([ShardSlice(shard.path, 0, shard.documents) for shard in shards], limits)
    return [_cut_into_pools(slices, limits) for slices in sets]


def _cut_into_pools(slices: list[ShardSlice], limits: PoolLimits) -> list[Pool]:
    """Cut a set into pools of about `limits.rows`. Each gets stripes from all along it, as it may be sorted."""
    rows = sum(whole.size for whole in slices)
    count = ceil_div(rows, limits.rows)
    if count == 1:
        return [slices]
    pools: list[Pool] = [[] for _ in range(count)]
    for number, whole in enumerate(slices):
        stripes = count * max(1, limits.shards * whole.size // rows)
        first_pool = number * count // len(slices)  # so a pool has the start of one shard and the end of another
        for index in range(stripes):
            if (stripe := _part(whole, index, stripes)).size:
                pools[(first_pool + index) % count].append(stripe)
    return pools


class PoolIndex(NamedTuple):
    """Where a sample falls: its pool, numbered across all sets, and its turn within that pool."""

    pool: int
    index_in_pool: int
    seed: int
    """The seed of the order within that pool, in that epoch."""


class PoolOrder:
    """Finds the pool of each sample of one source. `sizes` has the samples in each pool of each set."""

    def __init__(self, source: MixtureSource, sizes: list[list[int]], seed: int) -> None:
        self._name = source.name
        self._seed = seed
        self._set_starts = [0, *accumulate(map(len, sizes))]
        self.sizes = [size for set_sizes in sizes for size in set_sizes]
        self._epoch_size = sum(self.sizes)
        self._schedule = lru_cache(maxsize=2)(self._compute_schedule)

    def _shuffled(self, count: int, *seed_parts: int | str) -> list[int]:
        key = derive_seed(self._seed, self._name, *seed_parts)
        return [permute_index(index, count, key) for index in range(count)]

    def _compute_schedule(self, epoch: int) -> tuple[list[int], list[int]]:
        """Return the pools in this epoch's order, and the sample at which each starts."""
        starts = self._set_starts
        pools = [
            starts[number] + index
            for number in self._shuffled(len(starts) - 1, epoch, "sets")
            for index in self._shuffled(starts[number + 1] - starts[number], epoch, "set", number)
        ]
        return pools, [0, *accumulate(self.sizes[pool] for pool in pools)]

    def find(self, sample_number: int) -> PoolIndex:
        epoch, index = divmod(sample_number, self._epoch_size)
        if len(self.sizes) == 1:
            return PoolIndex(0, index, derive_seed(self._seed, self._name, epoch))
        pools, starts = self._schedule(epoch)
        turn = bisect_right(starts, index) - 1
        return PoolIndex(pools[turn], index - starts[turn], derive_seed(self._seed, self._name, epoch, pools[turn]))

    def pools_ahead(self, sample_number: int, stop: int) -> list[int]:
        """Return a sample's pool, and the next one too if it begins before sample `stop`."""
        position = self.find(sample_number)
        next_start = sample_number - position.index_in_pool + self.sizes[position.pool]
        return [position.pool, self.find(next_start).pool] if next_start < stop else [position.pool]

    def shuffled_index(self, position: PoolIndex) -> int:
        """Return which of its pool's items a sample is."""
        return permute_index(position.index_in_pool, self.sizes[position.pool], position.seed)
