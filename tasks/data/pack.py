"""The pack stage: tokenize the documents that a unit keeps, into one shard for each split."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

import pyarrow as pa

from ...recipes.fields import JsonDict
from ...storage import files
from ...storage.cache import Job, Output
from ...storage.formats.tokenizer import FILES, TextTokenizer
from . import clean_output
from .clean_output import CleanOutput
from .dedup.units import SPLITS, DedupedUnit
from .jobs import JobRunner
from .task_formats.base import STARTS_IN_DOCUMENT, AssignedBatch, DropCounts, EncodedBatch, EncodeStats, TaskFormat
from .task_formats.batch_encoder import BatchEncoder, EngineMismatch
from .tokenizer import TokenizerOutput

VERSION = 2
_ASSIGNMENTS_INPUT = "its list of dropped and held-out documents"  # the label of the input from dedup


class PackCounts(DropCounts):
    """What a pack job did. Each split that has a shard is a further key, with its `documents`, `tokens` and `bytes`."""

    unknown_tokens: int
    engine: str
    truncated: int
    warnings: dict[str, int]


PackOutput = Output[PackCounts]


def _digest(tokenizer: TokenizerOutput) -> str:
    """Return a hash of the tokenizer's content, so that an identical new tokenizer repacks nothing."""
    return files.digest([tokenizer.manifest.files[name].sha256 for name in FILES])


def _unit_settings(
    cleaned: CleanOutput, tokenizer: TokenizerOutput, task_format: TaskFormat, settings: JsonDict
) -> JsonDict:
    """Add STARTS_IN_DOCUMENT to a source's settings, but only where it changes the shards: it is in the cache key."""
    goes_on = task_format.rules_version > 1 and cleaned.counts["starts_in_document"]
    if goes_on and load_tokenizer(tokenizer).start_ids(settings.get("bos", False)):
        return settings | {STARTS_IN_DOCUMENT: True}
    return settings


def job(unit: DedupedUnit, tokenizer: TokenizerOutput, task_format: TaskFormat, settings: JsonDict) -> Job[PackCounts]:
    """Return the job that packs one unit. `settings` is the format's `cache_settings` for this stage."""
    digest = _digest(tokenizer)
    settings = _unit_settings(unit.cleaned, tokenizer, task_format, settings)
    make = partial(_make, unit, tokenizer.fetcher(), digest, task_format, settings)
    inputs = {_ASSIGNMENTS_INPUT: unit.counts["digest"], "the tokenizer": digest}
    return clean_output.job_on(unit.cleaned, "pack", VERSION, inputs, settings, make)


def predict(
    cleaned: CleanOutput,
    tokenizer: TokenizerOutput | None,
    task_format: TaskFormat,
    settings: JsonDict,
    runner: JobRunner,
) -> tuple[bool, str]:
    """Say whether a unit's shards will be cached, and why, in a dry run that cannot yet compute their key."""
    if not cleaned.cached:
        return False, cleaned.reason
    if tokenizer is None:
        return False, "the tokenizer may change"
    known = (cleaned.job.key, _digest(tokenizer), _unit_settings(cleaned, tokenizer, task_format, settings))
    for location, earlier in runner.cache.with_label("pack", cleaned.job.label):
        made_from = (earlier.inputs["its text"], earlier.inputs["the tokenizer"], earlier.settings)
        if made_from == known and not runner.workspace.find_corruption(location):
            return True, f"unchanged, unless {_ASSIGNMENTS_INPUT} changes"
    return False, "it is not yet packed in this way"


@lru_cache(maxsize=1)
def _load_encoder(folder: Path, digest: str) -> BatchEncoder:
    """Return the encoder, kept from job to job: loading costs as much as encoding megabytes. `digest` keys that."""
    return BatchEncoder(TextTokenizer(folder))


def load_tokenizer(tokenizer: TokenizerOutput) -> TextTokenizer:
    return _load_encoder(tokenizer.fetcher()(), _digest(tokenizer)).tokenizer


def _make(
    unit: DedupedUnit,
    fetch_tokenizer: Callable[[], Path],
    digest: str,
    task_format: TaskFormat,
    settings: JsonDict,
    out: Path,
) -> PackCounts:
    """Pack the unit into `out`. If the fast tokenizer fails a spot check, start again with the reference."""

    def pack_with(encoder: BatchEncoder) -> PackCounts:
        batches = (
            AssignedBatch(documents, {split: assignments == code for split, code in SPLITS.items()})
            for documents, assignments in unit.batches(*clean_output.SCHEMA.names)
        )
        stats = EncodeStats()
        encoded = task_format.encode(batches, encoder, settings, stats)
        sizes, unknown_tokens = _write_shards(encoded, encoder.tokenizer.unk, out)
        totals = {"unknown_tokens": unknown_tokens, "engine": stats.engine, "truncated": stats.truncated}
        return cast(PackCounts, {**sizes, **totals, **stats.drops.summary(), "warnings": dict(stats.warnings)})

    encoder = _load_encoder(fetch_tokenizer(), digest)
    try:
        return pack_with(encoder)
    except EngineMismatch:
        return pack_with(BatchEncoder(encoder.tokenizer, fast=False))


def _write_shards(batches: Iterator[EncodedBatch], unk: int | None, out: Path) -> tuple[JsonDict, int]:
    """Write `SPLIT.arrow` for each split that gets rows. Return each one's counts, and the number of unknown tokens."""
    writers: dict[str, Any] = {}
    sizes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    unknown_tokens = 0
    with ExitStack() as stack:
        for split, rows in batches:
            if split not in writers:
                writers[split] = stack.enter_context(pa.ipc.new_file(str(out / f"{split}.arrow"), rows.schema))
            writers[split].write_batch(rows)
            ids = rows["tokens"].flatten().to_numpy()
            sizes[split].update(documents=len(rows), tokens=len(ids), bytes=int(rows["bytes"].to_numpy().sum()))
            if unk is not None:
                unknown_tokens += int((ids == unk).sum())
    return sizes, unknown_tokens
