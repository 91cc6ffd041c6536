"""Batches for instruction tuning: one conversation in each row, grouped by length to save padding."""

from functools import lru_cache

import numpy as np

from ...storage.formats.dataset import MixturePhase, MixtureSource
from ...storage.store import Store
from ..common import IGNORE_INDEX
from .batch import Array, Batch, TracedPiece, pad_rows
from .pools import PoolOrder, row_pools
from .rows import Row, RowTable
from .sampler import SampleIndex, samples_at

_BATCHES_SORTED_TOGETHER = 32


def collate(rows: list[Row]) -> Batch:
    """Pad conversations into a batch whose targets are the tokens in each row's `spans`.

    The shortest rows come first, so that each micro-batch can shed its padding. The padding is on the right,
    where a causal model needs no mask for it.
    """
    rows = sorted(rows, key=lambda row: len(row["tokens"]))
    tokens = pad_rows([row["tokens"] for row in rows], 0)
    targets = np.full_like(tokens, IGNORE_INDEX)
    for index, row in enumerate(rows):
        for start, stop in zip(row["spans"][::2], row["spans"][1::2], strict=True):
            targets[index, start:stop] = tokens[index, start:stop]
    lengths = np.array([len(row["tokens"]) - 1 for row in rows])
    return Batch(tokens[:, :-1], targets[:, 1:], len(rows), int((targets != IGNORE_INDEX).sum()), lengths=lengths)


class _Conversations:
    """A source's rows in their order. It holds the pool that is being read, and the one before."""

    def __init__(self, source: MixtureSource, store: Store, seed: int, batch_size: int) -> None:
        sets = row_pools(source.shards, source.pool_limits)
        self._store = store
        self._batch_size = batch_size
        self.pools = [pool for pools in sets for pool in pools]
        self.order = PoolOrder(source, [[sum(part.size for part in pool) for pool in pools] for pools in sets], seed)
        self._open = lru_cache(maxsize=2)(self._open_pool)

    def _open_pool(self, pool: int, seed: int, first_sample: int) -> tuple[RowTable, Array]:
        """Return the rows, and their order: shuffled, sorted by length in stretches, and shuffled again by batch."""
        table = RowTable(self.pools[pool], self._store)
        lengths = table.lengths()
        batch_size = self._batch_size
        rng = np.random.RandomState(seed % 2**32)  # its stream never changes
        order = rng.permutation(len(lengths))
        # A view of the whole batches. The rows before it fill the last batch of the previous pool.
        batched = order[-first_sample % batch_size :]
        batched = batched[: len(batched) - len(batched) % batch_size]
        stretches = np.arange(len(batched)) // (_BATCHES_SORTED_TOGETHER * batch_size)
        by_length = batched[np.lexsort((lengths[batched], stretches))]
        batched[:] = rng.permutation(by_length.reshape(-1, batch_size)).ravel()
        return table, order

    def row(self, sample_number: int) -> Row:
        found = self.order.find(sample_number)
        table, order = self._open(found.pool, found.seed, sample_number - found.index_in_pool)
        return table.take([order[found.index_in_pool]])[0]


class ChatDataset:
    """Shuffles each pool of each source for each epoch, and then groups conversations of like length into batches."""

    def __init__(self, mixture: list[MixturePhase], store: Store, seed: int) -> None:
        self._mixture = mixture
        sources = (source for phase in mixture for source in phase.sources)
        self.sources = {id(source): _Conversations(source, store, seed, mixture[0].batch_size) for source in sources}

    def _row(self, sample: SampleIndex) -> Row:
        return self.sources[id(sample.source)].row(sample.number)

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        return collate([self._row(sample) for sample in samples_at(self._mixture, step)]).for_rank(rank, world_size)

    def trace(self, step: int) -> list[list[TracedPiece]]:
        pieces = []
        for sample in samples_at(self._mixture, step):
            row = self._row(sample)
            loss_mask = [False, *(collate([row]).targets[0] != IGNORE_INDEX).tolist()]
            pieces.append(TracedPiece(sample.source.name, row["file"], row["line"], row["tokens"], loss_mask))
        return [[piece] for piece in sorted(pieces, key=lambda piece: len(piece.tokens))]
