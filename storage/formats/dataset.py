"""The records of what the data stage made, and of the mixture in which a run reads it. Paths are store keys."""

from pydantic import BaseModel, Field

from .benchmark import PackedBenchmark

NEW_SUFFIX = " new"
"""In a refresh, it ends the name of the source that holds another one's new text."""
RULES_VERSION = 2
"""The version of the rules by which rows become shards. docs/formats.md says how the earlier one differs."""
_FEW_EXAMPLES = 30
_FEW_TOKENS = 2000


def file_id(content_hash: str) -> int:
    """Return the 64-bit number that stands for an input file in the shards' `file` column."""
    return int(content_hash[:16], 16)


class Shard(BaseModel):
    """One Arrow file of tokenized text. `documents` counts its rows, and `bytes` is their size in UTF-8."""

    path: str
    documents: int
    tokens: int
    bytes: int


class Split(BaseModel):
    """The shards of one split of a source: train, validation or test."""

    shards: list[Shard] = []
    further_chunks: int = 0
    """How many rows are chunks of a long document that is counted already, in this split or in training."""

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards) - self.further_chunks

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)


class InputFile(BaseModel):
    """A file that a source was read from."""

    name: str
    """Its path or URL, as the recipe would write it."""
    content: str
    """The hash of its content."""

    @property
    def id(self) -> int:
        return file_id(self.content)


class CleanUnit(BaseModel):
    """One output of the clean stage, and the files that it was read from."""

    folder: str
    files: list[int]
    """Indexes into the source's list of files."""


class DroppedExample(BaseModel):
    """The start of a dropped document, to show in the report."""

    file: str
    line: int
    text: str
    address: str | None = None
    """A web page's URL."""
    score: float | None = None
    """The classifier's score."""


class Classifier(BaseModel):
    """A source's learnt filter, and what it did."""

    model: str
    good: int
    others: int
    """`good` and `others` are how many texts of each class it learnt from."""
    accuracy: float | None
    """The balanced accuracy on a fifth of those texts, of a model that learnt from the other four fifths."""
    warnings: dict[str, int] = {}
    """Warnings about the rows of `like`, each with its number of rows."""
    threshold: float
    """The lowest score that is kept."""
    histogram: list[int]
    """The source's scores, in equal bins from 0 to 1."""
    near_the_cut: list[DroppedExample] = []
    """The documents just below and just above the threshold, by rising score."""


class Refinement(BaseModel):
    """What `boilerplate` and `classifier` learnt of a source."""

    folders: list[str] = []
    """The outputs from which the source's units were made."""
    common_lines: str | None = None
    classifier: Classifier | None = None

    def all_folders(self) -> list[str]:
        model = self.classifier.model if self.classifier else None
        return [folder for folder in (*self.folders, self.common_lines, model) if folder]


class PreparedSource(BaseModel):
    """What the data stage made of one source. Its counts add up: read = dropped + train + validation + test."""

    files: list[InputFile]
    units: list[CleanUnit]
    commit: str | None = None
    """The commit that was read, for a Hub dataset."""
    read: int
    dropped: dict[str, int]
    """How many documents were dropped, by reason."""
    examples: dict[str, list[DroppedExample]]
    unknown_tokens: int
    truncated: int = 0
    """How many conversations were cut at the context."""
    dropped_chunks: dict[str, int] = {}
    """How many chunks were dropped from long documents that stay, by reason."""
    filters: list[str] = []
    """The names of the filters that ran."""
    stopped_at: int | None = None
    """The source's `max_documents`, if reading reached it."""
    closing_stretch: bool = False
    """Whether its end is held out, since it has too few documents to hold out whole ones."""
    held_out_chunks: list[int] = []
    """The hashes of the held-out chunks of long documents."""
    dedup_version: int = Field(default=2, exclude_if=lambda version: version == 2)
    """The version of the dedup stage that split the source. A run's forks and refreshes split it the same way."""
    rules_version: int = Field(default=1, exclude_if=lambda version: version == 1)
    """The RULES_VERSION that made the source. A run's forks, refreshes and restored shards are made by the same."""
    unused_columns: dict[str, int] = {}
    """The columns that the task left out, each with the number of rows that had text there."""
    warnings: list[str] = []
    """Sentences on what was left out of the files, and on rows that may not teach what is meant."""
    edits: dict[str, int] = {}
    """How many lines were removed, or details replaced, by kind."""
    edit_examples: dict[str, list[DroppedExample]] = {}
    hosts: dict[str, int] = {}
    """The commonest hosts of the web pages that passed the filters. Only each unit's commonest are counted."""
    refinement: Refinement = Refinement()
    train: Split
    validation: Split
    test: Split = Split()

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def tokens(self) -> int:
        return sum(split.tokens for split in self.splits.values())

    @property
    def bytes_per_token(self) -> float:
        return sum(split.bytes for split in self.splits.values()) / max(1, self.tokens)

    @property
    def unknown_share(self) -> float:
        return self.unknown_tokens / max(1, self.tokens)


