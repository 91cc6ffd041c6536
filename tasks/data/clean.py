"""The clean stage: read a work unit, filter its documents, and store the text of those that stay, with its hash."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NotRequired

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ...errors import BadFile, InputError, KilnError
from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage import files
from ...storage.cache import Job, Output
from ...storage.formats.dataset import InputFile
from .filters import language
from .filters.registry import Filter, FilterFailed, build_filters, user_filter_file
from .read import archives, readers
from .read.rows import Row, missing_column_error
from .read.streams import FileSlice, file_stamp, is_remote, with_retries
from .read.work_units import WorkUnit
from .task_formats.base import BAD_ROW, EXAMPLE_CHARS, BadRow, DropCounts, DropLog, Dropped, Example, TaskFormat
from .task_formats.registry import TASK_FORMATS

VERSION = 2
FILE = "documents.arrow"
SCHEMA = pa.schema(
    {
        "text": pa.large_string(),
        "bytes": pa.uint32(),
        "hash": pa.uint64(),
        "file": pa.uint64(),
        "line": pa.uint64(),  # in an archive, plus the member's number times _LINES_PER_MEMBER
        "last": pa.bool_(),  # a long document has a row for each chunk, and this is true for the last that stays
    }
)

_REJECTIONS_FILE = "rejected.npy"
MEMBERS_FILE = "members.json"
_LINES_PER_MEMBER = 2**32
_MAX_UNUSED_COLUMNS = 50
_BATCH_BYTES = 2**22
_BATCH_ROWS = 2**15
_TOLERATED_BAD_ROWS = 5
_EARLY_CHECK_ROWS = 1000
_KEYS_OF_OTHER_STAGES = {"name", "files", "hub", "format", "eos", "separator", "weight", "repeat"}


class CleanCounts(DropCounts):
    """What a clean job did. Outputs of version 1 lack the optional keys."""

    kept: int
    """The rows of its file."""
    bytes: int
    other_languages: dict[str, int]
    """A sample of the languages that the language filter dropped."""
    documents: NotRequired[int]
    """The documents that passed the filters and end in this unit."""
    dropped_chunks: NotRequired[dict[str, int]]
    rejections: NotRequired[list[str]]
    """The reasons that `read_rejections` numbers."""
    unused_columns: NotRequired[dict[str, int]]
    """How many rows had text in each column that the task left out."""
    warnings: NotRequired[dict[str, int]]
    """How many rows each is true of."""
    notes: NotRequired[list[str]]
    """Sentences on the members of its archives that are left out."""


CleanOutput = Output[CleanCounts]


def cache_settings(source: SourceConfig, recipe: Recipe) -> JsonDict:
    """Return the settings that shape a source's clean output. Defaults are left out, so a new key changes no cache."""
    settings = source.model_dump(mode="json", exclude=_KEYS_OF_OTHER_STAGES, exclude_defaults=True)
    if source.is_aligned_files:  # these are paths, and files are known by their content
        del settings["source"], settings["target"]
    if source.language:
        settings["language"]["keep"] = language.kept_labels(source.language)
    if source.filters:
        paths = {name: user_filter_file(name, recipe.code_folder) for name in source.filters}
        settings["filter source"] = {name: files.sha256(path)[:12] for name, path in paths.items()}
    return settings | TASK_FORMATS[recipe.task].cache_settings("clean", source, recipe)


def job(source: SourceConfig, unit: WorkUnit, settings: JsonDict, recipe: Recipe) -> Job[CleanCounts]:
    """Return the job that cleans one unit. `settings` is the source's `cache_settings`."""
    # Only a unit that may alone exceed `max_documents` stops there, and has the limit in its cache key.
    # A group cannot stop early, since its files are not in the source's order.
    limit = source.max_documents
    if limit and (unit.grouped or (unit.slices[0].rows or limit + 1) <= limit):
        settings = {key: value for key, value in settings.items() if key != "max_documents"}
        limit = None
    if source.format != "auto" and any(file.is_archive for file in unit.slices):
        settings = settings | {"format": source.format}  # of the members
    inputs = {file.name: files.digest([file.content, file.format, file.compression, file.span]) for file in unit.slices}
    make = partial(_make, source, TASK_FORMATS[recipe.task], unit, limit, recipe.code_folder)
    label = f"{source.name}: {unit.name}"
    reads_local_files = bool(source.filters) or not all(is_remote(file.url) for file in unit.slices)
    return Job("clean", VERSION, source.name, label, inputs, settings, make, unit.text_size, reads_local_files)


