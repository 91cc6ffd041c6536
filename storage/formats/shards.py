"""Token shards: uncompressed Arrow IPC files with a document in each row, memory-mapped when read.

A shard that is not on this machine yet can be read in ranges of bytes, so that nobody waits for its download.
"""

import mmap
import struct
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from ..store import StorageFault, Store
from ..threads import in_parallel
from .dataset import Shard, Split

IntArray = NDArray[np.integer[Any]]

_FETCHED_TOGETHER = 32
_TAIL_BYTES = 2048  # enough for the footer of some dozens of record batches
_TRAILER_BYTES = 10  # the footer's length, and `ARROW1`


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


def lowest_hashes(hashes: IntArray, sizes: IntArray, budget: int) -> IntArray:
    """Return the indexes of a fair sample of documents: as many as fit the budget, and at least one."""
    order = hashes.argsort(kind="stable")
    return order[: max(1, int((sizes[order].cumsum() <= budget).sum()))]


def select_rows(split: Split, store: Store, max_tokens: int) -> pa.Table:
    """Return a sample of the split's rows, in the shards' order."""
    keys = [shard.path for shard in split.shards]
    sizes = []
    hashes = []
    for table in read_each(keys, store):
        sizes.append(lengths(table))
        hashes.append(np.array(table["hash"].to_numpy()))
    is_selected = np.zeros(sum(map(len, hashes)), bool)
    is_selected[lowest_hashes(np.concatenate(hashes), np.concatenate(sizes), max_tokens)] = True
    by_shard = np.split(is_selected, np.cumsum([len(part) for part in hashes])[:-1])
    masks = [(key, mask) for key, mask in zip(keys, by_shard, strict=True) if mask.any()]
    tables = read_each([key for key, _ in masks], store)
    return pa.concat_tables(table.filter(mask) for table, (_, mask) in zip(tables, masks, strict=True)).combine_chunks()


def hashes(shards: Sequence[Shard], store: Store) -> Iterator[IntArray]:
    """Yield the text hashes of each shard's rows. No shard's tokens are downloaded."""

    def hashes_of(shard: Shard) -> IntArray:
        if not store.has_copy(shard.path):
            return RangedShard(store, shard.path).hashes()
        return np.asarray(read(store.fetch(shard.path))["hash"].to_numpy())

    for start in range(0, len(shards), _FETCHED_TOGETHER):
        yield from in_parallel(hashes_of, shards[start : start + _FETCHED_TOGETHER])


def among_hashes(wanted: IntArray, shards: Sequence[Shard], store: Store) -> NDArray[np.bool_]:
    """Return whether each text hash is that of a row of the shards."""
    is_present = np.zeros(len(wanted), bool)
    if len(wanted):
        for shard_hashes in hashes(shards, store):
            is_present |= np.isin(wanted, shard_hashes)
    return is_present


def existing(shards: Sequence[Shard], store: Store) -> list[Shard]:
    """Return the shards that the store has."""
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


class _MappedShard:
    """A shard's record batches, each with its tokens as one flat array. An `index` is that of a record batch."""

    def __init__(self, path: Path) -> None:
        self.batches: list[pa.RecordBatch] = read(path).to_batches()
        self.tokens: list[IntArray] = [batch["tokens"].flatten().to_numpy() for batch in self.batches]
        self.offsets = [0, *accumulate(map(len, self.tokens))]
        """Where each record batch starts among the shard's tokens, and then their total."""

    def read(self, index: int, first: int, count: int) -> IntArray:
        return self.tokens[index][first : first + count]

    def document_offsets(self, index: int) -> IntArray:
        """Return where each document starts among the record batch's tokens, and then their total."""
        offsets: IntArray = self.batches[index]["tokens"].offsets.to_numpy()
        return offsets


class _BatchLayout(NamedTuple):
    """Where in the file a record batch has its arrays, in bytes."""

    tokens: range
    document_offsets: range
    hashes: range


def _metadata_spans(footer: bytes) -> list[range]:
    """Return where each record batch's metadata lies. pyarrow does not tell, so this reads the footer's flatbuffer."""
    (table,) = struct.unpack_from("<I", footer)
    vtable = table - struct.unpack_from("<i", footer, table)[0]
    field = table + struct.unpack_from("<H", footer, vtable + 10)[0]  # the fourth: `recordBatches`
    vector = field + struct.unpack_from("<I", footer, field)[0]
    (count,) = struct.unpack_from("<I", footer, vector)
    blocks = struct.iter_unpack("<qi4xq", footer[vector + 4 :][: 24 * count])
    return [range(start, start + length) for start, length, _ in blocks]


