"""Finding the rows whose key another row has before them, in partitions that run on the workers.

Each block of rows sorts its keys into a file. Each partition then takes one range of keys from all those files. A
block passes on one row for each key, so a document that occurs a billion times does not overfill a partition.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ....modeling.common import ceil_div
from ..workers import Workers
from . import table
from .holdout import Hashes, Indexes
from .table import Column

NO_CANDIDATE = 255
"""The priority of a row that takes no part."""

ReadKeys = Callable[[], Hashes]
"""Returns the key of each row of one block. It is sent to a worker."""

# A rank is a row's priority in the top byte, and its position below. Of rows with one key, the lowest rank is first.
_POSITION_BITS = np.uint64(56)
_POSITION_MASK = np.uint64(2**56 - 1)
_ENTRY = np.dtype([("key", np.uint64), ("rank", np.uint64)])


def find_repeats(
    keys_by_block: dict[range, ReadKeys], priorities: Column, scratch_dir: Path, workers: Workers
) -> Iterator[tuple[range, Indexes]]:
    """Yield each block with its repeats: the rows whose key occurs at a lower priority, or earlier at the same one.

    The blocks are in ascending order, and the rows are numbered within their block.
    """
    blocks = list(keys_by_block)
    partitions = range(ceil_div(sum(map(len, blocks)), table.BLOCK_ROWS))
    if len(partitions) <= 1:  # too little to be worth sending
        workers = Workers()
    sort_block = partial(_sort_block, priorities=priorities, partitions=len(partitions), scratch_dir=scratch_dir)
    workers.run_parts([partial(sort_block, block, read_keys) for block, read_keys in keys_by_block.items()])
    workers.run_parts([partial(_search_partition, number, blocks, scratch_dir) for number in partitions])
    for number, block in enumerate(blocks):
        repeats = [_read_bucket(scratch_dir / f"repeats-{partition}", number, np.uint64) for partition in partitions]
        repeats.append(_read_bucket(scratch_dir / f"repeats-within-{block.start}", 0, np.uint64))
        yield block, np.concatenate(repeats).astype(np.intp) - block.start


def _sort_block(block: range, read_keys: ReadKeys, priorities: Column, partitions: int, scratch_dir: Path) -> None:
    """Write the block's first row of each key, by partition, and the repeats within the block."""
    priority = priorities.read(block)
    rows = np.flatnonzero(priority != NO_CANDIDATE)
    ranks = priority[rows].astype(np.uint64) << _POSITION_BITS | (rows + block.start).astype(np.uint64)
    firsts, repeats = _split_firsts(read_keys()[rows], ranks)
    lowest_keys = np.array([2**64 * partition // partitions for partition in range(partitions)], np.uint64)
    _write_buckets(scratch_dir / f"firsts-{block.start}", firsts, firsts["key"].searchsorted(lowest_keys))
    _write_buckets(scratch_dir / f"repeats-within-{block.start}", repeats, np.array([0]))


def _search_partition(partition: int, blocks: list[range], scratch_dir: Path) -> None:
    """Write the repeats among all blocks' rows in one range of keys, by block."""
    entries = np.concatenate([_read_bucket(scratch_dir / f"firsts-{b.start}", partition, _ENTRY) for b in blocks])
    repeats = np.sort(_split_firsts(entries["key"], entries["rank"])[1])
    starts = repeats.searchsorted(np.array([block.start for block in blocks], np.uint64))
    _write_buckets(scratch_dir / f"repeats-{partition}", repeats, starts)


def _split_firsts(keys: Hashes, ranks: NDArray[np.uint64]) -> tuple[NDArray[np.void], NDArray[np.uint64]]:
    """Return each key with its lowest rank, sorted by key; and the positions of all other rows."""
    order = keys.argsort()
    keys = keys[order]
    ranks = ranks[order]
    is_new_key = np.ones(len(keys), bool)
    is_new_key[1:] = keys[1:] != keys[:-1]
    starts = np.flatnonzero(is_new_key)
    firsts = np.empty(len(starts), _ENTRY)
    firsts["key"] = keys[starts]
    firsts["rank"] = np.minimum.reduceat(ranks, starts)
    is_repeat = ranks != firsts["rank"].repeat(np.diff(starts, append=len(keys)))
    return firsts, ranks[is_repeat] & _POSITION_MASK


def _write_buckets(path: Path, values: NDArray[Any], starts: NDArray[np.intp]) -> None:
    """Write the byte offsets of the buckets that begin at `starts`, and of their end; then the values."""
    offsets = 8 * (len(starts) + 1) + values.itemsize * np.append(starts, len(values)).astype(np.int64)
    path.unlink(missing_ok=True)  # ext4 would write a truncated file through to the disk
    with path.open("wb") as file:
        file.write(offsets.data)
        file.write(values.data)


def _read_bucket(path: Path, bucket: int, dtype: DTypeLike) -> NDArray[Any]:
    with path.open("rb") as file:
        file.seek(8 * bucket)
        start, stop = np.frombuffer(file.read(16), np.int64).tolist()
        file.seek(start)
        return np.frombuffer(file.read(stop - start), dtype)
