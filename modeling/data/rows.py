"""Random access to shards that hold one example in each row."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from ...storage.formats import shards
from ...storage.store import Store
from .batch import Array
from .pools import Pool

Row = dict[str, Any]
"""A row of a shard, by column."""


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
