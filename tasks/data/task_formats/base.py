"""What the data stages need to know of a task, and how they count what is dropped. Nothing here imports torch."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from ....recipes.fields import JsonDict
from ....recipes.schema import Recipe
from ....recipes.source import SourceConfig
from ....storage.formats.dataset import RULES_VERSION
from ....storage.formats.tokenizer import TextTokenizer
from ..filters import language
from ..filters.redaction import redact
from ..read.rows import BAD_ROW, Row
from .batch_encoder import BatchEncoder

REFUSED = "refused by the chat template"
EXPLAINED_REASONS = (BAD_ROW, REFUSED)
"""The drop reasons whose examples say what is wrong, in place of showing the text."""
STARTS_IN_DOCUMENT = "starting in mid-document"
"""The setting of a pack job whose first row gets no start token, since its document began in the unit before."""
EXAMPLES_PER_REASON = 3
EXAMPLE_CHARS = 120
_EXPLANATION_CHARS = 300


class Example(NamedTuple):
    """A document, a conversation or a sentence pair, as the clean stage filters and stores it."""

    stored: str
    """The text that is kept, and hashed for deduplication and the split. A conversation or pair is kept as JSON."""
    texts: list[str]
    """What the source's filters see. Each must pass."""
    line: int
    document_chars: int = 0
    """For a chunk of a long document: the length that `min_chars` judges, in place of the chunk's own."""
    unused_columns: Sequence[str] = ()
    """The row's columns that hold text, and that the example leaves out."""
    warnings: Sequence[str] = ()


class Dropped(Exception):
    """Raised to drop a row or an example. `text` is shown in the report, as an example of `reason`."""

    def __init__(self, reason: str, text: str = "", language_label: str | None = None) -> None:
        super().__init__(text)
        self.reason = reason
        self.text = text
        self.language_label = language_label


class BadRow(Dropped):
    """A row that cannot be read as the task's kind of example. Too many of them refuse the file."""

    def __init__(self, problem: str, column: str | None = None) -> None:
        super().__init__(BAD_ROW, problem)
        self.column = column  # the one that is at fault, if the row has the right columns


def why_bad(read: Callable[[], object]) -> str | None:
    """Return the problem, if `read` raises BadRow. A row that is dropped for another reason has none."""
    try:
        read()
    except Dropped as dropped:
        return dropped.text if isinstance(dropped, BadRow) else None
    return None


class Place(NamedTuple):
    """Where a document is from: the id of its file, its line and, for a web page, its URL."""

    file: int
    line: int
    address: str | None = None

    def example(self, text: str) -> "DropExample":
        example = DropExample(file=self.file, line=self.line, text=text.encode(errors="replace").decode())
        if self.address:
            example["address"] = self.address
        return example


class DropExample(TypedDict):
    """The start of a dropped document, with its Place."""

    file: int
    line: int
    text: str
    address: NotRequired[str]


class DropCounts(TypedDict):
    """How many documents a job dropped for each reason, and the first few of each."""

    dropped: dict[str, int]
    examples: dict[str, list[DropExample]]


def add_up(all_counts: Iterable[DropCounts]) -> DropCounts:
    """Return the sums of some jobs' counts, with the first examples of each reason."""
    dropped: Counter[str] = Counter()
    examples: dict[str, list[DropExample]] = {}
    for counts in all_counts:
        dropped.update(counts["dropped"])
        for reason, stored in counts["examples"].items():
            examples[reason] = (examples.get(reason, []) + stored)[:EXAMPLES_PER_REASON]
    return {"dropped": dict(dropped), "examples": examples}


class DropLog:
    """Collects a job's DropCounts."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[DropExample]] = {}

    def add(self, reason: str, place: Place, text: str, count: int = 1) -> None:
        self.counts[reason] += count
        examples = self.examples.setdefault(reason, [])
        if len(examples) < EXAMPLES_PER_REASON:
            max_chars = _EXPLANATION_CHARS if reason in EXPLAINED_REASONS else EXAMPLE_CHARS
            examples.append(place.example(text[:max_chars]))

    def summary(self) -> DropCounts:
        return {"dropped": dict(self.counts), "examples": self.examples}


class AssignedBatch(NamedTuple):
    """A batch of a clean output's documents, with a mask of the rows that the dedup stage assigned to each split."""

    documents: pa.RecordBatch
    split_masks: dict[str, NDArray[np.bool_]]


class EncodedBatch(NamedTuple):
    """Rows for one split's shard."""

    split: str
    rows: pa.RecordBatch


@dataclass
class EncodeStats:
    """What `TaskFormat.encode` reports besides its rows."""

    drops: DropLog = field(default_factory=DropLog)
    truncated: int = 0
    engine: str = "tokenizers"
    warnings: Counter[str] = field(default_factory=Counter)
    """For each warning, the number of examples that it applies to."""


