"""The data report: what the data stage did, as JSON, as sentences and as Markdown."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from ...recipes.fields import JsonDict
from ...storage.formats.benchmark import PackedBenchmark
from ...storage.formats.dataset import Dataset, PreparedSource, Split
from ...storage.store import LocalStore, Store
from .benchmarks.report import overlap_sentence

HEADINGS = ("source", "read", "dropped", "train", "held out", "train tokens", "bytes/token", "unknown")


class SplitReport(TypedDict):
    """A split's counts, and the local paths of its shards."""

    documents: int
    tokens: int
    bytes: int
    shards: list[str]


class ExampleReport(TypedDict):
    """The start of a dropped document."""

    file: str
    line: int
    text: str
    address: NotRequired[str]


class SourceReport(TypedDict):
    """A source's counts. `dropped` and `examples` are by reason, and `edits` and `edit_examples` by kind."""

    commit: str | None
    read: int
    dropped: dict[str, int]
    examples: dict[str, list[ExampleReport]]
    edits: dict[str, int]
    edit_examples: dict[str, list[ExampleReport]]
    hosts: dict[str, int]
    classifier: JsonDict | None
    """Its Classifier."""
    truncated: int
    dropped_chunks: dict[str, int]
    filters: list[str]
    stopped_at: int | None
    closing_stretch: bool
    unused_columns: dict[str, int]
    warnings: list[str]
    train: SplitReport
    validation: SplitReport
    test: SplitReport
    bytes_per_token: float
    unknown_share: float


class DataReport(TypedDict):
    """A Dataset, as `prepare --json` prints it. `tokenizer` is a local folder."""

    tokenizer: str
    vocab_size: int
    validation_share: float
    overlap: dict[str, int]
    sources: dict[str, SourceReport]
    benchmarks: dict[str, JsonDict]
    """The PackedBenchmark of each that is scored or decontaminated."""


def _source_report(source: PreparedSource, store: Store) -> SourceReport:
    def split_report(split: Split) -> SplitReport:
        paths = [str(store.path(shard.path)) for shard in split.shards]
        return {"documents": split.documents, "tokens": split.tokens, "bytes": split.bytes, "shards": paths}

    examples = source.model_dump(include={"examples", "edit_examples"}, exclude_none=True)
    classifier = source.refinement.classifier
    return {
        "commit": source.commit,
        "read": source.read,
        "dropped": source.dropped,
        "examples": examples["examples"],
        "edits": source.edits,
        "edit_examples": examples["edit_examples"],
        "hosts": source.hosts,
        "classifier": classifier.model_dump() if classifier else None,
        "truncated": source.truncated,
        "dropped_chunks": source.dropped_chunks,
        "filters": source.filters,
        "stopped_at": source.stopped_at,
        "closing_stretch": source.closing_stretch,
        "unused_columns": source.unused_columns,
        "warnings": source.warnings,
        "train": split_report(source.train),
        "validation": split_report(source.validation),
        "test": split_report(source.test),
        "bytes_per_token": source.bytes_per_token,
        "unknown_share": source.unknown_share,
    }


def as_json(dataset: Dataset, store: Store) -> DataReport:
    return {
        "tokenizer": str(store.path(dataset.tokenizer)),
        "vocab_size": dataset.vocab_size,
        "validation_share": dataset.validation_share,
        "overlap": dataset.overlap,
        "sources": {name: _source_report(source, store) for name, source in dataset.sources.items()},
        "benchmarks": {name: packed.model_dump() for name, packed in _benchmarks(dataset).items()},
    }


def _benchmarks(dataset: Dataset) -> dict[str, PackedBenchmark]:
    return dataset.decontaminated | dataset.benchmarks


def table_row(name: str, source: SourceReport) -> list[str]:
    """Return a source's cells under HEADINGS."""
    train = source["train"]
    counts = (
        source["read"],
        sum(source["dropped"].values()),
        train["documents"],
        source["validation"]["documents"] + source["test"]["documents"],
        train["tokens"],
    )
    return [
        name,
        *(f"{count:,}" for count in counts),
        f"{source['bytes_per_token']:.2f}",
        f"{source['unknown_share']:.2%}",
    ]


def _source_sentence(name: str, source: PreparedSource) -> str:
    """Return a source's counts as a sum: read = dropped, by reason, + validation + test + train."""
    terms = [f"{count:,} {reason}" for reason, count in source.dropped.items()]
    terms += [
        f"{source.validation.documents:,} validation",
        *[f"{source.test.documents:,} test"] * bool(source.test.documents),
        f"{source.train.documents:,} train ({source.train.tokens:,} tokens)",
    ]
    unknown = f"; {source.unknown_share:.2%} of the tokens are unknown" if source.unknown_tokens else ""
    return f"{name}: {source.read:,} read = {' + '.join(terms)}{unknown}"


