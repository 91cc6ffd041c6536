"""The disk and the memory that the data stage will need, estimated from a dry run and from the head of each source.

The rates are measured ones: `benchmarks/scale.py` prints each estimate beside the real peak.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from pydantic import BaseModel

from ...errors import InputError
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage.workspace import Workspace
from .dedup import minhash
from .prepare import Prepared
from .read import readers
from .read.formats.columnar import parquet_metadata
from .read.listing import Listing, list_source
from .read.retries import with_retries
from .read.rows import Row
from .read.streams import FileSlice, is_remote, naming_the_file, open_url
from .read.work_units import SLICE_BYTES
from .sample import first_rows
from .sources import CleanedSource
from .task_formats import TASK_FORMATS
from .task_formats.base import Dropped, TaskFormat
from .workers import MIN_POOL_BYTES, worker_count

_HEAD_BYTES = 2**21
_HEAD_FILES = 16
_READ_BYTES = 2**16

_CLEAN_BYTES_PER_BYTE = 0.62
_CLEAN_BYTES_PER_ROW = 20
_SHARD_BYTES_PER_ROW = 38
_SCRATCH_BYTES_PER_ROW = 45  # of dedup, which has ended before any shard is written
_MINHASH_BYTES_PER_ROW = 112

_FLOW_MEMORY = 0.5e9  # with the Prefect server
_WORKER_MEMORY = 0.3e9
_LANGUAGE_MODEL_MEMORY = 0.17e9
_TRAINER_MEMORY_PER_BYTE = 12


class DataNeeds(BaseModel):
    """The estimated peaks of the data stage, in bytes, supposing that nothing is dropped."""

    disk: int
    memory: int
    """The memory of all its processes on this machine."""
    workers: int


class TextSize(NamedTuple):
    """An amount of clean text: its bytes, and the documents, conversations or pairs that they make."""

    bytes: float
    rows: float


def total_size(sizes: Iterable[TextSize]) -> TextSize:
    sizes = list(sizes)
    return TextSize(sum(size.bytes for size in sizes), sum(size.rows for size in sizes))


class _CountingReader:
    """Reads a file in small pieces, so that `count` is little ahead of what has been parsed."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.count = 0

    def read(self, size: int) -> bytes:
        data: bytes = self._file.read(min(size, _READ_BYTES))
        self.count += len(data)
        return data


def _text_of(rows: list[Row], source: SourceConfig, task_format: TaskFormat) -> TextSize:
    sizes = []
    for row in rows:
        with suppress(Dropped):
            sizes += [len(example.stored.encode(errors="replace")) for example in task_format.examples(row, source)]
    return TextSize(sum(sizes), len(sizes))


def _head(file: FileSlice, source: SourceConfig, task_format: TaskFormat) -> tuple[TextSize, float]:
    """Return the text in a file's first rows, and the part of the file's `text_size` that they take."""
    columns = task_format.input_columns(source)
    if file.is_archive or file.format in ("parquet", "arrow"):  # these are not read once, from front to back
        rows = [row for _, row in first_rows(file, source, columns, [])]
        text = _text_of(rows, source, task_format)
        if file.format != "parquet" or file.compression:
            return text, text.bytes
        metadata = parquet_metadata(file)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        size = sum(group.total_byte_size for group in groups) if file.size > SLICE_BYTES else file.size
        return text, size * len(rows) / max(1, metadata.num_rows)
    rows = []
    with naming_the_file(file), open_url(file.url) as stream:
        reader: Any = _CountingReader(stream)
        # A reader buffers ahead of the rows that it yields, but by the same amount right after each read.
        # So the rows between two such moments take the bytes that were read between them.
        marks: list[int] = []  # the bytes read at each such moment
        first_row = 0  # the row at the second of them
        for _, row in readers.read_member_rows(replace(file, stream=reader), source, columns, []):
            if not marks or marks[-1] < reader.count < file.size:
                marks.append(reader.count)
                if len(marks) == 2:
                    first_row = len(rows)
                elif len(marks) > 2 and (read := marks[-1] - marks[1]) > _HEAD_BYTES:
                    return _text_of(rows[first_row:], source, task_format), file.text_size * read / file.size
            rows.append(row)
    return _text_of(rows, source, task_format), file.text_size


def _heads(listing: Listing, task_format: TaskFormat, workspace: Workspace) -> Iterator[tuple[TextSize, float]]:
    """Yield the `_head` of the first file and, while the files are small and local, of the next ones."""
    left = _HEAD_BYTES
    for file in islice(listing.files(workspace), _HEAD_FILES):
        with suppress(InputError):  # the stage itself reports a bad file
            yield with_retries(file.name, partial(_head, file, listing.source, task_format))
        left -= file.size
        if left <= 0 or is_remote(file.url):
            return


def _input_bytes(listing: Listing, workspace: Workspace) -> float:
    """Return the `text_size` of all files. Remote ones are supposed to be like the first."""
    if listing.has_remote_files:
        return len(listing.urls) * next(listing.files(workspace)).text_size
    return sum(file.text_size for file in listing.all_files(workspace))


