"""Shards: uncompressed Arrow IPC files with a document in each row, memory-mapped when read."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Tokens = NDArray[np.integer[Any]]


def schema(vocab_size: int) -> pa.Schema:
    token = pa.uint16() if vocab_size <= 2**16 else pa.uint32()
    return pa.schema(
        {
            "tokens": pa.large_list(token),
            "bytes": pa.uint32(),
            "hash": pa.uint64(),
            "file": pa.uint64(),
            "line": pa.uint64(),
        }
    )


def read(path: Path) -> pa.Table:
    """The shard, without a copy. The mapping outlives the file descriptor."""
    with pa.memory_map(str(path)) as mapped:
        return pa.ipc.open_file(mapped).read_all()


class _Joined:
    """Runs of tokens that read as one."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._starts = [0, *accumulate(lengths)]

    def __len__(self) -> int:
        return self._starts[-1]

    def _part(self, index: int, start: int, stop: int) -> Tokens:
        raise NotImplementedError

    def read(self, start: int, count: int) -> Tokens:
        """`count` tokens from `start`, going on from the beginning when the end is reached."""
        pieces = []
        while count:
            start %= len(self)
            index = bisect_right(self._starts, start) - 1
            taken = min(count, self._starts[index + 1] - start)
            offset = start - self._starts[index]
            pieces.append(self._part(index, offset, offset + taken))
            start, count = start + taken, count - taken
        return np.concatenate(pieces)


class _Shard(_Joined):
    def __init__(self, path: Path) -> None:
        self._batches: list[Tokens] = [chunk.flatten().to_numpy() for chunk in read(path)["tokens"].chunks]
        super().__init__([len(batch) for batch in self._batches])

    def _part(self, index: int, start: int, stop: int) -> Tokens:
        return self._batches[index][start:stop]


class TokenStream(_Joined):
    """All tokens of some shards, as a ring. Shards open on first use, so their number costs nothing at start-up."""

    def __init__(self, paths: Sequence[Path], lengths: Sequence[int]) -> None:
        super().__init__(lengths)
        self._paths = paths
        self._open = lru_cache(maxsize=4096)(_Shard)  # the kernel allows a process about 65,000 mappings

    def _part(self, index: int, start: int, stop: int) -> Tokens:
        return self._open(self._paths[index]).read(start, stop - start)
