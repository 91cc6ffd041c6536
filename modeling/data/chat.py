"""Batches for instruction tuning: one conversation in each row, grouped by length to save padding."""

from functools import lru_cache

import numpy as np

from ...storage.formats.dataset import MixturePhase, MixtureSource
from ...storage.store import Store
from ..common import IGNORE_INDEX
from .batch import Array, Batch, Row, RowTable, TracedPiece, pad_rows
from .pools import PoolOrder, row_pools
from .sampler import samples_at

_BATCHES_SORTED_TOGETHER = 32


def targets_of(tokens: list[int], spans: list[int]) -> Array:
    """Return the next token at each position but the last, (T - 1,), or IGNORE_INDEX outside the spans."""
    targets = np.full(len(tokens), IGNORE_INDEX)
    for start, stop in zip(spans[::2], spans[1::2], strict=True):
        targets[start:stop] = tokens[start:stop]
    return targets[1:]


def collate(rows: list[Row]) -> Batch:
    """Pad conversations into a batch whose targets are the tokens in each row's `spans`.

    The shortest rows come first, so that each micro-batch can shed its padding. The padding is on the right,
    where a causal model needs no mask for it.
    """
    rows = sorted(rows, key=lambda row: len(row["tokens"]))
    tokens = pad_rows([row["tokens"] for row in rows], 0)
    targets = pad_rows([targets_of(row["tokens"], row["spans"]) for row in rows], IGNORE_INDEX)
    lengths = np.array([len(row["tokens"]) - 1 for row in rows])
    return Batch(tokens[:, :-1], targets, len(rows), int((targets != IGNORE_INDEX).sum()), lengths=lengths)


class _Conversations:
    """A source's rows, in training order. It keeps two pools open, since a batch may span both."""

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
        position = self.order.find(sample_number)
        table, order = self._open(position.pool, position.seed, sample_number - position.index_in_pool)
        return table.take([order[position.index_in_pool]])[0]


class ChatDataset:
    """Shuffles each pool of each source for each epoch, and then groups conversations of like length into batches."""

    def __init__(self, mixture: list[MixturePhase], store: Store, seed: int) -> None:
        self._mixture = mixture
        sources = (source for phase in mixture for source in phase.sources)
        self.sources = {id(source): _Conversations(source, store, seed, mixture[0].batch_size) for source in sources}

    def rows(self, step: int) -> list[tuple[str, Row]]:
        """Return the rows of a step's global batch, each with its source's name."""
        samples = samples_at(self._mixture, step)
        return [(sample.source.name, self.sources[id(sample.source)].row(sample.number)) for sample in samples]

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        return collate([row for _, row in self.rows(step)]).part(rank, world_size)

    def trace(self, step: int) -> list[list[TracedPiece]]:
        pieces = (traced(source, row, row["tokens"], row["spans"]) for source, row in self.rows(step))
        return [[piece] for piece in sorted(pieces, key=lambda piece: len(piece.tokens))]


def traced(source: str, row: Row, tokens: list[int], spans: list[int]) -> TracedPiece:
    """Describe the conversation with these tokens and spans, which is stored in `row`."""
    loss_mask = [False, *(targets_of(tokens, spans) != IGNORE_INDEX).tolist()]
    return TracedPiece(source, row["file"], row["line"], tokens, loss_mask)