class Dataset(BaseModel):
    """The result of the data stage: a tokenizer, and each source's shards. A run stores it as `dataset.json`."""

    tokenizer: str
    vocab_size: int
    validation_share: float
    sources: dict[str, PreparedSource]
    overlap: dict[str, int] = {}
    """For each held-out split, how many of its pairs share a sentence with a training pair."""
    benchmarks: dict[str, PackedBenchmark] = {}
    """The benchmarks of `eval.benchmarks`, by name."""
    decontaminated: dict[str, PackedBenchmark] = {}
    """The benchmarks of `data.decontaminate`, by name."""
    ancestors: list[str] = Field(default=[], exclude_if=lambda names: not names)
    """The earlier runs whose splits this one keeps to, nearest first."""

    @property
    def rules_version(self) -> int:
        """The RULES_VERSION that made the sources. They all have the same."""
        return min(source.rules_version for source in self.sources.values())

    def scarcity(self, task: str) -> str | None:
        """Say how little validation text there is, if that is some, but too little for a score to be trusted."""
        held_out = [shard for split in self.validation().values() for shard in split.shards]
        rows = sum(shard.documents for shard in held_out)
        tokens = sum(shard.tokens for shard in held_out)
        if task == "lm":
            return f"only {tokens:,} tokens are held out" if 0 < tokens < _FEW_TOKENS else None
        return f"only {rows} example(s) are held out" if 0 < rows < _FEW_EXAMPLES else None

    def validation(self) -> dict[str, Split]:
        """Return each source's validation split."""
        return {name: source.validation for name, source in self.sources.items()}

    def shards(self) -> list[Shard]:
        """Return the shards of all sources and splits."""
        return [shard for source in self.sources.values() for split in source.splits.values() for shard in split.shards]

    def training_shards(self) -> list[Shard]:
        return [shard for source in self.sources.values() for shard in source.train.shards]

    def shard_folders(self) -> set[str]:
        """Return the keys of the pack outputs that hold the shards."""
        return {shard.path.rpartition("/")[0] for shard in self.shards()}


class PoolLimits(BaseModel):
    """How much of a source is shuffled together at a time. `modeling/data/pools.py` has the method."""

    shards: int
    rows: int
    """The limit for conversations and pairs, since a rank holds an index of a pool's rows."""


class MixtureSource(BaseModel):
    """A source's training shards, and its weight in one phase of the mixture."""

    name: str
    weight: float
    shards: list[Shard]
    position: int = 0
    """How many samples were drawn from this source before the phase began."""
    pool_limits: PoolLimits
    pool_batches: list[int] | None = None
    """For pairs: the batches in each pool, so that a rank need not count them. None if they are not counted."""


class MixturePhase(BaseModel):
    """The data mixture from one step on. A run stores a list of these as `plan.json`; a fork may add to it."""

    first_step: int
    batch_size: int
    """Samples in each step."""
    sources: list[MixtureSource]