def row_warnings(unused_columns: Mapping[str, int], warnings: Mapping[str, int]) -> list[str]:
    """Return a sentence that names the unused columns, and one for each warning, with their numbers of rows."""

    def rows(count: int) -> str:
        return f"({count:,} row{'s' * (count != 1)})"

    columns = ", ".join(f"`{name[:40]}` {rows(count)}" for name, count in unused_columns.items())
    lines = [f"text that is not used: {columns}"] if columns else []
    return lines + [f"{warning} {rows(count)}" for warning, count in warnings.items()]


def remarks(name: str, source: SourceReport) -> list[str]:
    """Return what a source's counts do not show, a sentence for each."""
    lines = []
    if source["stopped_at"]:
        lines.append(f"reading stopped at max_documents ({source['stopped_at']:,}), so any later text is not counted")
    if source["truncated"]:
        lines.append(f"{source['truncated']:,} conversations are cut at model.context")
    if source["filters"]:
        lines.append(f"filters that ran: {', '.join(source['filters'])}")
    lines += [f"{count:,} {kind}" for kind, count in source["edits"].items()]
    if classifier := source["classifier"]:
        accuracy = "unknown" if classifier["accuracy"] is None else f"{classifier['accuracy']:.1%}"
        lines.append(
            f"the classifier learnt from {classifier['good']:,} good documents and {classifier['others']:,} others. "
            f"Its held-out accuracy is {accuracy}, and it keeps scores from {classifier['threshold']:.3f}"
        )
    if chunks := ", ".join(f"{count:,} {reason}" for reason, count in source["dropped_chunks"].items()):
        lines.append(f"chunks dropped from long documents that stay: {chunks}")
    if source["closing_stretch"]:
        tokens = source["validation"]["tokens"]
        lines.append(
            f"too few documents to hold out whole ones, so a closing stretch is held out ({tokens:,} tokens). "
            "Its document counts under train"
        )
    return [f"{name}: {line}" for line in lines] + [f"{name}: warning: {line}" for line in source["warnings"]]


def sentences(dataset: Dataset) -> list[str]:
    """Return the report as lines for a log: each source's counts and remarks, then the overlap with training."""
    lines = []
    for name, source in dataset.sources.items():
        lines += [_source_sentence(name, source), *remarks(name, _source_report(source, LocalStore(Path())))]
    for split, count in dataset.overlap.items():
        if total := sum(source.splits[split].documents for source in dataset.sources.values()):
            lines.append(
                f"{count:,} of {total:,} {split} pairs ({count / total:.1%}) share a side with the training files"
            )
    return lines + [overlap_sentence(name, packed) for name, packed in _benchmarks(dataset).items()]


def origin(example: Mapping[str, Any]) -> str:
    """Return where a document is from: its file and line and, for a web page, its address."""
    return f"{example['file']}:{example['line']}" + (f" {example['address']}" if example.get("address") else "")


def drop_counts(source: SourceReport) -> dict[str, str]:
    """Return, by reason, how many documents were dropped; or how many chunks, if only those have examples."""
    counts = {reason: f"{count:,}" for reason, count in source["dropped"].items()}
    chunks = {reason: count for reason, count in source["dropped_chunks"].items() if reason in source["examples"]}
    return counts | {reason: f"{count:,} chunk(s)" for reason, count in chunks.items() if reason not in counts}


def escape_markdown(text: str) -> str:
    """Return a user's text on one line, with a backslash before whatever could become markup or a link.

    An underscore inside a word is no markup, and stays as it is.
    """
    markup = r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[#+=-]|(?<=\d)[.)](?= )"
    return re.sub(markup, lambda match: f"\\{match[0]}", " ".join(text.split()))


def markdown_table(headings: tuple[str, ...], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *([escape_markdown(cell) for cell in cells] for cells in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def as_markdown(dataset: Dataset) -> str:
    drops = []
    sources = as_json(dataset, LocalStore(Path()))["sources"]
    for name, source in sources.items():
        for reason, count in drop_counts(source).items():
            examples = [[origin(example), example["text"]] for example in source["examples"].get(reason, [])]
            drops += [[name, reason, count, *cells] for cells in examples or [["", ""]]]
    tokens = sum(source.tokens for source in dataset.sources.values())
    held_out = 1 - sum(source.train.tokens for source in dataset.sources.values()) / max(1, tokens)
    sections = [
        "# Data report",
        f"{dataset.vocab_size:,} tokens in the vocabulary. Of the {tokens:,} tokens kept, {held_out:.2%} are held out.",
        markdown_table(HEADINGS, [table_row(name, source) for name, source in sources.items()]),
        *map(escape_markdown, sentences(dataset)),
        *(
            ["## Dropped", markdown_table(("source", "reason", "in all", "example from", "example"), drops)]
            if drops
            else []
        ),
    ]
    return "\n\n".join(sections) + "\n"
