"""From the finished table to the stage's output: the assignments in the units' order, and each unit's counts."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ....recipes.schema import Recipe
from ....storage import files
from .. import clean_output
from ..benchmarks import search
from ..benchmarks.search import SearchOutput
from ..clean_output import CleanOutput
from ..task_formats import TASK_FORMATS
from ..task_formats.base import EXAMPLE_CHARS, EXAMPLES_PER_REASON, DropExample, Place, TaskFormat
from .holdout import Mask
from .table import Table
from .units import (
    ASSIGNMENTS_FILE,
    BEYOND_LIMIT,
    CODES,
    CONTAMINATED,
    DROP_REASONS,
    DUPLICATE,
    FILTERED,
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    Assignments,
    DedupedUnit,
    UnitCounts,
)


def write(table: Table, recipe: Recipe, out: Path) -> list[UnitCounts]:
    """Write the assignments into `out`, and return each unit's counts."""
    benchmarks = enumerate(recipe.data.decontaminate, CONTAMINATED)
    benchmark_reasons = {code: f"overlap with {benchmark.name}" for code, benchmark in benchmarks}
    reasons = DROP_REASONS | benchmark_reasons
    counter = _UnitCounter(table, reasons)
    with (out / ASSIGNMENTS_FILE).open("wb") as file:
        files.write_array_header(file, np.uint8, (sum(map(len, table.all_blocks)),))
        counts = [
            counter.count(unit.cleaned, spans, file) for unit, spans in zip(table.inputs, table.spans, strict=True)
        ]

    # Examples of dropped documents: for each source and reason, from the first unit that has any.
    done = {(source, DROP_REASONS[BEYOND_LIMIT]) for source in table.blocks}
    for given, unit_counts in zip(table.inputs, counts, strict=True):
        unit = DedupedUnit(given.cleaned, partial(out.joinpath, ASSIGNMENTS_FILE), unit_counts)
        in_chunks = [reason for reason in benchmark_reasons.values() if reason in unit_counts["dropped_chunks"]]
        for reason in (*unit_counts["dropped"], *in_chunks):
            if (unit.source, reason) not in done:
                done.add((unit.source, reason))
                examples = _dropped_rows(unit, given.search, reason, reasons, TASK_FORMATS[recipe.task])
                unit_counts["examples"][reason] = list(islice(examples, EXAMPLES_PER_REASON))
    return counts


def _drop_reasons(
    cleaned: CleanOutput, assignments: Assignments, rejections: NDArray[np.int32], reasons: dict[int, str]
) -> dict[str, Mask]:
    """Return, for each reason, the mask of the rows that it drops. `reasons` has the name of each assignment."""
    masks = {reason: assignments == code for code, reason in reasons.items()}
    rejections = np.where(assignments == FILTERED, rejections, 0)
    return masks | {reason: rejections == n for n, reason in enumerate(cleaned.counts["rejections"], 1)}


class _UnitCounter:
    """Counts each document once, in the unit where it starts.

    It counts as training if any chunk is there, else as held out, and as dropped only if all its chunks are.
    """

    def __init__(self, table: Table, reasons: dict[int, str]) -> None:
        self._table = table
        self._reasons = reasons
        self._outcomes = table.column("outcomes", np.uint8)  # the assignment that counts for the row's document
        self._is_chunk = table.column("is_chunk", bool)
        self._rows_counted = 0
        for block in table.all_blocks:
            rows = table.rows(block)
            self._outcomes.write(rows.per_document(np.minimum, table.assignments.read(block)), block)
            self._is_chunk.write(rows.is_chunk, block)

    def count(self, cleaned: CleanOutput, unit_spans: list[list[range]], assignments_file: IO[bytes]) -> UnitCounts:
        """Count the next unit, and append its assignments to the file."""
        table = self._table
        all_rejections = clean_output.read_rejections(cleaned)
        rows = np.zeros(CODES, np.int64)  # by assignment
        documents = np.zeros(CODES, np.int64)
        dropped: Counter[str] = Counter()
        dropped_chunks: Counter[str] = Counter()
        held_out_chunks = []
        digest = hashlib.sha256()
        for spans in unit_spans:
            assignments = table.assignments.read(*spans)
            outcome = self._outcomes.read(*spans)
            is_first = table.is_first.read(*spans)
            rejections = all_rejections[rows.sum() :][: len(assignments)]
            rows += np.bincount(assignments, minlength=len(rows))
            documents += np.bincount(outcome[is_first], minlength=len(rows))
            for reason, mask in _drop_reasons(cleaned, outcome, rejections, self._reasons).items():
                dropped[reason] += int(mask[is_first].sum())
            for reason, mask in _drop_reasons(cleaned, assignments, rejections, self._reasons).items():
                dropped_chunks[reason] += int(mask[outcome <= TEST].sum())
            is_held_out_chunk = self._is_chunk.read(*spans) & (assignments == VALIDATION)
            held_out_chunks += table.hashes.read(*spans)[is_held_out_chunk].tolist()
            # Later stages care where a row goes, and not why it is gone.
            digest.update(np.minimum(assignments, DUPLICATE).data)
            assignments_file.write(assignments.data)
        start = self._rows_counted
        self._rows_counted += cleaned.counts["kept"]
        return {
            "start": start,
            "train": int(rows[TRAIN]),
            "documents": int(documents.sum()),
            "further_chunks": {split: int(rows[code] - documents[code]) for split, code in SPLITS.items()},
            "dropped": dict(+dropped),
            "dropped_chunks": dict(+dropped_chunks),
            "held_out_chunks": held_out_chunks,
            "examples": {},
            "digest": digest.hexdigest(),
        }


def _dropped_rows(
    unit: DedupedUnit, searched: SearchOutput | None, reason: str, reasons: dict[int, str], task_format: TaskFormat
) -> Iterator[DropExample]:
    """Yield the unit's rows that were dropped for this reason. A contaminated one starts at the question."""
    rejections = clean_output.read_rejections(unit.cleaned)
    matches = search.read_matches(searched) if searched else np.empty(0, search.MATCH)
    first_row = 0
    for batch, assignments in unit.batches("text", "file", "line", clean_output.ADDRESS):
        own_rejections = rejections[first_row : first_row + len(batch)]
        for index in np.flatnonzero(_drop_reasons(unit.cleaned, assignments, own_rejections, reasons)[reason]):
            (row,) = batch.slice(index, 1).to_pylist()
            in_row = matches[matches["row"] == first_row + index]
            offsets = in_row["offset"][CONTAMINATED + in_row["benchmark"] == assignments[index]]
            text = search.plain_text(row["text"], task_format)[min(offsets, default=0) :]
            yield Place(row["file"], row["line"], row.get(clean_output.ADDRESS)).example(text[:EXAMPLE_CHARS])
        first_row += len(batch)