def read_batches(output: CleanOutput, *columns: str) -> Iterator[pa.RecordBatch]:
    """Yield a clean output's documents, a few megabytes at a time. Only the named columns are decompressed."""
    options = pa.ipc.IpcReadOptions(included_fields=[SCHEMA.names.index(name) for name in columns], use_threads=False)
    with pa.OSFile(str(output.file(FILE))) as file:
        reader = pa.ipc.open_file(file, options=options)
        for index in range(reader.num_record_batches):
            yield reader.get_batch(index)


def read_row(output: CleanOutput, row: int) -> JsonDict:
    """Return one of a clean output's documents, by its index."""
    for batch in read_batches(output, *SCHEMA.names):
        if row < len(batch):
            break
        row -= len(batch)
    document: JsonDict = batch.slice(row, 1).to_pylist()[0]
    return document


def read_rejections(output: CleanOutput) -> NDArray[np.int32]:
    """Return, for each row, 0 if it passed the filters, or else 1 + the index of its reason in `rejections`.

    Only a format that holds out unfiltered examples stores the others.
    """
    if not output.counts.get("rejections"):
        return np.zeros(output.counts["kept"], np.int32)
    rejections: NDArray[np.int32] = np.load(output.file(_REJECTIONS_FILE), mmap_mode="r")
    return rejections


