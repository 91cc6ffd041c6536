"""The clean stage: read a work unit, filter its documents, and store the text of those that stay, with its hash."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from ...errors import BadFile, FileChanged, InputError
from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage import files
from ...storage.cache import Job
from .clean_output import LINES_PER_MEMBER, MEMBERS_FILE, REJECTIONS_FILE, CleanCounts, DocumentWriter, writing
from .filters import language, line_rules
from .filters.redaction import STAND_INS, redact_quoted
from .filters.registry import FilterFailed, build_filters, first_reason, user_filter_file
from .read import archives, readers
from .read.retries import with_retries
from .read.rows import BAD_ROW, TOLERATED_BAD_ROWS, Row, missing_column_error
from .read.streams import WEB_FORMATS, FileSlice, file_stamp, is_remote
from .read.work_units import WorkUnit
from .task_formats import TASK_FORMATS
from .task_formats.base import EXAMPLE_CHARS, Dropped, Example, Place, TaskFormat, normalise

VERSION = 3
RULES_SETTING = "the version of lmkiln's rules"
"""The setting that keeps apart the outputs of each `rules_version`, for the tasks that it affects."""
_MAX_UNUSED_COLUMNS = 50
_MAX_ADDRESS_CHARS = 2000
_EARLY_CHECK_ROWS = 1000
_DETECTED_DROPS = 20  # how many of the documents in another language have that language detected
_MAX_OTHER_LANGUAGES = 50
_UNUSED_KEYS = {"name", "files", "hub", "format", "boilerplate", "classifier", "eos", "separator", "weight", "repeat"}


def cache_settings(source: SourceConfig, recipe: Recipe) -> JsonDict:
    """Return the settings that shape a source's clean output. Defaults are left out, so a new key changes no cache."""
    settings = source.model_dump(mode="json", exclude=_UNUSED_KEYS, exclude_defaults=True)
    if source.is_aligned_files:  # these are paths, and files are known by their content
        del settings["source"], settings["target"]
    if source.language:
        settings["language"]["keep"] = language.kept_labels(source.language)
    if source.filters:
        paths = {name: user_filter_file(name, recipe.code_folder) for name in source.filters}
        settings["filter source"] = {name: files.sha256(path)[:12] for name, path in paths.items()}
    return settings | TASK_FORMATS[recipe.task].cache_settings("clean", source, recipe)


def jobs(
    source: SourceConfig, units: list[WorkUnit], recipe: Recipe, task_format: TaskFormat
) -> list[Job[CleanCounts]]:
    """Return the job that cleans each of a source's units."""
    settings = cache_settings(source, recipe)
    if task_format.reading_depends_on_rules and task_format.rules_version > 1:
        settings[RULES_SETTING] = task_format.rules_version
    return [_job(source, unit, dict(settings), recipe, task_format) for unit in units]


def _job(
    source: SourceConfig, unit: WorkUnit, settings: JsonDict, recipe: Recipe, task_format: TaskFormat
) -> Job[CleanCounts]:
    # Only a unit that may alone exceed `max_documents` stops there, and has the limit in its cache key.
    # A group cannot stop early, since its files are not in the source's order.
    limit = source.max_documents
    known_rows = unit.slices[0].rows
    if limit and (unit.grouped or (known_rows and known_rows <= limit)):
        del settings["max_documents"]
        limit = None
    if source.format != "auto" and any(file.is_archive for file in unit.slices):
        settings["format"] = source.format  # of the archive's members
    inputs = {file.name: files.digest([file.content, file.format, file.compression, file.span]) for file in unit.slices}
    make = partial(_make, source, task_format, unit, limit, recipe.code_folder)
    label = f"{source.name}: {unit.name}"
    reads_local_files = bool(source.filters) or not all(is_remote(file.url) for file in unit.slices)
    version = _version(source, unit)
    return Job("clean", version, source.name, label, inputs, settings, make, unit.text_size, reads_local_files)


