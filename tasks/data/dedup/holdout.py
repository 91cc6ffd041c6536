"""Choosing the validation and test text. It works on rows: whole documents, or the chunks of long ones.

A document is held out, whole, if the hash of its first chunk, as a fraction of 2**64, is below the share.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....storage.formats.dataset import PreparedSource

Hashes = NDArray[np.uint64]
Indexes = NDArray[np.intp]
Mask = NDArray[np.bool_]

_AUTO_SHARES = (0.05, 0.02, 0.01, 0.005, 0.002, 0.001, 1e-4, 1e-5, 1e-6)
_DOMINANT_SHARE = 0.1  # of its source's bytes: a long document as large as this is too much to hold out whole


@dataclass(frozen=True)
class Rows:
    """The rows of some whole documents, in reading order. Each field has an entry for each row."""

    hashes: Hashes
    sizes: NDArray[np.uint32]
    is_first: Mask
    """Whether the row starts a document."""

    @property
    def is_chunk(self) -> Mask:
        """Whether each row is a chunk of a long document."""
        is_chunk = ~self.is_first
        is_chunk[:-1] |= ~self.is_first[1:]
        return is_chunk

    def per_document(self, reduction: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        """Reduce the values of each document's rows, and return the result for each row."""
        starts = np.flatnonzero(self.is_first)
        if len(starts) == len(values):
            return values
        reduced: NDArray[Any] = reduction.reduceat(values, starts)
        return reduced.repeat(np.diff(starts, append=len(values)))

    def document_hashes(self) -> Hashes:
        """Return, for each row, the hash of its document's first chunk."""
        return self.per_document(np.maximum, np.where(self.is_first, self.hashes, np.uint64(0)))


@dataclass(frozen=True)
class SourceSummary:
    """What the choice of a share needs to know of the rows in training. The hashes are those of documents."""

    rows: int = 0
    bytes: int = 0
    lowest_hash: int = 2**64
    highest_hash: int = 0
    chunks: int = 0
    largest_long_document_bytes: int = 0

    @classmethod
    def of(cls, blocks: Iterable[tuple[Rows, Mask]]) -> "SourceSummary":
        """Summarise the rows that each block's mask picks."""
        summary = cls()
        for rows, kept in blocks:
            if len(hashes := rows.document_hashes()[kept]):
                long_sizes = rows.per_document(np.add, rows.sizes.astype(np.int64))[kept & rows.is_chunk]
                summary += cls(
                    rows=len(hashes),
                    bytes=int(rows.sizes[kept].sum()),
                    lowest_hash=int(hashes.min()),
                    highest_hash=int(hashes.max()),
                    chunks=len(long_sizes),
                    largest_long_document_bytes=int(long_sizes.max(initial=0)),
                )
        return summary

    def __add__(self, other: "SourceSummary") -> "SourceSummary":
        return SourceSummary(
            self.rows + other.rows,
            self.bytes + other.bytes,
            min(self.lowest_hash, other.lowest_hash),
            max(self.highest_hash, other.highest_hash),
            self.chunks + other.chunks,
            max(self.largest_long_document_bytes, other.largest_long_document_bytes),
        )

    @property
    def has_few_documents(self) -> bool:
        """Whether one long document is a large part of the source."""
        return self.chunks >= 2 and self.largest_long_document_bytes >= _DOMINANT_SHARE * self.bytes


def below(hashes: Hashes, share: float) -> Mask:
    """Return whether each hash lies in the lowest `share` of all possible ones."""
    return hashes < np.uint64(min(2**64 - 1, int(share * 2**64)))


def round_share(target: float) -> float:
    """Round a share down to a coarse step, so that a growing corpus rarely changes it."""
    return next((share for share in _AUTO_SHARES if share <= target), _AUTO_SHARES[-1])


def fit_share(share: float, documents: SourceSummary) -> float:
    """Raise the share if it would hold out none of these documents. Return 0 if it would hold out all."""
    if documents.lowest_hash < documents.highest_hash:
        share = max(share, float(np.nextafter(np.float32(documents.lowest_hash / 2**64), np.float32(1))))
    return share if documents.highest_hash >= share * 2**64 else 0.0


def sparing_share(share: float, source: SourceSummary, splits: int) -> float:
    """Lower the share if so many held-out splits of that size would take all of the source's documents."""
    highest = source.highest_hash / 2**64
    return 0.99 * highest / splits if source.rows and highest < share * splits else share


def closing_stretch(blocks: Iterable[tuple[Rows, Mask]], share: float) -> Hashes:
    """Return the hashes of the chunks that make up the last `share` of the long documents' text, among these rows."""
    hashes = np.empty(0, np.uint64)
    sizes = np.empty(0, np.uint32)
    for rows, kept in blocks:
        chunks = kept & rows.is_chunk
        hashes = np.append(hashes, rows.hashes[chunks])
        sizes = np.append(sizes, rows.sizes[chunks])
    from_the_end = sizes[::-1].cumsum()
    count = min(len(hashes) - 1, 1 + int((from_the_end < share * from_the_end[-1]).sum()))
    return hashes[-count:]


def as_before(earlier: PreparedSource, share: float, chunk_hashes: Hashes) -> Mask:
    """Return which chunks a run held out. Its forks and refreshes must not validate on what it trained on."""
    if earlier.dedup_version == 1:
        return below(chunk_hashes, share)
    return np.isin(chunk_hashes, np.array(earlier.held_out_chunks, np.uint64))
