"""What goes into the dedup stage, and what comes out: for each clean output, an assignment of each of its rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ....storage.cache import Output
from .. import clean_output
from ..benchmarks.search import SearchOutput
from ..clean_output import CleanOutput
from ..task_formats.base import DropCounts

# A row's assignment, as it is stored: its split, or why it is dropped. The clean output has the reason of FILTERED.
TRAIN, VALIDATION, TEST, DUPLICATE, NEAR_DUPLICATE, OVERLAP, BEYOND_LIMIT, FILTERED = range(8)
CONTAMINATED = 8
"""The code of the first benchmark in `data.decontaminate`. The others follow in their order."""
CODES = 256
SPLITS = {"train": TRAIN, "validation": VALIDATION, "test": TEST}
DROP_REASONS = {
    DUPLICATE: "duplicate",
    NEAR_DUPLICATE: "near duplicate",
    OVERLAP: "overlap with validation or test",
    BEYOND_LIMIT: "max_documents",
}

ASSIGNMENTS_FILE = "fates.npy"

Assignments = NDArray[np.uint8]


class UnitCounts(DropCounts):
    """What the stage did with one clean output."""

    start: int
    """The index of the unit's first row among all assignments."""
    train: int
    """The number of rows in training."""
    documents: int
    """The number of documents that start in the unit, kept or dropped."""
    further_chunks: dict[str, int]
    """For each split, the rows that are further chunks of a document already counted."""
    dropped_chunks: dict[str, int]
    held_out_chunks: list[int]
    digest: str
    """A hash of the rows' splits, for the cache keys of later stages."""


@dataclass(frozen=True)
class DedupInput:
    """A clean output, as an input of this stage."""

    cleaned: CleanOutput
    file_order: dict[int, int]
    """Each file's position among the files of all sources, by file id. Of two copies, the earlier file's stays."""
    signatures: Output[Any] | None = None
    """The MinHash signatures, for `dedup: near`."""
    search: SearchOutput | None = None
    """Where the text has the questions of `data.decontaminate`."""


@dataclass(frozen=True)
class DedupedUnit:
    """A clean output, with the assignment of each of its documents."""

    cleaned: CleanOutput
    fetch_assignments: Callable[[], Path]
    """Returns the ASSIGNMENTS_FILE, on whichever machine calls it."""
    counts: UnitCounts

    @property
    def source(self) -> str:
        return self.cleaned.job.source

    def batches(self, *columns: str) -> Iterator[tuple[pa.RecordBatch, Assignments]]:
        """Yield the rows in batches of these columns, each with its assignments."""
        start = self.counts["start"]
        for batch in clean_output.read_batches(self.cleaned, *columns):
            of_all_units = np.load(self.fetch_assignments(), mmap_mode="r")
            yield batch, np.array(of_all_units[start : start + len(batch)])
            start += len(batch)