class RangedShard:
    """Like a mapped shard, but each read asks the store for a range of bytes. Any number of threads may use it."""

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._key = key
        self._lock = threading.Lock()
        self._layouts: list[_BatchLayout] = []
        self._token_type = np.dtype(np.uint16)
        self._document_offsets: dict[int, IntArray] = {}

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, struct.error, OSError) as error:
            message = f"the shard {self._store.location}/{self._key} cannot be read: {error}"
            raise DamagedShard(message, self._key.rpartition("/")[0]) from None

    def _array(self, spans: Sequence[range], dtype: DTypeLike) -> IntArray:
        with self._naming_damage():
            return np.frombuffer(b"".join(self._store.read_ranges(self._key, spans)), dtype)

    def _read_layouts(self) -> list[_BatchLayout]:
        """Have pyarrow open a blank file of the shard's size with only its metadata, and see where the arrays are."""
        size = self._store.checked_size(self._key)
        blank = mmap.mmap(-1, size)

        def fill(*spans: range) -> None:
            for span, data in zip(spans, self._store.read_ranges(self._key, spans), strict=True):
                blank[span.start : span.stop] = data

        fill(range(max(0, size - _TAIL_BYTES), size))
        footer_end = size - _TRAILER_BYTES
        footer = range(footer_end - struct.unpack_from("<i", blank, footer_end)[0], footer_end)
        if not 0 < footer.start < footer.stop:
            raise OSError("it is no Arrow file")
        if len(footer) + _TRAILER_BYTES > _TAIL_BYTES:
            fill(footer)
        fill(*_metadata_spans(blank[footer.start : footer.stop]))
        whole = pa.py_buffer(blank)

        def span_of(array: pa.Array, length: int, item_bytes: int) -> range:
            start = array.buffers()[1].address - whole.address
            return range(start, start + length * item_bytes)

        layouts = []
        for batch in filter(len, pa.ipc.open_file(whole).read_all().to_batches()):
            documents = batch["tokens"]
            self._token_type = np.dtype(f"<u{documents.type.value_type.byte_width}")
            tokens = span_of(documents.values, len(documents.values), self._token_type.itemsize)
            offsets = span_of(documents, len(batch) + 1, 8)
            layouts.append(_BatchLayout(tokens, offsets, span_of(batch["hash"], len(batch), 8)))
        return layouts

    @property
    def layouts(self) -> list[_BatchLayout]:
        with self._lock:
            if not self._layouts:
                with self._naming_damage():
                    self._layouts = self._read_layouts()
            return self._layouts

    @property
    def offsets(self) -> list[int]:
        return [0, *accumulate(len(layout.tokens) // self._token_type.itemsize for layout in self.layouts)]

    def read(self, index: int, first: int, count: int) -> IntArray:
        span = self.layouts[index].tokens
        width = self._token_type.itemsize
        return self._array([span[first * width : (first + count) * width]], self._token_type)

    def document_offsets(self, index: int) -> IntArray:
        span = self.layouts[index].document_offsets
        with self._lock:
            if index not in self._document_offsets:
                self._document_offsets[index] = self._array([span], np.int64)
        return self._document_offsets[index]

    def hashes(self) -> IntArray:
        return self._array([layout.hashes for layout in self.layouts], np.uint64)


S = TypeVar("S", bound=_MappedShard | RangedShard)


class TokenStream:
    """Slices of shards as one circular sequence of tokens. Shards open on first use, and the latest stay open."""

    def __init__(self, slices: Sequence[ShardSlice], store: Store, max_open: int) -> None:
        self._slices = slices
        self._offsets = [0, *accumulate(part.size for part in slices)]
        self._store = store
        self._mapped = lru_cache(maxsize=max_open)(lambda key: _MappedShard(store.fetch(key)))
        self._ranged = lru_cache(maxsize=max_open)(lambda key: RangedShard(store, key))

    def _shard(self, key: str) -> _MappedShard | RangedShard:
        return self._mapped(key) if self._store.has_copy(key) else self._ranged(key)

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
            for shard, index, first, taken in self._chunks(start, count, self._mapped)
            for span in _overlaps(shard.document_offsets(index), first, taken)
        ]