def _version(source: SourceConfig, unit: WorkUnit) -> int:
    """Return the stage's version for a unit. One whose output version 3 cannot have changed keeps its cache key."""
    has_markup = any(file.is_archive or file.format in (*WEB_FORMATS, "tmx") for file in unit.slices)
    has_language_labels = source.language is not None and source.language.column is not None
    may_differ = has_markup or source.extractor != "auto" or "phone" in source.redact or has_language_labels
    return VERSION if may_differ else 2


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
        with writing(out) as writer:
            calibrated = task_format.calibrated(_first_rows(unit, source, task_format), source)
            cleaner = _Cleaner(source, calibrated, recipe_dir, limit, writer)
            for file_slice in unit.slices:
                try:
                    cleaner.read(file_slice)
                except FilterFailed as error:  # the user's filter is at fault, and not the file
                    raise InputError(str(error)) from None
                except InputError as error:
                    raise BadFile(str(error), getattr(error, "name", file_slice.name)) from None
                for file in (file_slice, file_slice.target_file):
                    if file and file_stamp(file.url) != file.stamp:  # its new text would be cached under its old hash
                        raise FileChanged(
                            f"{file.name} changed while it was being prepared; run again", file_slice.name
                        )
            return cleaner.finish(out)

    return with_retries(unit.name, attempt)