def _text_to_clean(source: SourceConfig, recipe: Recipe, dry_run: Prepared, workspace: Workspace) -> TextSize:
    input_bytes: float = sum(output.job.size for output in dry_run.sources[source.name].unrefined if not output.cached)
    if not input_bytes:
        return TextSize(0, 0)
    listing = list_source(source, recipe.folder, workspace)
    heads = list(_heads(listing, TASK_FORMATS[recipe.task], workspace))
    sample = total_size(text for text, _ in heads)
    if not sample.bytes:
        return TextSize(input_bytes, 1)
    if source.max_documents:  # the dry run has stopped at the first file that is not cleaned
        input_bytes = _input_bytes(listing, workspace)
    scale = min(input_bytes / sum(share for _, share in heads), (source.max_documents or math.inf) / sample.rows)
    return TextSize(sample.bytes * scale, sample.rows * scale)


def text_to_clean(recipe: Recipe, dry_run: Prepared, workspace: Workspace) -> dict[str, TextSize]:
    """Estimate the text that each source has yet to give, supposing that its filters drop nothing."""
    return {source.name: _text_to_clean(source, recipe, dry_run, workspace) for source in recipe.data.sources}


def _cleaned_text(source: CleanedSource) -> dict[str, TextSize]:
    """Return the text that is cleaned already, by its job's label. A refined output replaces the unrefined one."""
    built = (output for output in (*source.unrefined, *source.outputs) if output.cached)
    return {output.job.label: TextSize(output.counts["bytes"], output.counts["kept"]) for output in built}


def whole_text(dry_run: Prepared, to_clean: dict[str, TextSize]) -> dict[str, TextSize]:
    """Return each source's text, cleaned or not."""
    return {name: total_size([new, *_cleaned_text(dry_run.sources[name]).values()]) for name, new in to_clean.items()}


def data_needs(recipe: Recipe, dry_run: Prepared, to_clean: dict[str, TextSize]) -> DataNeeds:
    """Estimate what it takes to do the jobs that the dry run found missing."""
    pending = {(job.stage, job.name) for job in dry_run.stages if not job.cached}
    pending_stages = {stage for stage, _ in pending}
    cleaned = {label: size for source in dry_run.sources.values() for label, size in _cleaned_text(source).items()}
    new = total_size(to_clean.values())
    whole = whole_text(dry_run, to_clean).values()

    def text_for(stage: str, suffix: str = "") -> TextSize:
        return total_size([new, *(size for label, size in cleaned.items() if (stage, label + suffix) in pending)])

    # Groups of small files are cleaned whatever `max_documents` says.
    grouped_bytes = sum(
        output.job.size
        for source in dry_run.sources.values()
        for output, file_indexes in zip(source.unrefined, source.file_indexes, strict=True)
        if len(file_indexes) > 1 and not output.cached
    )
    kept = _CLEAN_BYTES_PER_BYTE * max(new.bytes, grouped_bytes) + _CLEAN_BYTES_PER_ROW * new.rows
    if recipe.data.dedup == "near":
        kept += _MINHASH_BYTES_PER_ROW * text_for("dedup", minhash.LABEL_SUFFIX).rows
    scratch = _SCRATCH_BYTES_PER_ROW * total_size(whole).rows if "dedup" in pending_stages else 0
    to_pack = text_for("pack")
    id_bytes = 2 if _vocab_size(recipe, dry_run) <= 2**16 else 4
    shards = id_bytes * to_pack.bytes / bytes_per_token(recipe, dry_run) + _SHARD_BYTES_PER_ROW * to_pack.rows

    compute = recipe.compute
    uses_pool = compute.dask or compute.workers != "auto" or to_pack.bytes > MIN_POOL_BYTES
    workers = worker_count(compute) if uses_pool else 1
    memory = _FLOW_MEMORY + workers * _WORKER_MEMORY
    if any(source.languages and to_clean[source.name].bytes for source in recipe.data.sources):
        memory += workers * _LANGUAGE_MODEL_MEMORY
    if "tokenizer" in pending_stages and recipe.tokenizer_in_use.kind == "bpe":
        memory += _TRAINER_MEMORY_PER_BYTE * sum(min(size.bytes, recipe.tokenizer.sample_bytes) for size in whole)
    return DataNeeds(disk=int(kept + max(scratch, shards)), memory=int(memory), workers=workers)


def _vocab_size(recipe: Recipe, dry_run: Prepared) -> int:
    return dry_run.vocab_size or recipe.tokenizer_in_use.vocab_size


def bytes_per_token(recipe: Recipe, dry_run: Prepared) -> float:
    """Guess the bytes of text in a token: 1 for characters or a vocabulary of 400, and up to 4 from 20,000 on."""
    if recipe.tokenizer_in_use.kind == "char":
        return 1
    return min(4, max(1, 0.75 * math.log(_vocab_size(recipe, dry_run) / 100)))