@lru_cache(maxsize=4)
def _member_names(path: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = files.read_json(path, {})
    return names


def start_of_member(line: int) -> int:
    """Return the stored `line` that stands before the first of the same file, or of the same member of an archive."""
    return line - line % _LINES_PER_MEMBER


def locate(file: InputFile, line: int, member_lists: Iterable[Path]) -> tuple[str, int]:
    """Return the name and the line that a stored `line` of a file stands for: in an archive, those of its member.

    `member_lists` are clean outputs' MEMBERS_FILEs. If none has the archive's names, a member goes by its number.
    """
    member, line = divmod(line, _LINES_PER_MEMBER)
    if not member:
        return file.name, line
    names = next(filter(None, (_member_names(path).get(str(file.id)) for path in member_lists)), None)
    return file.name + (names[member - 1] if names else f", member {member}"), line


def _first_rows(unit: WorkUnit, source: SourceConfig, task_format: TaskFormat) -> Iterator[Row]:
    """Yield the unit's rows up to any fault, which is left for the real reading to report."""
    with suppress(InputError):
        for file in unit.slices:
            yield from (row for _, row in readers.read_member_rows(file, source, task_format.input_columns(source), []))


def _make(
    source: SourceConfig, task_format: TaskFormat, unit: WorkUnit, limit: int | None, recipe_dir: Path, out: Path
) -> CleanCounts:
    """Clean the unit into `out`. After a network fault it starts again from the unit's first row."""

    def attempt() -> CleanCounts:
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_file(str(out / FILE), SCHEMA, options=options) as writer:
            calibrated = task_format.calibrated(_first_rows(unit, source, task_format), source)
            cleaner = _Cleaner(source, calibrated, build_filters(source, recipe_dir), limit, writer)
            for file_slice in unit.slices:
                try:
                    cleaner.read(file_slice)
                except FilterFailed as error:
                    raise InputError(str(error)) from None
                except InputError as error:
                    raise BadFile(str(error), getattr(error, "name", file_slice.name)) from None
                for file in filter(None, (file_slice, file_slice.target_file)):
                    if file_stamp(file.url) != file.stamp:  # or its new text would be cached under its old hash
                        raise KilnError(f"{file.name} changed while it was being prepared; run again")
            return cleaner.finish(out)

    return with_retries(unit.name, attempt)


class _Cleaner:
    """Parses and filters the rows of one unit's files, and writes the documents that stay to an Arrow writer."""

    def __init__(
        self, source: SourceConfig, task_format: TaskFormat, filters: list[Filter], limit: int | None, writer: Any
    ) -> None:
        self._source = source
        self._format = task_format
        self._filters = filters
        self._limit = limit
        self._writer = writer
        self._buffer: list[list[object]] = []  # rows of SCHEMA
        self._buffer_bytes = 0
        self._rows_read = 0
        self._kept = 0
        self._kept_bytes = 0
        self._documents = 0
        self._drops = DropLog()
        self._dropped_chunks: Counter[str] = Counter()
        self._rejected_rows: dict[str, list[int]] = {}  # by reason
        self._bad_rows: Counter[str] = Counter()  # by the file's name
        self._first_bad_rows: dict[str, str] = {}
        self._unused_columns: Counter[str] = Counter()
        self._warnings: Counter[str] = Counter()
        self._notes: list[str] = []
        self._member_names: dict[int, list[str]] = {}  # by the archive's id
        # Of the file that is being read; for a member, of its archive:
        self._file_name = ""
        self._file_id = 0
        self._line_offset = 0
        # Of the document that is being read:
        self._began_here = False
        self._has_kept_chunk = False
        self._pending_drops: list[tuple[str, int, int, str]] = []  # the arguments of `DropLog.add`
        self._other_languages: Counter[str] = Counter()

    def read(self, file: FileSlice) -> None:
        """Clean a file, or each member of an archive."""
        self._file_name = file.name
        self._file_id = file.file_id
        names = []
        for member in archives.members(file, self._source, self._notes):
            if file.is_archive:
                names.append(member.name.removeprefix(file.name))
                self._member_names[file.file_id] = names
            self._line_offset = len(names) * _LINES_PER_MEMBER
            self._read_rows(member)
            if self._documents == self._limit:
                break

    def _read_rows(self, file: FileSlice) -> None:
        """Clean one file. It is refused if no row has a required column, or if its first rows are mostly bad."""
        source = self._source
        columns = self._format.input_columns(source)
        missing_columns = set(columns)
        seen_columns: dict[str, None] = {}  # an ordered set
        one_document = source.documents in ("file", "auto")
        rows = readers.read_rows(file, source, columns)
        for count, row in enumerate(rows, 1):
            if missing_columns:
                missing_columns = {column for column in missing_columns if not row.has(column)}
                seen_columns |= dict.fromkeys(row.flat_cells() if missing_columns else row.cells)
            self._rows_read += 1
            if row.is_first:
                self._end_document()
                self._began_here = True
            try:
                self._clean_row(row, file)
            except FilterFailed as error:
                raise FilterFailed(f"{file.name}, line {row.line}: {error}") from None
            rest_is_truncated = source.truncate and one_document and not row.is_last
            if row.is_last or rest_is_truncated:
                self._end_document()
            if self._documents == self._limit or rest_is_truncated:
                break
            if count == _EARLY_CHECK_ROWS:
                if missing_columns and seen_columns:
                    break
                self._check_bad_rows(max(0.5, source.max_bad_share))
        self._end_document(goes_on=not file.is_last)
        if file.target_file:  # read on: only their ends tell whether two files are aligned
            deque(rows, maxlen=0)
        if missing_columns and seen_columns:
            raise missing_column_error(file, min(missing_columns), list(seen_columns))

    def _clean_row(self, row: Row, file: FileSlice) -> None:
        try:
            if row.problem:
                raise BadRow(row.problem)
            for example in self._format.parse(row, self._source):
                self._keep_or_drop(example, file)
                if example.unused_columns and len(self._unused_columns) < _MAX_UNUSED_COLUMNS:
                    self._unused_columns.update(example.unused_columns)
                if example.warnings:
                    self._warnings.update(example.warnings)
        except Dropped as dropped:
            self._drop(dropped.reason, file, row.line, dropped.text)
            if dropped.language_label is not None:
                self._count_other_language(dropped.language_label)

    def _keep_or_drop(self, example: Example, file: FileSlice) -> None:
        try:
            data = example.stored.encode()
        except UnicodeError:
            self._drop(BAD_ROW, file, example.line, "the text holds a lone surrogate")
            return
        is_filtered = self._source.split == "train" or not self._format.holds_out_unfiltered
        if is_filtered and (reason := self._drop_reason(example)):
            if not self._format.holds_out_unfiltered or reason == "empty":
                self._drop(reason, file, example.line, "\n".join(example.texts))
                return
            self._rejected_rows.setdefault(reason, []).append(self._kept)  # dedup drops it, unless it is held out
        else:
            if self._has_kept_chunk:
                self._buffer[-1][-1] = False  # the chunk before was not the last
            self._has_kept_chunk = True
        if self._buffer_bytes >= _BATCH_BYTES or len(self._buffer) >= _BATCH_ROWS:
            self._flush()  # before the append, so that the latest row can still be changed
        line = self._line_offset + example.line
        self._buffer.append([data, len(data), xxh3_64_intdigest(data), self._file_id, line, True])
        self._buffer_bytes += len(data)
        self._kept += 1

    def _drop_reason(self, example: Example) -> str | None:
        """Return the first reason to drop the example: the task's own, its length, or a filter's."""
        if reason := self._format.drop_reason(example, self._source):
            return reason
        for text in example.texts:
            if self._source.max_chars and len(text) > self._source.max_chars:
                return "too long"
            if not text or text.isspace():
                return "empty"
            if (example.document_chars or len(text)) < self._source.min_chars:
                return "too short"
            for text_filter in self._filters:
                if reason := text_filter(text):
                    if reason == "language" and self._drops.counts[reason] < 20:
                        self._count_other_language(language.detect(text)[0] or "none")
                    return reason
        return None

    def _count_other_language(self, label: str) -> None:
        """Note a language that was dropped, for the message about a source of which nothing is left."""
        if label in self._other_languages or len(self._other_languages) < 50:
            self._other_languages[label[:20]] += 1

    def _drop(self, reason: str, file: FileSlice, line: int, text: str) -> None:
        self._pending_drops.append((reason, self._file_id, self._line_offset + line, text[:EXAMPLE_CHARS]))
        if reason == BAD_ROW:
            self._bad_rows[self._file_name] += 1
            self._first_bad_rows.setdefault(self._file_name, f"{file.name}, line {line}: {text}")

    def _end_document(self, *, goes_on: bool = False) -> None:
        """Count the document that was being read. It is dropped only if all its chunks are.

        `goes_on` says that the unit ends in the middle of it.
        """
        if self._has_kept_chunk and not goes_on:
            self._documents += 1
        elif self._has_kept_chunk:
            self._buffer[-1][-1] = False
        if self._pending_drops and self._began_here and not self._has_kept_chunk:
            self._drops.add(*self._pending_drops[0])
        elif self._pending_drops:
            self._dropped_chunks.update(reason for reason, *_ in self._pending_drops)
        self._pending_drops.clear()
        self._has_kept_chunk = False

    def _check_bad_rows(self, max_share: float) -> None:
        """Refuse the input if all rows so far are bad, or more than `max_share` of them and more than a few."""
        bad = self._drops.counts[BAD_ROW]
        too_many = bad == self._rows_read or bad > max(_TOLERATED_BAD_ROWS, max_share * self._rows_read)
        if max_share < 1 and bad and too_many:
            worst_file = self._bad_rows.most_common(1)[0][0]
            raise BadFile(
                f"{self._first_bad_rows[worst_file]}. In all, {bad:,} of {self._rows_read:,} rows are unreadable, "
                f"which is more than `max_bad_share` ({self._source.max_bad_share}) allows",
                worst_file,
            )

    def _flush(self) -> None:
        if self._buffer:
            columns = [list(column) for column in zip(*self._buffer, strict=True)]
            self._writer.write_batch(pa.record_batch(columns, schema=SCHEMA))
        self._kept_bytes += self._buffer_bytes
        self._buffer = []
        self._buffer_bytes = 0

    def finish(self, out: Path) -> CleanCounts:
        self._check_bad_rows(self._source.max_bad_share)
        self._flush()
        if self._rejected_rows:
            rejections = np.zeros(self._kept, np.int32)
            for number, rows in enumerate(self._rejected_rows.values(), 1):
                rejections[rows] = number
            files.write_array(out / _REJECTIONS_FILE, rejections)
        if self._member_names:
            files.write_json(out / MEMBERS_FILE, self._member_names)
        return {
            "kept": self._kept,
            "documents": self._documents,
            "dropped_chunks": dict(self._dropped_chunks),
            "rejections": list(self._rejected_rows),
            "bytes": self._kept_bytes,
            **self._drops.summary(),
            "other_languages": dict(self._other_languages),
            "unused_columns": dict(self._unused_columns),
            "warnings": dict(self._warnings),
            "notes": self._notes,
        }