class _Cleaner:
    """Parses and filters the rows of one unit's files, and writes the documents that stay."""

    def __init__(
        self, source: SourceConfig, task_format: TaskFormat, recipe_dir: Path, limit: int | None, writer: DocumentWriter
    ) -> None:
        self._source = source
        self._format = task_format
        self._filters = build_filters(source, recipe_dir)
        self._is_filtered = source.split == "train" or not task_format.holds_out_unfiltered
        self._limit = limit
        self._writer = writer
        self._rows_read = 0
        self._other_languages: Counter[str] = Counter()
        self._rejected_rows: dict[str, list[int]] = {}  # by reason
        self._bad_rows: Counter[str] = Counter()  # by the file's name
        self._first_bad_rows: dict[str, str] = {}
        self._unused_columns: Counter[str] = Counter()
        self._warnings: Counter[str] = Counter()
        self._notes: list[str] = []
        self._member_names: dict[int, list[str]] = {}  # by the archive's id
        # The file that is being read. For an archive's member, these describe the archive.
        self._file_name = ""
        self._file_id = 0
        self._line_offset = 0

    def read(self, file: FileSlice) -> None:
        """Clean a file, or each member of an archive."""
        self._file_name = file.name
        self._file_id = file.file_id
        names = []
        for member in archives.members(file, self._source, self._notes):
            if file.is_archive:
                names.append(member.name.removeprefix(file.name))
                self._member_names[file.file_id] = names
            self._line_offset = len(names) * LINES_PER_MEMBER
            self._read_rows(member)
            if self._writer.documents == self._limit:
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
                self._writer.begin_document()
            try:
                self._clean_row(row, file)
            except FilterFailed as error:
                raise FilterFailed(f"{file.name}, line {row.line}: {error}") from None
            rest_is_truncated = source.truncate and one_document and not row.is_last
            if row.is_last or rest_is_truncated:
                self._writer.end_document()
            if self._writer.documents == self._limit or rest_is_truncated:
                break
            if count == _EARLY_CHECK_ROWS:
                if missing_columns and seen_columns:
                    break
                self._check_bad_rows(max(0.5, source.max_bad_share))
        self._writer.end_document(goes_on=not file.is_last)
        if file.target_file:  # read to the end, since only that shows whether the two files are aligned
            deque(rows, maxlen=0)
        if missing_columns and seen_columns:
            raise missing_column_error(file, min(missing_columns), list(seen_columns))

    def _clean_row(self, row: Row, file: FileSlice) -> None:
        try:
            for example in self._format.examples(row, self._source):
                self._keep_or_drop(example, file, self._place(row, example.line))
                if example.unused_columns and len(self._unused_columns) < _MAX_UNUSED_COLUMNS:
                    self._unused_columns.update(example.unused_columns)
                if example.warnings:
                    self._warnings.update(example.warnings)
        except Dropped as dropped:
            self._drop(dropped.reason, file, self._place(row, row.line), dropped.text)
            if dropped.language_label is not None:
                self._count_other_language(dropped.language_label)

    def _place(self, row: Row, line: int) -> Place:
        address = row.address and redact_quoted(row.address, self._source.redact)[:_MAX_ADDRESS_CHARS]
        return Place(self._file_id, self._line_offset + line, address)

    def _keep_or_drop(self, example: Example, file: FileSlice, place: Place) -> None:
        try:
            data = example.stored.encode()
        except UnicodeError:
            self._drop(BAD_ROW, file, place, "the text holds a lone surrogate")
            return
        reason = self._drop_reason(example) if self._is_filtered else None
        if not reason:
            self._keep(example.stored, data, file, place)
        elif self._format.holds_out_unfiltered and reason != "empty":  # dedup drops it, unless it is held out
            self._rejected_rows.setdefault(reason, []).append(self._writer.rows)
            self._writer.append(data, place)
        else:
            self._drop(reason, file, place, "\n".join(example.texts))

    def _keep(self, text: str, data: bytes, file: FileSlice, place: Place) -> None:
        """Write a text that has passed the filters, as the line rules leave it, and count what was changed in it."""
        edits = self._writer.edits
        if self._source.line_rules:
            verdict = line_rules.apply(text, self._source.line_rules)
            if verdict.reason:
                self._drop(verdict.reason, file, place, text)
                return
            for reason, line in verdict.removed:
                edits.add(f"lines removed, {reason}", place, line)
            text = verdict.text
            data = text.encode()
        for detail in self._source.redact:
            if (start := text.find(STAND_INS[detail])) >= 0:
                context = text[max(0, start - EXAMPLE_CHARS // 3) :]
                edits.add(f"replaced by {STAND_INS[detail]}", place, context, text.count(STAND_INS[detail]))
        self._writer.keep(data, place)

    def _drop_reason(self, example: Example) -> str | None:
        """Return the first reason to drop the example: the task's own, its length, or a filter's."""
        if reason := self._format.drop_reason(example, self._source):
            return reason
        for text in example.texts:
            if reason := first_reason(text, example.document_chars or len(text), self._source, self._filters):
                if reason == "language" and self._writer.drops.counts[reason] < _DETECTED_DROPS:
                    self._count_other_language(language.detect(text)[0] or "none")
                return reason
        return None

    def _count_other_language(self, label: str) -> None:
        """Note a language that was dropped, for the message about a source of which nothing is left."""
        if label in self._other_languages or len(self._other_languages) < _MAX_OTHER_LANGUAGES:
            self._other_languages[label[:20]] += 1

    def _drop(self, reason: str, file: FileSlice, place: Place, text: str) -> None:
        if self._source.redact:  # a row may be dropped before it is normalised
            text = redact_quoted(normalise(text[: 10 * EXAMPLE_CHARS], self._source), self._source.redact)
        self._writer.drop(reason, place, text[:EXAMPLE_CHARS])
        if reason == BAD_ROW:
            self._bad_rows[self._file_name] += 1
            line = place.line - self._line_offset
            self._first_bad_rows.setdefault(self._file_name, f"{file.name}, line {line}: {text}")

    def _check_bad_rows(self, max_share: float) -> None:
        """Refuse the input if all rows so far are bad, or more than `max_share` of them and more than a few."""
        bad = self._writer.drops.counts[BAD_ROW]
        too_many = bad == self._rows_read or bad > max(TOLERATED_BAD_ROWS, max_share * self._rows_read)
        if max_share < 1 and bad and too_many:
            worst_file = self._bad_rows.most_common(1)[0][0]
            raise BadFile(
                f"{self._first_bad_rows[worst_file]}. In all, {bad:,} of {self._rows_read:,} rows are unreadable, "
                f"which is more than `max_bad_share` ({self._source.max_bad_share}) allows",
                worst_file,
            )

    def finish(self, out: Path) -> CleanCounts:
        self._check_bad_rows(self._source.max_bad_share)
        if self._rejected_rows:
            rejections = np.zeros(self._writer.rows, np.int32)
            for number, rows in enumerate(self._rejected_rows.values(), 1):
                rejections[rows] = number
            files.write_array(out / REJECTIONS_FILE, rejections)
        if self._member_names:
            files.write_json(out / MEMBERS_FILE, self._member_names)
        return {
            **self._writer.finish(),
            "passed_filters": self._writer.documents,
            "rejections": list(self._rejected_rows),
            "other_languages": dict(self._other_languages),
            "unused_columns": dict(self._unused_columns),
            "warnings": dict(self._warnings),
            "notes": self._notes,
            "near_the_cut": [],
        }