@dataclass(frozen=True)
class TaskFormat:
    """A task, as the data stages see it: from a file's row to an Example, and from stored examples to shard rows.

    A subclass gives at least `parse`, `cache_settings` and `encode`. It is immutable, and is pickled to the workers.
    """

    rules_version: int = field(default=RULES_VERSION, kw_only=True)
    """An earlier one is for the data of a run that was prepared by it."""

    reading_depends_on_rules = False
    """Whether `parse` may make something else of a row under another `rules_version`."""

    holds_out_unfiltered = False
    """Whether validation and test are drawn from before the filters, which would leave only the easy examples."""

    @property
    def splits_by_prompt(self) -> bool:
        """Whether the hash of an example's `prompt_of`, and not its own, decides if it is held out."""
        return False

    def prompt_of(self, stored: str) -> str:
        """Return a text that the examples of one prompt share. It decides their split, so it must stay as it is."""
        raise NotImplementedError

    def input_columns(self, source: SourceConfig) -> list[str]:
        """Return the columns that every file must have, the text's first; or none, to decode all that it has."""
        return []

    def calibrated(self, rows: Iterator[Row], source: SourceConfig) -> "TaskFormat":
        """Return the format with which to clean a work unit. It may look at the unit's first rows."""
        return self

    def examples(self, row: Row, source: SourceConfig) -> Iterator[Example]:
        """Return the examples in any row that a reader yields. One that has a `problem` raises Dropped."""
        if row.problem:
            raise Dropped(row.reason, row.problem)
        return self.parse(row, source)

    def parse(self, row: Row, source: SourceConfig) -> Iterator[Example]:
        """Yield the examples in a row, normalised as the source asks. Raises BadRow, or Dropped."""
        raise NotImplementedError

    def drop_reason(self, example: Example, source: SourceConfig) -> str | None:
        """Return the task's own reason to drop a training example, or None. The source's filters run after it."""
        return None

    def filter_names(self, source: SourceConfig) -> list[str]:
        """Return the recipe keys behind `drop_reason` that are in force, for the report."""
        return []

    def plain_texts(self, stored: str) -> list[str]:
        """Return the texts in an example's stored form, as the tokenizer should learn them."""
        return [stored]

    def mismatched(self, stored: list[str], recipe: Recipe) -> tuple[list[str], list[str]] | None:
        """Return some examples, and each one's answer after the prompt of the next; or None if they have no prompts."""
        return None

    def holdout_target(self, examples: int, text_bytes: int) -> float:
        """Return the share of the examples that `data.validation: auto` aims to hold out: about 2 MB."""
        return 2_000_000 / max(1, text_bytes)

    def cache_settings(self, stage: str, source: SourceConfig, recipe: Recipe) -> JsonDict:
        """Return what the task adds to the settings of a `clean`, `dedup` or `pack` job, and so to its cache key.

        The one `dedup` job covers all sources, so its settings must not depend on `source`.
        """
        raise NotImplementedError

    def encode(
        self, batches: Iterator[AssignedBatch], encoder: BatchEncoder, settings: JsonDict, stats: EncodeStats
    ) -> Iterator[EncodedBatch]:
        """Tokenize a clean output's documents into shard rows. `settings` is `cache_settings` for `pack`."""
        raise NotImplementedError


def decoded(value: Any, column: str, source: SourceConfig) -> Any:
    """Return a binary cell as text in the source's encoding, and any other as it is."""
    try:
        return value.decode(source.encoding).removeprefix("\ufeff") if isinstance(value, bytes) else value
    except UnicodeError:
        raise BadRow(f"`{column}` holds bytes that are not {source.encoding} text; set `encoding`", column) from None


def normalise(text: str, source: SourceConfig) -> str:
    """Apply the source's `nfkc`, `collapse_whitespace` and `redact`."""
    text = unicodedata.normalize("NFKC", text) if source.nfkc else text
    text = " ".join(text.split()) if source.collapse_whitespace else text
    return redact(text, source.redact) if source.redact else text


def check_language_label(row: Row, source: SourceConfig, text: str) -> None:
    """Drop the row if the source filters by a language column, and the row's label there is not wanted."""
    if source.language and source.language.column is not None:
        label = str(row.get(source.language.column))
        if language.normal_label(label) not in language.kept_labels(source.language):
            raise Dropped("language", text, language_label=label)


EncodeExample = Callable[[str, str], JsonDict]
"""From a stored example and its split to a row: `tokens`, `bytes` and the task's own columns. Raises Dropped."""


def dump_json(value: object) -> str:
    """Return an example as JSON, to be hashed and held out like any text."""
    try:
        return orjson.dumps(value, default=lambda item: list(item) if isinstance(item, tuple) else str(item)).decode()
    except orjson.JSONEncodeError as error:
        problem = str(error)
    try:  # orjson has one error for every fault, and the standard library tells this one apart
        with suppress(RecursionError):
            json.dumps(value, ensure_ascii=False, skipkeys=True, default=str).encode()
    except UnicodeError:
        problem = "the text holds a lone surrogate"
    raise BadRow(problem)


class StructuredFormat(TaskFormat):
    """The format of conversations and of sentence pairs: an example is stored as JSON, and becomes one row of a shard.

    A subclass gives `plain_texts` and the next two methods, in place of `encode`.
    """

    token_columns: Sequence[str] = ("tokens",)
    """The shard's columns of token ids. `model.context` limits each by itself."""

    def shard_schema(self, vocab_size: int) -> pa.Schema:
        """Return the shards' schema, with the task's own columns."""
        raise NotImplementedError

    def example_encoder(self, tokenizer: TextTokenizer, settings: JsonDict, stats: EncodeStats) -> EncodeExample:
        """Return the function that encodes one example."""
        raise NotImplementedError

    def encode(
        self, batches: Iterator[AssignedBatch], encoder: BatchEncoder, settings: JsonDict, stats: EncodeStats
    ) -> Iterator[EncodedBatch]:
        schema = self.shard_schema(encoder.tokenizer.vocab_size)
        encode_example = self.example_encoder(encoder.tokenizer, settings, stats)
        for documents, split_masks in batches:
            for split, mask in split_masks.items():
                rows = []
                for document in documents.filter(mask).to_pylist():
                    try:
                        rows.append(document | encode_example(document["text"], split))
                    except Dropped as dropped:
                        shown = dropped.text or "\n".join(self.plain_texts(document["text"]))
                        stats.drops.add(dropped.reason, Place(document["file"], document["line"]), shown)
                if rows:
                    yield EncodedBatch(split, pa.RecordBatch.from_pylist(rows, schema))
