"""The stage's working table: some numbers for each row of all clean outputs, on disk and in reading order.

A row is a document, or a chunk of a long one. The table is read a block at a time, so memory does not grow with it.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import clean_output
from .holdout import Rows
from .units import FILTERED, TRAIN, DedupInput

BLOCK_ROWS = 2**20


@dataclass(frozen=True)
class Column:
    """An array in a file. It is not memory-mapped, since mapped pages would count towards the process's memory."""

    path: Path
    dtype: DTypeLike

    def read(self, *spans: range) -> NDArray[Any]:
        """Return these spans of rows, end to end."""
        values = np.empty(sum(map(len, spans)), self.dtype)
        with self.path.open("rb") as file:
            for span, part in _parts(values, spans):
                file.seek(span.start * values.itemsize)
                file.readinto(part.data)
        return values

    def write(self, values: NDArray[Any], *spans: range) -> None:
        """Write the values, end to end, into these spans of rows."""
        values = np.ascontiguousarray(values, self.dtype)
        self.path.touch()
        with self.path.open("r+b") as file:
            for span, part in _parts(values, spans):
                file.seek(span.start * values.itemsize)
                file.write(part.data)


def _parts(values: NDArray[Any], spans: tuple[range, ...]) -> Iterator[tuple[range, NDArray[Any]]]:
    """Yield each span with its part of the values."""
    for span, stop in zip(spans, accumulate(map(len, spans)), strict=True):
        yield span, values[stop - len(span) : stop]


class Table:
    """The columns, and where the rows of each unit and of each source lie in them.

    A unit stores its files by content, so its rows may be scattered. `spans[unit][batch]` says where those of one
    record batch are. `blocks[name]` covers a source's rows in blocks of about BLOCK_ROWS, which split no document.
    """

    def __init__(self, units: list[DedupInput], sources: list[str], folder: Path) -> None:
        self.inputs = units
        self.folder = folder
        self.hashes = self.column("hashes", np.uint64)
        self.sizes = self.column("sizes", np.uint32)
        self.is_first = self.column("is_first", bool)
        self.assignments = self.column("assignments", np.uint8)
        """Each row starts as TRAIN or FILTERED."""
        self.units = self.column("units", np.uint32)
        self.rows_in_unit = self.column("rows_in_unit", np.uint32)

        self.spans = _reading_order(units)
        self._fill()
        counts: Counter[str] = Counter()
        for unit in units:
            counts[unit.cleaned.job.source] += unit.cleaned.counts["kept"]
        starts = [0, *accumulate(counts[name] for name in sources)]
        self.blocks = {
            name: list(self._cut_into_blocks(start, stop))
            for name, (start, stop) in zip(sources, pairwise(starts), strict=True)
        }
        self.all_blocks = list(chain.from_iterable(self.blocks.values()))

    def column(self, name: str, dtype: DTypeLike) -> Column:
        return Column(self.folder / name, dtype)

    def rows(self, block: range) -> Rows:
        return Rows(self.hashes.read(block), self.sizes.read(block), self.is_first.read(block))

    def _fill(self) -> None:
        previous_position = -1
        previous_was_last = True
        for number, unit in enumerate(self.inputs):
            rejections = clean_output.read_rejections(unit.cleaned)
            start = 0
            batches = clean_output.read_batches(unit.cleaned, "hash", "bytes", "file", "last")
            for batch, spans in zip(batches, self.spans[number], strict=True):
                stop = start + len(batch)
                file_positions, counts = _file_runs(unit, batch["file"].to_numpy())
                positions = np.repeat(file_positions, counts)
                is_last = batch["last"].to_numpy(zero_copy_only=False)
                starts_a_file = np.diff(positions, prepend=previous_position) != 0
                self.is_first.write(np.append(previous_was_last, is_last[:-1]) | starts_a_file, *spans)
                self.hashes.write(batch["hash"].to_numpy(), *spans)
                self.sizes.write(batch["bytes"].to_numpy(), *spans)
                self.assignments.write(np.where(rejections[start:stop], FILTERED, TRAIN), *spans)
                self.units.write(np.full(len(batch), number), *spans)
                self.rows_in_unit.write(np.arange(start, stop), *spans)
                previous_position = positions[-1]
                previous_was_last = is_last[-1]
                start = stop

    def _cut_into_blocks(self, start: int, end: int) -> Iterator[range]:
        while start < end:
            stop = self._next_document(start + BLOCK_ROWS, end)
            yield range(start, stop)
            start = stop

    def _next_document(self, row: int, end: int) -> int:
        """Return the first row from this one on that starts a document, or else `end`."""
        for start in range(row, end, BLOCK_ROWS):
            is_first = self.is_first.read(range(start, min(end, start + BLOCK_ROWS)))
            if is_first.any():
                return start + int(is_first.argmax())
        return end


def _file_runs(unit: DedupInput, file_ids: NDArray[np.uint64]) -> tuple[list[int], list[int]]:
    """For each run of rows from one file, return the file's position in the reading order, and the run's length."""
    starts = np.flatnonzero(np.append(True, file_ids[1:] != file_ids[:-1]))
    positions = [unit.file_order[file_id] for file_id in file_ids[starts].tolist()]
    return positions, np.diff(starts, append=len(file_ids)).tolist()


class _Run(NamedTuple):
    """Consecutive rows of one file in one record batch. Runs sort into reading order."""

    file_position: int
    unit: int
    batch: int
    number_in_batch: int
    rows: int


def _reading_order(units: list[DedupInput]) -> list[list[list[range]]]:
    """Return the spans of the table that each record batch of each unit fills."""
    runs = []
    spans: list[list[list[range]]] = [[] for _ in units]
    for unit_number, unit in enumerate(units):
        for batch_number, batch in enumerate(clean_output.read_batches(unit.cleaned, "file")):
            file_runs = enumerate(zip(*_file_runs(unit, batch["file"].to_numpy()), strict=True))
            runs += [_Run(position, unit_number, batch_number, number, rows) for number, (position, rows) in file_runs]
            spans[unit_number].append([])
    in_reading_order = sorted(runs)
    stops = dict(zip(in_reading_order, accumulate(run.rows for run in in_reading_order), strict=True))
    for run in runs:
        spans[run.unit][run.batch].append(range(stops[run] - run.rows, stops[run]))
    return spans
