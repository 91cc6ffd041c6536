"""Batches for translation: sentence pairs of like length, under a budget of tokens. Each sample is a whole batch."""

from functools import lru_cache
from itertools import islice

import numpy as np

from ...storage.formats.dataset import MixturePhase, MixtureSource, PoolLimits, Shard
from ...storage.store import Store
from ..common import IGNORE_INDEX, SOURCE_PAD
from .batch import Array, Batch, Row, RowTable, TracedPiece, pad_rows
from .pools import PoolOrder, row_pools
from .sampler import samples_at


def collate(rows: list[Row], start_token: int, max_length: int | None = None) -> Batch:
    """Pad pairs into a batch. The decoder's input is the target shifted right, behind `start_token`."""
    targets = [row["tokens"][:max_length] for row in rows]
    source = pad_rows([row["source"][:max_length] for row in rows], SOURCE_PAD)
    tokens = pad_rows([[start_token, *target[:-1]] for target in targets], 0)
    lengths = np.array([len(target) for target in targets])
    return Batch(
        tokens,
        pad_rows(targets, IGNORE_INDEX),
        global_rows=len(rows),
        global_targets=int(lengths.sum()),
        by_row={"source": source},
        lengths=lengths,
        source_lengths=(source != SOURCE_PAD).sum(axis=1),
    )


def batch_boundaries(lengths: Array, max_tokens: int) -> list[int]:
    """Return where to cut the lengths, once sorted, into batches, from 0 to the end.

    Each batch is as large as fits `max_tokens` when padded, and holds at least one pair.
    """
    boundaries = [0]
    seen = 0
    counts = np.bincount(lengths)
    for length in np.flatnonzero(counts).tolist():
        max_rows = max(1, max_tokens // length)
        group_end = seen + int(counts[length])
        if seen - boundaries[-1] > max_rows:  # the open batch is too large to be padded to this length
            boundaries.append(seen)
        boundaries += range(boundaries[-1] + max_rows, group_end, max_rows)
        seen = group_end
    return [*boundaries, seen]


def count_batches(shards: list[Shard], limits: PoolLimits, store: Store, max_tokens: int) -> list[int]:
    """Return how many batches each pool of these pairs makes. It reads all their lengths, a pool at a time."""
    tables = (RowTable(pool, store) for pools in row_pools(shards, limits) for pool in pools)
    longer_sides = (np.maximum(table.lengths("source"), table.lengths()) for table in tables)
    return [len(batch_boundaries(lengths, max_tokens)) - 1 for lengths in longer_sides]


class LengthBuckets:
    """A pool's pairs, sorted by length and cut into batches.

    The seed decides among pairs of equal lengths. The cuts do not depend on it, so every epoch has as many batches.
    """

    def __init__(self, table: RowTable, max_tokens: int, seed: int) -> None:
        source_lengths = table.lengths("source")
        target_lengths = table.lengths()
        longer = np.maximum(source_lengths, target_lengths)
        # Ties on the longer side are sorted by the difference, up and down in turns, so that a batch that
        # spans two lengths stays alike on its shorter side too.
        difference = (target_lengths - source_lengths) * (longer % 2 * 2 - 1)
        self._table = table
        self._boundaries = batch_boundaries(longer, max_tokens)
        self._order = np.lexsort((np.random.RandomState(seed % 2**32).permutation(len(table)), difference, longer))

    def batch(self, index: int) -> list[Row]:
        return self._table.take(self._order[self._boundaries[index] : self._boundaries[index + 1]])


class _Pairs:
    """A source's batches, in training order. It keeps only the current pool open."""

    def __init__(self, source: MixtureSource, store: Store, seed: int, max_tokens: int) -> None:
        sets = row_pools(source.shards, source.pool_limits)
        self.pools = [pool for pool_set in sets for pool in pool_set]
        counts = iter(source.pool_batches or count_batches(source.shards, source.pool_limits, store, max_tokens))
        self.order = PoolOrder(source, [list(islice(counts, len(pool_set))) for pool_set in sets], seed)
        self._open = lru_cache(maxsize=1)(
            lambda pool, pool_seed: LengthBuckets(RowTable(self.pools[pool], store), max_tokens, pool_seed)
        )

    def batch(self, sample_number: int) -> list[Row]:
        position = self.order.find(sample_number)
        return self._open(position.pool, position.seed).batch(self.order.shuffled_index(position))


class TranslationDataset:
    """Takes each step's batch from the length buckets of one source, in a new order for each epoch."""

    def __init__(self, mixture: list[MixturePhase], store: Store, seed: int, max_tokens: int, start_token: int) -> None:
        self._mixture = mixture
        self._start_token = start_token
        sources = (source for phase in mixture for source in phase.sources)
        self.sources = {id(source): _Pairs(source, store, seed, max_tokens) for source in sources}

    def _rows(self, step: int) -> tuple[str, list[Row]]:
        """Return the name of the step's source, and its pairs."""
        (sample,) = samples_at(self._mixture, step)
        return sample.source.name, self.sources[id(sample.source)].batch(sample.number)

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        return collate(self._rows(step)[1], self._start_token).part(rank, world_size)

    def trace(self, step: int) -> list[list[TracedPiece]]:
        source, rows = self._rows(step)

        def piece(row: Row, column: str, is_target: bool) -> TracedPiece:
            return TracedPiece(source, row["file"], row["line"], row[column], [is_target] * len(row[column]))

        return [[piece(row, "source", False), piece(row, "tokens", True)] for row in rows]
