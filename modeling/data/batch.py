"""A batch on the host, and what the datasets that make batches have in common."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ...storage.formats import shards
from ...storage.store import Store
from ..common import IGNORE_INDEX, ceil_div, even_slice
from .pools import Pool, PoolOrder

Array = NDArray[Any]
Row = dict[str, Any]
"""A row of a shard, by column."""


@dataclass(frozen=True)
class Batch:
    """A global batch, or one rank's rows of it."""

    tokens: Array
    """The model's input, (B, T)."""
    targets: Array
    """The next token at each position, (B, T), or IGNORE_INDEX."""
    global_rows: int
    global_targets: int
    """The number of targets on all ranks, by which the loss is divided."""
    by_token: dict[str, Array] = field(default_factory=dict)
    """Further inputs with a value for each of the tokens, (B, T). They are cut wherever the tokens are."""
    row_length: int | None = None
    """During length warm-up: the loader cuts the rows into pieces of this length."""
    lengths: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """For measuring speed: the number of input tokens in each row of the global batch, without padding."""
    source_lengths: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """The same for the source sentences, if the batch has any."""
    by_row: dict[str, Array] = field(default_factory=dict)
    """Further inputs that belong to a row as a whole: (B,), or a sequence of its own, (B, S). They are never cut."""

    def inputs(self) -> dict[str, Array]:
        return {"tokens": self.tokens, "targets": self.targets, **self.by_token, **self.by_row}

    def _mapped(self, of_tokens: Callable[[Array], Array], of_rows: Callable[[Array], Array]) -> Self:
        """Return the batch with one function applied to each input by token, and the other to each input by row."""
        return replace(
            self,
            tokens=of_tokens(self.tokens),
            targets=of_tokens(self.targets),
            by_token={name: of_tokens(array) for name, array in self.by_token.items()},
            by_row={name: of_rows(array) for name, array in self.by_row.items()},
        )

    def part(self, index: int, count: int) -> Self:
        """Cut the rows into `count` nearly equal parts, as for ranks or micro-batches, and return one."""
        take_rows = itemgetter(even_slice(len(self.tokens), index, count))
        return self._mapped(take_rows, take_rows)

    def trimmed(self) -> Self:
        """Return the batch without the positions after its last target."""
        length = 1 + np.flatnonzero((self.targets != IGNORE_INDEX).any(0)).max(initial=0)
        return self._mapped(lambda array: array[:, :length], lambda array: array)

    def in_pieces(self, length: int) -> Self:
        """Cut each row into rows of `length`. The last piece of a row is padded, and the padding has no targets."""
        pieces = ceil_div(self.tokens.shape[1], length)

        def cut(array: Array, padding: int = 0) -> Array:
            return np.pad(array, ((0, 0), (0, -array.shape[1] % length)), constant_values=padding).reshape(-1, length)

        batch = self._mapped(cut, lambda array: array.repeat(pieces, axis=0))
        return replace(batch, targets=cut(self.targets, IGNORE_INDEX), global_rows=self.global_rows * pieces)

    def of_ones(self, rows: int, length: int) -> Self:
        """Return a placeholder of this size, which has the same inputs with every value 1."""

        def ones(array: Array) -> Array:
            return np.ones((rows, length)[: array.ndim], array.dtype)

        return replace(self._mapped(ones, ones), global_rows=rows, row_length=None)


class TracedPiece(NamedTuple):
    """The tokens that one document gave to a row of a batch, and where that document came from."""

    source: str
    file: int
    line: int
    tokens: list[int]
    loss_mask: list[bool]
    """For each token, whether it is a target."""


class PooledSource(Protocol):
    """A source's pools, and the order in which they are read."""

    pools: list[Pool]
    order: PoolOrder


class BatchDataset(Protocol):
    """A run's batches, as a pure function of the step. Steps count from 1."""

    @property
    def sources(self) -> Mapping[int, PooledSource]:
        """The sources, each under the `id` of its MixtureSource."""

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        """Return one rank's rows of the step's global batch."""

    def trace(self, step: int) -> list[list[TracedPiece]]:
        """Return the pieces that make up each row of the step's global batch."""


class RowTable:
    """The rows of a pool, memory-mapped, and numbered from 0 across its shards."""

    def __init__(self, pool: Pool, store: Store) -> None:
        keys = list({part.path for part in pool})
        wholes = dict(zip(keys, shards.read_each(keys, store), strict=True))
        self._tables = [wholes[part.path].slice(part.start, part.size) for part in pool]
        self._batches = [batch for table in self._tables for batch in table.to_batches()]
        self._offsets = [0, *accumulate(map(len, self._batches))]

    def __len__(self) -> int:
        return self._offsets[-1]

    def lengths(self, column: str = "tokens") -> Array:
        """Return the number of tokens in each row."""
        return np.concatenate([shards.lengths(table, column) for table in self._tables])

    def take(self, indexes: Iterable[int]) -> list[Row]:
        rows = []
        for index in indexes:
            batch = bisect_right(self._offsets, index) - 1
            rows += self._batches[batch].slice(index - self._offsets[batch], 1).to_pylist()
        return rows


def pad_rows(rows: Sequence[Sequence[int] | Array], padding: int) -> Array:
    """Stack rows of different lengths into (B, longest), padded on the right."""
    array = np.full((len(rows), max(map(len, rows))), padding, np.int64)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array
