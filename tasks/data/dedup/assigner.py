"""Assigning the rows: `max_documents`, copies, the held-out splits, near copies, overlap of pairs, and benchmarks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ....recipes.schema import Recipe
from ....recipes.source import SourceConfig
from ....storage.formats.dataset import PreparedSource
from .. import clean_output
from ..benchmarks.search import read_matches
from ..task_formats.base import TaskFormat
from ..workers import Workers
from . import holdout, minhash
from .holdout import Hashes, Mask, Rows, SourceSummary
from .repeats import NO_CANDIDATE, ReadKeys, find_repeats
from .table import Column, Table
from .units import (
    BEYOND_LIMIT,
    CODES,
    CONTAMINATED,
    DUPLICATE,
    FILTERED,
    NEAR_DUPLICATE,
    OVERLAP,
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
)

# Among copies of one text, the row with the lowest priority stays. A row of a given held-out set always stays.
_GIVEN, _HELD_OUT, _TRAINING = range(3)

ChooseChunks = Callable[[Hashes], Mask]
"""Takes the hashes of chunks of long documents, and returns which are for validation."""


class Assigner:
    """Fills the table's `assignments`, step by step. It starts with each source's `split` and `max_documents`."""

    def __init__(
        self,
        recipe: Recipe,
        task_format: TaskFormat,
        table: Table,
        earlier: dict[str, PreparedSource],
        workers: Workers,
    ) -> None:
        self._data = recipe.data
        self._task = recipe.task_spec
        self._task_format = task_format
        self._table = table
        self._earlier = earlier
        self._workers = workers
        # These must split as they did for a stored run: version 1 filtered first, and took each chunk for a document.
        self._version_1 = {name for name, source in earlier.items() if source.dedup_version == 1}
        self._within_limit = table.column("within_limit", bool)
        self._priorities = table.column("priorities", np.uint8)
        self._prompt_hashes = self._hash_prompts() if task_format.splits_by_prompt else None
        self._training_blocks = [block for source in self._data.training_sources for block in table.blocks[source.name]]
        self.closing_stretches: list[str] = []
        """The names of the sources whose end is held out."""
        for source in self._data.sources:
            self._apply_split_and_limit(source)

    def _hash_prompts(self) -> Column:
        table = self._table
        column = table.column("prompt_hashes", np.uint64)
        for unit, unit_spans in zip(table.inputs, table.spans, strict=True):
            for batch, spans in zip(clean_output.read_batches(unit.cleaned, "text"), unit_spans, strict=True):
                prompts = map(self._task_format.prompt_of, batch["text"].to_pylist())
                column.write(np.fromiter((xxh3_64_intdigest(text.encode()) for text in prompts), np.uint64), *spans)
        return column

    def _rows_to_split(self, block: range) -> Rows:
        """Return a block's rows, with the hashes that decide whether they are held out."""
        rows = self._table.rows(block)
        return replace(rows, hashes=self._prompt_hashes.read(block)) if self._prompt_hashes else rows

    def _apply_split_and_limit(self, source: SourceConfig) -> None:
        table = self._table
        documents = 0
        for block in table.blocks[source.name]:
            rejected = table.assignments.read(block) == FILTERED
            counted = ~rejected
            if source.name not in self._version_1:
                counted &= table.is_first.read(block)
            within_limit = documents + counted.cumsum() <= (source.max_documents or np.inf)
            documents += int(counted.sum())
            assignments = np.where(within_limit, SPLITS[source.split], BEYOND_LIMIT)
            table.assignments.write(np.where(rejected, FILTERED, assignments), block)
            self._within_limit.write(within_limit, block)

    def _prioritise(self, priorities: dict[int, int]) -> None:
        """Give each row of the training sources the priority of its assignment. Other rows take no part."""
        by_assignment = np.array([priorities.get(code, NO_CANDIDATE) for code in range(CODES)], np.uint8)
        for block in self._training_blocks:
            self._priorities.write(by_assignment[self._table.assignments.read(block)], block)

    def _drop_repeats(self, keys_by_block: dict[range, ReadKeys], reason: int) -> None:
        table = self._table
        for block, repeats in find_repeats(keys_by_block, self._priorities, table.folder, self._workers):
            is_given = self._priorities.read(block)[repeats] == _GIVEN
            assignments = table.assignments.read(block)
            assignments[repeats[~is_given]] = reason
            table.assignments.write(assignments, block)

    def drop_duplicates(self, among: tuple[int, ...] = (TRAIN,)) -> None:
        """Of the training sources' rows with these assignments, drop each whose text an earlier one has."""
        self._prioritise(dict.fromkeys(among, _TRAINING))
        read_hashes = self._table.hashes.read
        self._drop_repeats({block: partial(read_hashes, block) for block in self._training_blocks}, DUPLICATE)

    def drop_copies_of_given(self) -> None:
        """Drop each training row whose text is in a source that is given as validation."""
        table = self._table
        given = [block for block in table.all_blocks if block not in self._training_blocks]
        if not given:
            return
        held_out = table.hashes.read(*given)[table.assignments.read(*given) == VALIDATION]
        for block in self._training_blocks:
            assignments = table.assignments.read(block)
            assignments[(assignments == TRAIN) & np.isin(table.hashes.read(block), held_out)] = OVERLAP
            table.assignments.write(assignments, block)

    def drop_contaminated(self) -> None:
        """Drop each training row that has a benchmark's question. It counts under the first such benchmark."""
        table = self._table
        no_match = CODES - 1
        for unit, unit_spans in zip(table.inputs, table.spans, strict=True):
            if unit.search and len(matches := read_matches(unit.search)):
                spans = [span for batch_spans in unit_spans for span in batch_spans]
                assignments = table.assignments.read(*spans)
                codes = np.full(len(assignments), no_match, np.uint8)
                np.minimum.at(codes, matches["row"], CONTAMINATED + matches["benchmark"])
                is_dropped = (assignments == TRAIN) & (codes != no_match)
                table.assignments.write(np.where(is_dropped, codes, assignments), *spans)

    def drop_near_duplicates(self) -> None:
        """Drop each row that shares a MinHash band with an earlier one.

        Held-out rows count as the earliest, so that their near copies leave training. Those of a source that is given
        as validation or test are never dropped.
        """
        table = self._table
        self._prioritise({VALIDATION: _HELD_OUT, TEST: _HELD_OUT, TRAIN: _TRAINING})
        blocks = list(self._training_blocks)
        for source in self._data.sources:
            if source.split != "train" and source.name not in self._version_1:
                for block in table.blocks[source.name]:
                    self._priorities.write(np.where(self._within_limit.read(block), _GIVEN, NO_CANDIDATE), block)
                    blocks.append(block)
        blocks.sort(key=lambda block: block.start)
        readers = {block: minhash.band_reader(table, block) for block in blocks}
        for band in range(minhash.BANDS):
            self._drop_repeats({block: partial(read, band) for block, read in readers.items()}, NEAR_DUPLICATE)

    def hold_out(self) -> dict[int, float]:
        """Assign rows to validation and test. Return the share of each."""
        data = self._data
        summaries = {source.name: SourceSummary.of(self._training_rows(source)) for source in data.training_sources}
        new_sources = {name: summary for name, summary in summaries.items() if name not in self._earlier}
        few_documents = [name for name, summary in new_sources.items() if summary.has_few_documents]

        total = sum(summaries.values(), SourceSummary())
        auto_share = holdout.round_share(self._task_format.holdout_target(total.rows, total.bytes))
        if not few_documents:
            auto_share = holdout.fit_share(auto_share, total)
        for summary in new_sources.values():
            if not summary.has_few_documents:
                auto_share = holdout.sparing_share(auto_share, summary, 2 if self._task.has_test_split else 1)

        given = {source.split for source in data.sources}
        auto_validation = 0.0 if "validation" in given else auto_share
        auto_test = auto_share if self._task.has_test_split and "test" not in given else 0.0
        share = auto_validation if data.validation == "auto" else data.validation
        test_share = auto_test if data.test == "auto" else data.test
        if share:
            self.closing_stretches = few_documents

        for source in data.training_sources:
            choose_chunks: ChooseChunks | None = None
            if earlier := self._earlier.get(source.name):
                choose_chunks = partial(holdout.as_before, earlier, share)
            elif source.name in self.closing_stretches:
                stretch = holdout.closing_stretch(self._training_rows(source), share)
                choose_chunks = partial(np.isin, test_elements=stretch)
            for block in self._table.blocks[source.name]:
                self._hold_out_block(block, source, share, test_share, choose_chunks)
        # Filtered rows took no part in the first search for copies, and some of them are held out now.
        if data.dedup != "none" and self._task_format.holds_out_unfiltered:
            self.drop_duplicates(among=(VALIDATION, TEST))
        return {VALIDATION: share, TEST: test_share}

    def _training_rows(self, source: SourceConfig) -> Iterator[tuple[Rows, Mask]]:
        """Yield the rows of each of a source's blocks, and which of them are in training so far."""
        for block in self._table.blocks[source.name]:
            yield self._rows_to_split(block), self._table.assignments.read(block) == TRAIN

    def _hold_out_block(
        self, block: range, source: SourceConfig, share: float, test_share: float, choose_chunks: ChooseChunks | None
    ) -> None:
        rows = self._rows_to_split(block)
        assignments = self._table.assignments.read(block)
        candidates = assignments == TRAIN
        chunks = candidates & rows.is_chunk
        if source.name not in self._version_1:
            candidates = self._within_limit.read(block) & (candidates | (assignments == FILTERED))
        hashes = rows.document_hashes()
        held_out = candidates & holdout.below(hashes, share + test_share)
        assignments[held_out] = np.where(holdout.below(hashes[held_out], share), VALIDATION, TEST)
        if choose_chunks:
            assignments[chunks] = np.where(choose_chunks(rows.hashes[chunks]), VALIDATION, TRAIN)
        self._table.assignments.write(assignments, block)

    def find_overlap(self) -> dict[str, int]:
        """Count the held-out pairs that share a side with a training pair.

        Either side counts, so that the direction of the translation plays no part. Under `data.overlap: remove`, those
        training pairs are dropped.
        """
        table = self._table
        plain_texts = self._task_format.plain_texts
        sides = [table.column(name, np.uint64) for name in ("source_hashes", "target_hashes")]
        for unit, unit_spans in zip(table.inputs, table.spans, strict=True):
            for batch, spans in zip(clean_output.read_batches(unit.cleaned, "text"), unit_spans, strict=True):
                texts = (side for pair in batch["text"].to_pylist() for side in plain_texts(pair))
                hashes = np.fromiter((xxh3_64_intdigest(text.encode()) for text in texts), np.uint64).reshape(-1, 2)
                for column, side_hashes in zip(sides, hashes.T, strict=True):
                    column.write(side_hashes, *spans)

        def read_sides(block: range, *assignments: int) -> NDArray[np.uint64]:
            """Return the hashes of the rows with these assignments, (2, rows)."""
            is_wanted = np.isin(table.assignments.read(block), assignments)
            return np.stack([column.read(block)[is_wanted] for column in sides])

        def shares_a_side(these: NDArray[np.uint64], those: NDArray[np.uint64]) -> Mask:
            return np.isin(these[0], those[0]) | np.isin(these[1], those[1])

        blocks = table.all_blocks
        held_out = {
            split: np.hstack([np.empty((2, 0), np.uint64), *(read_sides(block, SPLITS[split]) for block in blocks)])
            for split in ("validation", "test")
        }
        overlaps = {split: np.zeros(pairs.shape[1], bool) for split, pairs in held_out.items()}
        for block in blocks:
            training = read_sides(block, TRAIN)
            for split, pairs in held_out.items():
                overlaps[split] |= shares_a_side(pairs, training)
            if self._data.overlap == "remove":
                assignments = table.assignments.read(block)
                to_remove = shares_a_side(training, np.hstack(list(held_out.values())))
                assignments[np.flatnonzero(assignments == TRAIN)[to_remove]] = OVERLAP
                table.assignments.write(assignments, block)
        return {split: int(mask.sum()) for split, mask in overlaps.items()}
