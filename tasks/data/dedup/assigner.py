"""Assigning the rows: `max_documents`, copies, the held-out splits, near copies, overlap of pairs, and benchmarks."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ....recipes.data import DataConfig
from ....recipes.source import SourceConfig
from ....recipes.tasks import TaskSpec
from ....storage.formats.dataset import PreparedSource
from .. import clean_output
from ..benchmarks.search import read_matches
from ..task_formats.base import TaskFormat
from ..workers import Workers
from . import holdout, minhash
from .holdout import Hashes, Mask, Rows, SourceSummary
from .repeats import NO_CANDIDATE, ReadKeys, find_repeats
from .table import Table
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
    DedupInput,
)

# Of rows that are copies of each other, the one with the lowest of these priorities stays. A given row always does.
_GIVEN, _HELD_OUT, _TRAINING = range(3)

ChooseChunks = Callable[[Hashes], Mask]
"""Takes the hashes of chunks of long documents, and returns which are for validation."""


class Assigner:
    """Fills the table's `assignments`, step by step. It starts by applying each source's `split` and limit."""

    def __init__(
        self,
        data: DataConfig,
        units: list[DedupInput],
        table: Table,
        earlier: dict[str, PreparedSource],
        workers: Workers,
    ) -> None:
        self._data = data
        self._units = units
        self._table = table
        self._earlier = earlier
        self._workers = workers
        # These must split as they did for a stored run: version 1 filtered first, and took each chunk for a document.
        self._version_1 = {name for name, source in earlier.items() if source.dedup_version == 1}
        self._within_limit = table.column("within_limit", bool)
        self._priorities = table.column("priorities", np.uint8)
        self.stretches: list[int] = []
        """The indexes of the sources whose end is held out."""
        for source, blocks in zip(data.sources, table.blocks, strict=True):
            self._apply_split_and_limit(source, blocks)

    def _apply_split_and_limit(self, source: SourceConfig, blocks: list[range]) -> None:
        table = self._table
        documents = 0
        for block in blocks:
            rejected = table.assignments.read(block) == FILTERED
            counted = (table.is_first.read(block) | (source.name in self._version_1)) & ~rejected
            within_limit = documents + counted.cumsum() <= (source.max_documents or np.inf)
            documents += int(counted.sum())
            assignments = np.where(within_limit, SPLITS[source.split], BEYOND_LIMIT)
            table.assignments.write(np.where(rejected, FILTERED, assignments), block)
            self._within_limit.write(within_limit, block)

    def _training_sources(self) -> Iterator[tuple[int, SourceConfig, list[range]]]:
        """Yield the index, the settings and the blocks of each source that is not given as validation or test."""
        for index, source in enumerate(self._data.sources):
            if source.split == "train":
                yield index, source, self._table.blocks[index]

    def _prioritise(self, priorities: dict[int, int]) -> list[range]:
        """Make candidates of the training sources' rows with these assignments. Return those sources' blocks."""
        by_assignment = np.array([priorities.get(code, NO_CANDIDATE) for code in range(CODES)], np.uint8)
        blocks = [block for _, _, source_blocks in self._training_sources() for block in source_blocks]
        for block in blocks:
            self._priorities.write(by_assignment[self._table.assignments.read(block)], block)
        return blocks

    def _drop_repeats(self, keys_by_block: dict[range, ReadKeys], reason: int) -> None:
        table = self._table
        for block, repeats in find_repeats(keys_by_block, self._priorities, table.folder, self._workers):
            assignments = table.assignments.read(block)
            assignments[repeats[self._priorities.read(block)[repeats] != _GIVEN]] = reason
            table.assignments.write(assignments, block)

    def drop_duplicates(self, priorities: dict[int, int] | None = None) -> None:
        """Drop each training row whose text an earlier one has. `priorities` chooses other rows, by assignment."""
        blocks = self._prioritise(priorities or {TRAIN: _TRAINING})
        self._drop_repeats({block: partial(self._table.hashes.read, block) for block in blocks}, DUPLICATE)

    def drop_copies_of_given(self) -> None:
        """Drop each training row whose text is in a source that is given as validation."""
        table = self._table
        training = [block for _, _, source_blocks in self._training_sources() for block in source_blocks]
        given = [block for source_blocks in table.blocks for block in source_blocks if block not in training]
        if not given:
            return
        held_out = table.hashes.read(*given)[table.assignments.read(*given) == VALIDATION]
        for block in training:
            assignments = table.assignments.read(block)
            assignments[(assignments == TRAIN) & np.isin(table.hashes.read(block), held_out)] = OVERLAP
            table.assignments.write(assignments, block)

    def drop_contaminated(self) -> None:
        """Drop each training row that has a benchmark's question. It counts under the first such benchmark."""
        table = self._table
        for unit, unit_spans in zip(self._units, table.spans, strict=True):
            if unit.search and len(matches := read_matches(unit.search)):
                spans = [span for of_batch in unit_spans for span in of_batch]
                assignments = table.assignments.read(*spans)
                codes = np.full(len(assignments), CODES - 1, np.uint8)
                np.minimum.at(codes, matches["row"], CONTAMINATED + matches["benchmark"])
                is_dropped = (assignments == TRAIN) & (codes < CODES - 1)
                table.assignments.write(np.where(is_dropped, codes, assignments), *spans)

    def drop_near_duplicates(self) -> None:
        """Drop each row that shares a MinHash band with an earlier one.

        Held-out rows count as the earliest, so that their near copies leave training. Those of a source that is given
        as validation or test are never dropped.
        """
        table = self._table
        blocks = self._prioritise({VALIDATION: _HELD_OUT, TEST: _HELD_OUT, TRAIN: _TRAINING})
        for source, source_blocks in zip(self._data.sources, table.blocks, strict=True):
            if source.split == "train" or source.name in self._version_1:
                continue
            for block in source_blocks:
                self._priorities.write(np.where(self._within_limit.read(block), _GIVEN, NO_CANDIDATE), block)
                blocks.append(block)
        fetchers = [minhash.fetcher(unit.signatures) for unit in self._units if unit.signatures]
        readers = {}
        for block in sorted(blocks, key=lambda block: block.start):
            own_fetchers = {unit: fetchers[unit] for unit in np.unique(table.units.read(block)).tolist()}
            readers[block] = partial(minhash.read_band, own_fetchers, table.units, table.rows_in_unit, block)
        for band in range(minhash.BANDS):
            self._drop_repeats({block: partial(read, band) for block, read in readers.items()}, NEAR_DUPLICATE)

    def hold_out(self, task: TaskSpec, task_format: TaskFormat) -> float:
        """Assign rows to validation and test. Return the validation share."""
        data = self._data
        summaries = {index: SourceSummary.of(self._kept(blocks)) for index, _, blocks in self._training_sources()}
        new_sources = [index for index in summaries if data.sources[index].name not in self._earlier]
        self.stretches = [index for index in new_sources if summaries[index].has_few_documents]

        total = sum(summaries.values(), SourceSummary())
        auto_share = holdout.round_share(task_format.holdout_target(total.rows, total.bytes))
        if not self.stretches:
            auto_share = holdout.fit_share(auto_share, total)
        for index in new_sources:
            if index not in self.stretches:
                auto_share = holdout.sparing_share(auto_share, summaries[index], 1 + task.has_test_split)
        given = {source.split for source in data.sources}
        share = auto_share * ("validation" not in given) if data.validation == "auto" else data.validation
        test_share = auto_share * (task.has_test_split and "test" not in given) if data.test == "auto" else data.test
        if not share:
            self.stretches.clear()

        for index, source, blocks in self._training_sources():
            choose_chunks: ChooseChunks | None = None
            if earlier := self._earlier.get(source.name):
                choose_chunks = partial(holdout.as_before, earlier, share)
            elif index in self.stretches:
                choose_chunks = partial(np.isin, test_elements=holdout.closing_stretch(self._kept(blocks), share))
            for block in blocks:
                self._hold_out_block(block, source, share, test_share, choose_chunks)
        if data.dedup != "none" and task_format.holds_out_unfiltered:  # among the filtered rows that were held out
            self.drop_duplicates({VALIDATION: _HELD_OUT, TEST: _HELD_OUT})
        return share

    def _kept(self, blocks: list[range]) -> Iterator[tuple[Rows, Mask]]:
        """Yield each block's rows, and which of them are in training so far."""
        return ((self._table.rows(block), self._table.assignments.read(block) == TRAIN) for block in blocks)

    def _hold_out_block(
        self, block: range, source: SourceConfig, share: float, test_share: float, choose_chunks: ChooseChunks | None
    ) -> None:
        rows = self._table.rows(block)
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

    def find_overlap(self, task_format: TaskFormat, *, remove: bool) -> dict[str, int]:
        """Count the held-out pairs that share a side with a training pair. With `remove`, drop those training pairs.

        Either side counts, so that the direction of the translation plays no part.
        """
        table = self._table
        sides = [table.column(name, np.uint64) for name in ("source_hashes", "target_hashes")]
        for unit, unit_spans in zip(self._units, table.spans, strict=True):
            for batch, spans in zip(clean_output.read_batches(unit.cleaned, "text"), unit_spans, strict=True):
                texts = (side for pair in batch["text"].to_pylist() for side in task_format.plain_texts(pair))
                hashes = np.fromiter((xxh3_64_intdigest(text.encode()) for text in texts), np.uint64).reshape(-1, 2)
                for column, side_hashes in zip(sides, hashes.T, strict=True):
                    column.write(side_hashes, *spans)

        def read_sides(block: range, *assignments: int) -> NDArray[np.uint64]:
            """Return the hashes of the rows with these assignments, (2, rows)."""
            is_wanted = np.isin(table.assignments.read(block), assignments)
            return np.stack([column.read(block)[is_wanted] for column in sides])

        def shares_a_side(these: NDArray[np.uint64], those: NDArray[np.uint64]) -> Mask:
            return np.isin(these[0], those[0]) | np.isin(these[1], those[1])

        blocks = [block for source_blocks in table.blocks for block in source_blocks]
        held_out = {
            split: np.hstack([np.empty((2, 0), np.uint64), *(read_sides(block, SPLITS[split]) for block in blocks)])
            for split in ("validation", "test")
        }
        overlaps = {split: np.zeros(pairs.shape[1], bool) for split, pairs in held_out.items()}
        for block in blocks:
            training = read_sides(block, TRAIN)
            for split, pairs in held_out.items():
                overlaps[split] |= shares_a_side(pairs, training)
            if remove:
                assignments = table.assignments.read(block)
                to_remove = shares_a_side(training, np.hstack(list(held_out.values())))
                assignments[np.flatnonzero(assignments == TRAIN)[to_remove]] = OVERLAP
                table.assignments.write(assignments, block)
        return {split: int(mask.sum()) for split, mask in overlaps.items()}
