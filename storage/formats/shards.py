"""Token shards: uncompressed Arrow IPC files with a document in each row, memory-mapped when read."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..store import StorageFault, Store
from .dataset import Shard

IntArray = NDArray[np.integer[Any]]

_FETCHED_TOGETHER = 32


class DamagedShard(StorageFault):
    """A shard is missing, or is no Arrow file any more. `folder` is the key of the cached output that holds it."""

    def __init__(self, message: str, folder: str = "") -> None:
        super().__init__(message)
        self.folder = folder


class ShardSlice(NamedTuple):
    """`size` tokens, or rows, from `start` in the shard with this key."""

    path: str
    start: int
    size: int


def token_list_type(vocab_size: int) -> pa.DataType:
    """Return the Arrow type of a column of token ids: 16 bits each where the vocabulary allows."""
    return pa.large_list(pa.uint16() if vocab_size <= 2**16 else pa.uint32())


def schema(vocab_size: int, task_columns: Mapping[str, pa.DataType] | None = None) -> pa.Schema:
    """Return a shard's schema: the tokens, where the document came from, and any columns that the task adds."""
    provenance = {"bytes": pa.uint32(), "hash": pa.uint64(), "file": pa.uint64(), "line": pa.uint64()}
    return pa.schema({"tokens": token_list_type(vocab_size), **provenance, **(task_columns or {})})


def lengths(table: pa.Table, column: str = "tokens") -> IntArray:
    """Return the number of tokens in each row, from the offsets alone."""
    return np.concatenate([np.empty(0, np.int64), *(np.diff(chunk.offsets) for chunk in table[column].chunks)])


def read(path: Path) -> pa.Table:
    """Memory-map a shard. The mapping outlives the file descriptor."""
    try:
        with pa.memory_map(str(path)) as mapped:
            return pa.ipc.open_file(mapped).read_all()
    except (pa.ArrowInvalid, OSError) as error:
        raise DamagedShard(f"the shard {path} cannot be read: {error}", "/".join(path.parent.parts[-3:])) from None


def read_each(keys: Sequence[str], store: Store) -> Iterator[pa.Table]:
    """Yield the shards one at a time, since there may be more than a process can map or a working copy hold."""
    for start in range(0, len(keys), _FETCHED_TOGETHER):
        together = keys[start : start + _FETCHED_TOGETHER]
        store.prefetch(together)
        yield from (read(store.fetch(key)) for key in together)


def hashes(shards: Sequence[Shard], store: Store) -> Iterator[IntArray]:
    """Yield the text hashes of each shard's rows."""
    return (table["hash"].to_numpy() for table in read_each([shard.path for shard in shards], store))


def among_hashes(wanted: IntArray, shards: Sequence[Shard], store: Store) -> NDArray[np.bool_]:
    """Return whether each text hash is that of a row of the shards."""
    from ..bucket.shards import among_hashes

    return among_hashes(wanted, shards, store)


def existing(shards: Sequence[Shard], store: Store) -> list[Shard]:
    """Return those that the store has."""
    folders = set(store.list("cache/pack"))
    return [shard for shard in shards if shard.path.rpartition("/")[0] in folders and store.exists(shard.path)]


def _overlaps(offsets: Sequence[int] | IntArray, start: int, count: int) -> Iterator[tuple[int, int, int]]:
    """Split `count` items from `start` among consecutive chunks, wrapping round at the end.

    `offsets` holds where each chunk starts, and then the total. Yields (chunk index, offset in it, count).
    """
    while count:
        start %= offsets[-1]
        index = bisect_right(offsets, start) - 1
        taken = min(count, int(offsets[index + 1]) - start)
        yield index, start - int(offsets[index]), taken
        start += taken
        count -= taken


class DocumentSpan(NamedTuple):
    """`length` tokens from `start` in the document at `row` of a record batch."""

    batch: pa.RecordBatch
    row: int
    start: int
    length: int


class TokenShard(Protocol):
    """A shard's tokens, by the `index` of the record batch."""

    @property
    def offsets(self) -> list[int]:
        """Where each record batch starts among the shard's tokens, and then their total."""

    def read(self, index: int, first: int, count: int) -> IntArray: ...

    def document_offsets(self, index: int) -> IntArray:
        """Return where each document starts among the record batch's tokens, and then their total."""


S = TypeVar("S", bound=TokenShard)


class _MappedShard:
    """A shard's record batches, each with its tokens as one flat array."""

    def __init__(self, path: Path) -> None:
        self.batches: list[pa.RecordBatch] = read(path).to_batches()
        self.tokens: list[IntArray] = [batch["tokens"].flatten().to_numpy() for batch in self.batches]
        self.offsets = [0, *accumulate(map(len, self.tokens))]

    def read(self, index: int, first: int, count: int) -> IntArray:
        return self.tokens[index][first : first + count]

    def document_offsets(self, index: int) -> IntArray:
        offsets: IntArray = self.batches[index]["tokens"].offsets.to_numpy()
        return offsets


class TokenStream:
    """Slices of shards as one circular sequence of tokens. Shards open on first use, and the latest stay open."""

    def __init__(self, slices: Sequence[ShardSlice], store: Store, max_open: int) -> None:
        self._slices = slices
        self._offsets = [0, *accumulate(part.size for part in slices)]
        self._open = lru_cache(maxsize=max_open)(lambda key: _MappedShard(store.fetch(key)))

    def _shard(self, key: str) -> TokenShard:
        return self._open(key)

    def _chunks(self, start: int, count: int, open_shard: Callable[[str], S]) -> Iterator[tuple[S, int, int, int]]:
        """Yield (shard, record batch index, offset, count) for each record batch that the range touches."""
        for index, offset, taken in _overlaps(self._offsets, start, count):
            part = self._slices[index]
            shard = open_shard(part.path)
            for chunk in _overlaps(shard.offsets, part.start + offset, taken):
                yield shard, *chunk

    def read(self, start: int, count: int) -> IntArray:
        """Return `count` tokens from position `start`."""
        return np.concatenate([shard.read(*chunk) for shard, *chunk in self._chunks(start, count, self._shard)])

    def document_lengths(self, start: int, count: int) -> list[int]:
        """Return the lengths of the `document_spans`."""
        return [
            length
            for shard, index, first, taken in self._chunks(start, count, self._shard)
            for _, _, length in _overlaps(shard.document_offsets(index), first, taken)
        ]

    def document_spans(self, start: int, count: int) -> list[DocumentSpan]:
        """Return the parts of documents that make up `read(start, count)`."""
        return [
            DocumentSpan(shard.batches[index], *span)
            for shard, index, first, taken in self._chunks(start, count, self._open)
            for span in _overlaps(shard.document_offsets(index), first, taken)
        ]
