"""The data report: a Dataset's counts as JSON, as sentences and as Markdown."""

import re
from collections.abc import Mapping

from ...recipes.fields import JsonDict
from ...storage.formats.dataset import Dataset, PreparedSource
from ...storage.store import Store
from .benchmarks.report import overlap_sentences

HEADINGS = ("source", "read", "dropped", "train", "held out", "train tokens", "bytes/token", "unknown")

# What a source's record has for later runs, and not for people.
_INTERNAL_FIELDS = {"files", "units", "held_out_chunks", "refinement", "unknown_tokens", "rules_version"}


def source_as_json(source: PreparedSource, store: Store) -> JsonDict:
    """Return a source's record as `prepare --json` prints it: with each split's totals, and its shards' paths."""
    fields = source.model_dump(exclude=_INTERNAL_FIELDS | source.splits.keys())
    fields |= source.model_dump(include={"examples", "edit_examples"}, exclude_none=True)
    fields |= source.refinement.model_dump(include={"classifier"})
    for name, split in source.splits.items():
        paths = [str(store.path(shard.path)) for shard in split.shards]
        fields[name] = {"documents": split.documents, "tokens": split.tokens, "bytes": split.bytes, "shards": paths}
    return fields | {"bytes_per_token": source.bytes_per_token, "unknown_share": source.unknown_share}


def table_rows(dataset: Dataset) -> list[list[str]]:
    """Return each source's cells under HEADINGS."""
    rows = []
    for name, source in dataset.sources.items():
        held_out = source.validation.documents + source.test.documents
        counts = (source.read, sum(source.dropped.values()), source.train.documents, held_out, source.train.tokens)
        cells = [f"{count:,}" for count in counts]
        rows.append([name, *cells, f"{source.bytes_per_token:.2f}", f"{source.unknown_share:.2%}"])
    return rows


def row_warnings(unused_columns: Mapping[str, int], warnings: Mapping[str, int]) -> list[str]:
    """Return a sentence that names the unused columns, and one for each warning, with their numbers of rows."""

    def rows(count: int) -> str:
        return "(1 row)" if count == 1 else f"({count:,} rows)"

    columns = ", ".join(f"`{name[:40]}` {rows(count)}" for name, count in unused_columns.items())
    lines = [f"text that is not used: {columns}"] if columns else []
    return lines + [f"{warning} {rows(count)}" for warning, count in warnings.items()]


def remarks(name: str, source: PreparedSource) -> list[str]:
    """Return a sentence for each thing that a source's counts do not show."""
    lines = []
    if source.stopped_at:
        lines.append(f"reading stopped at max_documents ({source.stopped_at:,}), so any later text is not counted")
    if source.truncated:
        lines.append(f"{source.truncated:,} conversations are cut at model.context")
    if source.filters:
        lines.append(f"filters that ran: {', '.join(source.filters)}")
    lines += [f"{count:,} {kind}" for kind, count in source.edits.items()]
    if classifier := source.refinement.classifier:
        accuracy = "unknown" if classifier.accuracy is None else f"{classifier.accuracy:.1%}"
        lines.append(
            f"the classifier learnt from {classifier.good:,} good documents and {classifier.others:,} others. "
            f"Its held-out accuracy is {accuracy}, and it keeps scores from {classifier.threshold:.3f}"
        )
    if chunks := ", ".join(f"{count:,} {reason}" for reason, count in source.dropped_chunks.items()):
        lines.append(f"chunks dropped from long documents that stay: {chunks}")
    if source.closing_stretch:
        counted = ". Its document counts under train" if source.train.documents else ""
        lines.append(
            "too few documents to hold out whole ones, so a closing stretch is held out "
            f"({source.validation.tokens:,} tokens){counted}"
        )
    lines += [f"warning: {warning}" for warning in source.warnings]
    return [f"{name}: {line}" for line in lines]


def _source_sentence(name: str, source: PreparedSource) -> str:
    """Return a source's counts as a sum: read = dropped, by reason, + validation + test + train."""
    terms = [f"{count:,} {reason}" for reason, count in source.dropped.items()]
    terms.append(f"{source.validation.documents:,} validation")
    if source.test.documents:
        terms.append(f"{source.test.documents:,} test")
    terms.append(f"{source.train.documents:,} train ({source.train.tokens:,} tokens)")
    unknown = f"; {source.unknown_share:.2%} of the tokens are unknown" if source.unknown_tokens else ""
    return f"{name}: {source.read:,} read = {' + '.join(terms)}{unknown}"


def benchmark_sentences(dataset: Dataset) -> list[str]:
    """Return a sentence on each benchmark's overlap with the training text."""
    return overlap_sentences(dataset.decontaminated | dataset.benchmarks)


def sentences(dataset: Dataset) -> list[str]:
    """Return the report as lines for a log: each source's counts and remarks, then the overlap with training."""
    lines = []
    for name, source in dataset.sources.items():
        lines += [_source_sentence(name, source), *remarks(name, source)]
    for split, count in dataset.overlap.items():
        if total := sum(source.splits[split].documents for source in dataset.sources.values()):
            lines.append(
                f"{count:,} of {total:,} {split} pairs ({count / total:.1%}) share a side with the training files"
            )
    return lines + benchmark_sentences(dataset)


def origin(file: str, line: int, address: str | None) -> str:
    """Return where a document is from: its file and line and, for a web page, its address."""
    return f"{file}:{line} {address}" if address else f"{file}:{line}"


def drop_counts(source: PreparedSource) -> dict[str, str]:
    """Return how many documents were dropped for each reason. A reason that dropped only chunks counts those."""
    counts = {reason: f"{count:,}" for reason, count in source.dropped.items()}
    for reason, count in source.dropped_chunks.items():
        if reason in source.examples:
            counts.setdefault(reason, f"{count:,} chunk(s)")
    return counts


def escape_markdown(text: str) -> str:
    """Return a user's text on one line, with a backslash before whatever could become markup or a link.

    An underscore inside a word is no markup, and stays as it is.
    """
    markup = r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[#+=-]|(?<=\d)[.)](?= )"
    return re.sub(markup, lambda match: f"\\{match[0]}", " ".join(text.split()))


def markdown_table(headings: tuple[str, ...], rows: list[list[str]]) -> str:
    escaped_rows = [[escape_markdown(cell) for cell in cells] for cells in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *escaped_rows))


def as_markdown(dataset: Dataset) -> str:
    tokens = sum(source.tokens for source in dataset.sources.values())
    held_out = 1 - sum(source.train.tokens for source in dataset.sources.values()) / max(1, tokens)
    sections = [
        "# Data report",
        f"{dataset.vocab_size:,} tokens in the vocabulary. Of the {tokens:,} tokens kept, {held_out:.2%} are held out.",
        markdown_table(HEADINGS, table_rows(dataset)),
        *map(escape_markdown, sentences(dataset)),
    ]
    drops = []
    for name, source in dataset.sources.items():
        for reason, count in drop_counts(source).items():
            examples = source.examples.get(reason, [])
            for example in examples:
                drops.append([name, reason, count, origin(example.file, example.line, example.address), example.text])
            if not examples:
                drops.append([name, reason, count, "", ""])
    if drops:
        sections += ["## Dropped", markdown_table(("source", "reason", "in all", "example from", "example"), drops)]
    return "\n\n".join(sections) + "\n"
