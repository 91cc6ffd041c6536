"""Reading parts of a shard straight from the bucket, for as long as the working copy lacks it."""

import mmap
import struct
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..formats.dataset import Shard
from ..formats.shards import DamagedShard, IntArray, ShardSlice, TokenShard, TokenStream, hashes
from ..store import Store
from .client import in_parallel
from .store import BucketStore

_READ_TOGETHER = 64
_TAIL_BYTES = 2048  # enough for the footer of some dozens of record batches
_TRAILER_BYTES = 10  # the footer's length, and `ARROW1`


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


class RemoteShard:
    """A TokenShard that makes a request for each read. Any number of threads may use it."""

    def __init__(self, store: BucketStore, key: str) -> None:
        self._store = store
        self._key = key
        self._lock = threading.Lock()
        self._layouts: list[_BatchLayout] = []
        self._token_type = np.dtype(np.uint16)
        self._document_offsets: dict[int, IntArray] = {}

    def _get(self, *spans: range) -> Sequence[bytes]:
        if self._key in self._store.damaged:
            raise self._damaged("it is missing, or has another hash than its manifest says")
        try:
            return self._store.bucket.get_ranges(self._key, spans)
        except FileNotFoundError:
            raise self._damaged("it is missing") from None

    def _damaged(self, cause: object) -> DamagedShard:
        return DamagedShard(
            f"the shard {self._store.location}/{self._key} cannot be read: {cause}", self._key.rpartition("/")[0]
        )

    def _read_layouts(self) -> list[_BatchLayout]:
        """Have pyarrow open a blank file of the shard's size with only its metadata, and see where the arrays are."""
        folder, _, name = self._key.rpartition("/")
        entry = self._store.sealed.entries(folder).get(name)
        if entry is None or entry.size != self._store.bucket.size(self._key):
            raise self._damaged("it is missing, or has another size than its manifest says")
        blank = mmap.mmap(-1, entry.size)

        def fill(*spans: range) -> None:
            for span, data in zip(spans, self._get(*spans), strict=True):
                blank[span.start : span.stop] = data

        footer_end = entry.size - _TRAILER_BYTES
        fill(range(max(0, entry.size - _TAIL_BYTES), entry.size))
        footer = range(footer_end - struct.unpack_from("<i", blank, footer_end)[0], footer_end)
        if not 0 < footer.start < footer.stop:
            raise self._damaged("it is no Arrow file")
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
            try:
                self._layouts = self._layouts or self._read_layouts()
            except (pa.ArrowException, struct.error, OSError) as error:
                raise self._damaged(error) from None
            return self._layouts

    @property
    def offsets(self) -> list[int]:
        return [0, *accumulate(len(layout.tokens) // self._token_type.itemsize for layout in self.layouts)]

    def read(self, index: int, first: int, count: int) -> IntArray:
        span = self.layouts[index].tokens
        width = self._token_type.itemsize
        return np.frombuffer(self._get(span[first * width :][: count * width])[0], self._token_type)

    def document_offsets(self, index: int) -> IntArray:
        span = self.layouts[index].document_offsets
        with self._lock:
            if index not in self._document_offsets:
                self._document_offsets[index] = np.frombuffer(self._get(span)[0], np.int64)
        return self._document_offsets[index]

    def hashes(self) -> IntArray:
        return np.frombuffer(b"".join(self._get(*(layout.hashes for layout in self.layouts))), np.uint64)


class RemoteTokenStream(TokenStream):
    """A TokenStream that waits for no download: it maps the shards that are here, and reads ranges of the others."""

    def __init__(self, slices: Sequence[ShardSlice], store: BucketStore, max_open: int) -> None:
        super().__init__(slices, store, max_open)
        self._store = store
        self._remote = lru_cache(maxsize=max_open)(lambda key: RemoteShard(store, key))

    def _shard(self, key: str) -> TokenShard:
        return self._open(key) if self._store.has_copy(key) else self._remote(key)


def _remote_hashes(shards: Sequence[Shard], store: BucketStore) -> Iterator[IntArray]:
    """Yield the text hashes of each shard's rows, without downloading its tokens."""
    for start in range(0, len(shards), _READ_TOGETHER):
        together = shards[start : start + _READ_TOGETHER]
        yield from in_parallel(lambda shard: RemoteShard(store, shard.path).hashes(), together)


def among_hashes(wanted: IntArray, shards: Sequence[Shard], store: Store) -> NDArray[np.bool_]:
    """Return whether each text hash is that of a row of the shards, in any kind of store."""
    is_present = np.zeros(len(wanted), bool)
    if len(wanted):
        for shard_hashes in _remote_hashes(shards, store) if isinstance(store, BucketStore) else hashes(shards, store):
            is_present |= np.isin(wanted, shard_hashes)
    return is_present
