"""What a classifier learns from: samples of its `like` files and of its source, chosen by the texts' hashes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import islice
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from ....errors import InputError
from ....recipes.source import SourceConfig
from ....storage.workspace import Workspace
from .. import clean_output
from ..clean_output import CleanOutput
from ..read import readers
from ..read.listing import list_source
from ..read.rows import missing_column_error
from ..task_formats.base import BadRow, Dropped
from ..task_formats.lm import LMFormat

MAX_EXAMPLES = 3000
MIN_EXAMPLES = 10

_CHECKED_EXAMPLES = 50
_EXAMPLE_CHARS = 4000
_SEED = 1  # with the seed of the stored hashes, the sample would be the validation split
_LABEL_WORDS = {"true": 1, "yes": 1, "good": 1, "false": 0, "no": 0, "bad": 0}

Labelled = tuple[str, float]


def _sample(examples: Iterable[Labelled], count: int) -> list[Labelled]:
    """Return the middle parts of up to `count` different texts. The sample does not depend on their order."""
    heap: list[tuple[int, str, float]] = []
    seen = set()
    for text, label in examples:
        key = xxh3_64_intdigest(text.encode(errors="replace"), _SEED)
        if key not in seen and (len(heap) < count or key > heap[0][0]):
            seen.add(key)
            start = max(0, (len(text) - _EXAMPLE_CHARS) // 2)
            heappush(heap, (key, text[start : start + _EXAMPLE_CHARS].encode(errors="replace").decode(), label))
            if len(heap) > count:
                heappop(heap)
    return [(text, label) for _, text, label in sorted(heap)]


def _label(cell: Any, column: str) -> float:
    try:
        label = float(_LABEL_WORDS.get(str(cell).strip().lower(), cell))
    except (TypeError, ValueError):
        label = math.nan
    if not math.isfinite(label):
        raise BadRow(f"`{column}` is {cell!r:.60}; a label is a number, or one of {', '.join(_LABEL_WORDS)}")
    return label


def of_source(outputs: list[CleanOutput]) -> list[str]:
    """Return a sample of the texts in a source's clean outputs."""
    batches = (batch for output in outputs for batch in clean_output.read_batches(output, "text"))
    texts = ((text, 0.0) for batch in batches for text in batch["text"].to_pylist())
    return [text for text, _ in _sample(texts, MAX_EXAMPLES)]


class LikeFiles:
    """The files of a source's `classifier.like`. With a `column` of labels they hold bad examples too."""

    def __init__(self, source: SourceConfig, folder: Path, workspace: Workspace) -> None:
        like = source.like_source()
        assert like and source.classifier
        self.source = like
        self.column = source.classifier.label
        self.files = list_source(like, folder, workspace).all_files(workspace)

    def check(self) -> None:
        """Raise for the faults that the first examples show."""
        first = list(islice(self._read(Counter()), _CHECKED_EXAMPLES))
        if len(first) < _CHECKED_EXAMPLES:
            self._classes(first)

    def sample(self) -> tuple[list[str], list[str], Counter[str]]:
        """Return the good texts, the bad ones, and the rows' warnings."""
        warnings: Counter[str] = Counter()
        return *self._classes(self._read(warnings)), warnings

    def _read(self, warnings: Counter[str]) -> Iterator[Labelled]:
        """Yield each text that is not blank, with its label. A row that cannot be read is an InputError."""
        column = self.column
        columns = [self.source.text, column] if column else [self.source.text]
        for file in self.files:
            for member, row in readers.read_member_rows(file, self.source, columns, []):
                if column and not row.problem and not row.has(column):
                    raise missing_column_error(member, column, list(row.flat_cells()))
                try:
                    for example in LMFormat().examples(row, self.source):
                        warnings.update(example.warnings)
                        if example.stored.strip():
                            yield example.stored, _label(row.get(column), column) if column else 1
                except Dropped as dropped:
                    if isinstance(dropped, BadRow) or row.is_bad:
                        raise InputError(f"classifier.like: {member.name}, line {row.line}: {dropped.text}") from None

    def _classes(self, labelled: Iterable[Labelled]) -> tuple[list[str], list[str]]:
        """Return a sample's good and bad texts, or refuse too few of them. A label above the mean is good."""
        examples = _sample(labelled, MAX_EXAMPLES * (2 if self.column else 1))
        mean = math.fsum(label for _, label in examples) / max(1, len(examples)) if self.column else 0
        good = [text for text, label in examples if label > mean]
        bad = [text for text, label in examples if label <= mean]
        if len(good) >= MIN_EXAMPLES and (not self.column or len(bad) >= MIN_EXAMPLES):
            return good, bad
        amount = f"{len(good):,} good and {len(bad):,} bad" if self.column else f"{len(good):,}"
        least = f"{MIN_EXAMPLES} of each" if self.column else MIN_EXAMPLES
        is_text = self.files[0].format == "text"
        hint = ". To cut a text file up, set `classifier.documents: paragraph`" if is_text else ""
        raise InputError(
            f"source {self.source.name!r}: classifier.like has {amount} different document(s), and needs at least "
            f"{least}; a few hundred are better{hint}"
        )
