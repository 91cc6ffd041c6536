"""Keeping a run's splits in line with those of its ancestors, and telling a refresh's new rows from its old ones."""

from collections.abc import Iterable, Mapping

import numpy as np

from ....recipes.schema import Recipe
from ....storage.formats import shards
from ....storage.formats.dataset import NEW_SUFFIX
from .. import clean_output
from ..ancestry import Ancestry
from ..task_formats.base import TaskFormat
from .holdout import Hashes, Indexes, Mask
from .table import Table
from .units import DUPLICATE, FILTERED, OVERLAP, TEST, TRAIN, VALIDATION

_MIN_LINE_CHARS = 30  # a shorter line may well recur by chance
_MIN_SHARED_CHARS = 300


def _places(files: Hashes, lines: Hashes) -> Hashes:
    """Return one number for each pair of a file's id and a line. The ids are hashes, so no two files' lines meet."""
    return files + lines


def _joined(arrays: Iterable[Hashes]) -> Hashes:
    return np.concatenate([np.empty(0, np.uint64), *arrays])


class InheritedSplits:
    """Changes the assignments of the training sources' rows by what the ancestors did with the same text."""

    def __init__(self, recipe: Recipe, task_format: TaskFormat, table: Table, ancestry: Ancestry) -> None:
        self._table = table
        self._ancestry = ancestry
        self._task_format = task_format
        self._store = ancestry.runs[0].store
        self._is_plain_text = recipe.task == "lm"
        self._blocks = {
            block: source.name for source in recipe.data.training_sources for block in table.blocks[source.name]
        }
        self._files = table.column("files", np.uint64)
        self._lines = table.column("lines", np.uint64)
        for unit, unit_spans in zip(table.inputs, table.spans, strict=True):
            for batch, spans in zip(clean_output.read_batches(unit.cleaned, "file", "line"), unit_spans, strict=True):
                self._files.write(batch["file"].to_numpy(), *spans)
                self._lines.write(batch["line"].to_numpy(), *spans)

    def _known(self, picks: Mapping[range, Mask | Indexes], *splits: str, champions_only: bool = False) -> Hashes:
        """Return the hashes of those picked rows that the ancestors had in these splits. It reads each shard once."""
        hashes = _joined(self._table.hashes.read(block)[pick] for block, pick in picks.items())
        return hashes[
            shards.among_hashes(hashes, self._ancestry.shards(*splits, champions_only=champions_only), self._store)
        ]

    def separate_new_from_old(self) -> None:
        """Drop what the champion has seen from the new sources, and what it has not from the old ones.

        A file that has changed is read into both, so that each of its rows counts once, and a deleted row never.
        """
        table = self._table
        new_blocks = [block for block, source in self._blocks.items() if source.endswith(NEW_SUFFIX)]
        if not (self._ancestry.is_refresh and new_blocks):
            return
        new_files = _joined(np.unique(self._files.read(block)) for block in new_blocks)
        in_new_files = {block: np.isin(self._files.read(block), new_files) for block in self._blocks}
        seen = self._known(in_new_files, "train", "validation", "test", champions_only=True)
        for block, in_new_file in in_new_files.items():
            is_misplaced = np.isin(table.hashes.read(block), seen) == (block in new_blocks)
            table.assignments.write(
                np.where(in_new_file & is_misplaced, DUPLICATE, table.assignments.read(block)), block
            )

    def _held_out(self, split: str) -> tuple[Hashes, Hashes]:
        """Return the hashes and the places of the rows that the ancestors had in a held-out split."""
        kept = self._ancestry.kept_documents if split == "validation" else []
        columns = [
            [np.array([getattr(document, name) for document in kept], np.uint64)] for name in ("hash", "file", "line")
        ]
        for rows in shards.read_each([shard.path for shard in self._ancestry.shards(split)], self._store):
            for parts, name in zip(columns, ("hash", "file", "line"), strict=True):
                parts.append(np.array(rows[name].to_numpy()))
        hashes, files, lines = map(_joined, columns)
        return hashes, _places(files, lines)

    def _learnt_under_other_rules(self, picks: Mapping[range, Indexes]) -> Hashes:
        """Return the hashes of those picked rows that an ancestor trained on, but may have read as another text."""
        if not self._task_format.reading_depends_on_rules:
            return _joined([])
        ancestry = self._ancestry.before_rules(self._task_format.rules_version)
        if not ancestry.runs:
            return _joined([])
        hashes, files, lines = (
            _joined(column.read(block)[pick] for block, pick in picks.items())
            for column in (self._table.hashes, self._files, self._lines)
        )
        places = _places(files, lines)
        is_learnt = np.zeros(len(hashes), bool)
        for rows in shards.read_each([shard.path for shard in ancestry.shards("train")], self._store):
            is_learnt |= np.isin(places, _places(rows["file"].to_numpy(), rows["line"].to_numpy()))
        return hashes[is_learnt]

    def keep_splits(self, shares: dict[int, float]) -> None:
        """Hold out what an ancestor held out, and nothing that one trained on.

        A row is known by its hash or, as a recipe may normalise it in another way, by its file and line. `shares` has
        this run's share of each split. Where that is 0, the rows are dropped instead.
        """
        table = self._table
        held_out = {TEST: self._held_out("test"), VALIDATION: self._held_out("validation")}
        shares_a_passage = self._find_shared_passages()
        wanted = {}
        for block in self._blocks:
            assignments = table.assignments.read(block)
            is_live = np.isin(assignments, (TRAIN, VALIDATION, TEST, FILTERED))
            assignments[np.isin(np.arange(block.start, block.stop), shares_a_passage) & (assignments == TRAIN)] = (
                OVERLAP
            )
            places = _places(self._files.read(block), self._lines.read(block))
            for code, (their_hashes, their_places) in held_out.items():
                is_theirs = np.isin(table.hashes.read(block), their_hashes) | np.isin(places, their_places)
                assignments[is_live & is_theirs] = code if shares[code] else OVERLAP
            is_kept_out = is_live & np.isin(assignments, (VALIDATION, TEST, OVERLAP))
            wanted[block] = np.flatnonzero(is_kept_out), assignments[is_kept_out]

        picks = {block: rows for block, (rows, _) in wanted.items()}
        learnt = _joined([self._known(picks, "train"), self._learnt_under_other_rules(picks)])
        learnt = np.setdiff1d(learnt, _joined(hashes for hashes, _ in held_out.values()))
        for block, (rows, codes) in wanted.items():
            assignments = table.assignments.read(block)
            assignments[rows] = np.where(np.isin(table.hashes.read(block)[rows], learnt), TRAIN, codes)
            table.assignments.write(assignments, block)

    def _find_shared_passages(self) -> Indexes:
        """Return the numbers of the chunks that share lines with held-out text.

        A long document that has grown, or that the held-out text was cut from, has its chunks end in other places.
        """
        table = self._table
        texts = (document.text for document in self._ancestry.kept_documents if self._is_plain_text)
        held_out_lines = {line for text in texts for line in text.splitlines() if len(line) >= _MIN_LINE_CHARS}
        if not held_out_lines:
            return np.empty(0, np.intp)
        is_chunk = table.column("is_inherited_chunk", bool)
        for block in table.all_blocks:
            is_chunk.write(table.rows(block).is_chunk, block)
        found = []
        for unit, unit_spans in zip(table.inputs, table.spans, strict=True):
            if not any(is_chunk.read(*spans).any() for spans in unit_spans):
                continue
            for batch, spans in zip(clean_output.read_batches(unit.cleaned, "text"), unit_spans, strict=True):
                chunks = is_chunk.read(*spans)
                numbers = np.concatenate([np.arange(span.start, span.stop) for span in spans])[chunks]
                for number, text in zip(numbers, batch["text"].filter(chunks).to_pylist(), strict=True):
                    if sum(map(len, held_out_lines.intersection(text.splitlines()))) >= _MIN_SHARED_CHARS:
                        found.append(number)
        return np.array(found, np.intp)
