"""A look at the sources' first rows, for `init` and `plan`: reading, parsing and encoding them outside the cache."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.workspace import Workspace
from . import report, tokenizer
from .read import readers
from .read.listing import Listing, list_source
from .read.retries import with_retries
from .read.rows import BAD_ROW, TOLERATED_BAD_ROWS, Row
from .read.streams import FileSlice
from .task_formats import TASK_FORMATS
from .task_formats.base import Dropped, EncodeStats, StructuredFormat

_FIRST_ROWS = 1000
_FIRST_CHARS = 2**20
_SPREAD_FILES = 16
_TOKENIZER_CHARS = 2**22

NamedRow = tuple[str, Row]
"""A row, with the name of its file or of its member of an archive."""


def first_rows(
    file: FileSlice, source: SourceConfig, columns: Sequence[str], notes: list[str], scale: float = 1
) -> list[NamedRow]:
    """Return a file's first 1,000 rows or first megabyte, times `scale`."""

    def read() -> list[NamedRow]:
        rows = []
        chars = 0
        for member, row in readers.read_member_rows(file, source, columns, notes):
            rows.append((member.name, row))
            chars += sum(len(str(cell)) for cell in row.cells.values())
            if len(rows) >= _FIRST_ROWS * scale or chars > _FIRST_CHARS * scale:
                break
        return rows

    return with_retries(file.name, read)


def spread_rows(listing: Listing, workspace: Workspace, notes: list[str], scale: float = 1) -> list[NamedRow]:
    """Return the first rows, with all their columns, of up to 16 files across a source. They split `scale`."""
    names = list(listing.urls)
    spread_names = {names[(len(names) - 1) * number // (_SPREAD_FILES - 1)] for number in range(_SPREAD_FILES)}
    files = listing.only(spread_names).files(workspace)
    return [row for file in files for row in first_rows(file, listing.source, [], notes, scale / len(spread_names))]


def tolerated_bad_rows(source: SourceConfig, rows: int) -> float:
    return max(TOLERATED_BAD_ROWS, source.max_bad_share * rows)


class SampledExample(NamedTuple):
    """A conversation or a pair in its stored form, and where it is from."""

    source: str
    file: str
    line: int
    stored: str


@dataclass
class Sample:
    """The examples in the first rows of each training source."""

    examples: list[SampledExample] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def spread(self, count: int) -> list[SampledExample]:
        """Return up to `count` examples, evenly spaced."""
        return self.examples[:: 1 + len(self.examples) // count]


def take_sample(recipe: Recipe, workspace: Workspace, scale: float) -> Sample:
    """Parse the first rows of a structured task's sources. A source whose rows are mostly bad is an InputError."""
    sample = Sample()
    for source in recipe.data.training_sources:
        listing = list_source(source, recipe.folder, workspace)
        rows = spread_rows(listing, workspace, [], scale)
        unused_columns: Counter[str] = Counter()
        warnings: Counter[str] = Counter()
        problems = []
        readable_files = set()
        for name, row in rows:
            try:
                for example in TASK_FORMATS[recipe.task].examples(row, listing.source):
                    sample.examples.append(SampledExample(source.name, name, row.line, example.stored))
                    unused_columns.update(example.unused_columns)
                    warnings.update(example.warnings)
            except Dropped as dropped:
                if dropped.reason == BAD_ROW:
                    problems.append((name, f"{name}, line {row.line}: {dropped.text}"))
                    continue
                warnings[f"dropped as {dropped.reason}"] += 1
            readable_files.add(name)
        for name, problem in problems:
            if name in listing.urls and name not in readable_files and source.max_bad_share < 1:
                advice = ". If that file is no data, give the others by a glob" if readable_files else ""
                raise InputError(problem + advice)
        if len(problems) > tolerated_bad_rows(source, len(rows)):
            _, problem = problems[0]
            raise InputError(f"{problem}. In all, {len(problems):,} of the first {len(rows):,} rows are unreadable")
        sentences = report.row_warnings(unused_columns, warnings)
        sample.warnings += [f"{source.name}, of {len(rows):,} rows looked at: {sentence}" for sentence in sentences]
    return sample


class SampleEncoder:
    """Encodes a sample as the pack stage would. Unless the tokenizer is pretrained, one is trained on the sample."""

    def __init__(self, recipe: Recipe, workspace: Workspace, sample: Sample) -> None:
        task_format = TASK_FORMATS[recipe.task]
        assert isinstance(task_format, StructuredFormat)
        self.token_columns = task_format.token_columns
        with tempfile.TemporaryDirectory() as folder:
            if recipe.tokenizer_in_use.path:
                tokenizer.pretrained_job(recipe, workspace).make(Path(folder))
            else:
                stride = 1 + sum(len(example.stored) for example in sample.examples) // _TOKENIZER_CHARS
                tokenizer.train(recipe, (example.stored for example in sample.examples[::stride]), Path(folder))
            self.tokenizer = TextTokenizer(Path(folder))
        self._stats = EncodeStats()
        self.drops: list[Dropped] = []
        settings = task_format.cache_settings("pack", recipe.data.sources[0], recipe)
        self._encode = task_format.example_encoder(self.tokenizer, settings, self._stats)

    def encode(self, examples: Sequence[SampledExample], *, required: bool) -> list[tuple[SampledExample, JsonDict]]:
        """Return each example that is not dropped, with its shard row. If `required`, at least one must be left."""
        rows = []
        for example in examples:
            try:
                rows.append((example, self._encode(example.stored, "train")))
            except Dropped as dropped:
                self.drops.append(dropped)
                why = f"{dropped.reason}: {dropped.text}" if dropped.text else dropped.reason
                self._stats.warnings[f"dropped as {why}"] += 1
        if required and not rows:
            raise InputError(
                f"none of the first examples can be trained on: {self._stats.warnings.most_common()[0][0]}"
            )
        return rows

    def warnings(self, total: int) -> list[str]:
        """Return what was dropped or is doubtful, among the `total` examples that were encoded."""
        return [f"of {total:,} examples tried: {text}" for text in report.row_warnings({}, self._stats.warnings)]
