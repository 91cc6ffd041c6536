"""A clean output: the stored documents of one work unit. How it is read, and how it is written and counted."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ...recipes.fields import JsonDict
from ...storage import files
from ...storage.cache import Counts, Job, Output
from ...storage.formats.dataset import InputFile
from .read.formats.web import host_of
from .task_formats.base import DropCounts, DropExample, DropLog, Place

FILE = "documents.arrow"
SCHEMA = pa.schema(
    {
        "text": pa.large_string(),
        "bytes": pa.uint32(),
        "hash": pa.uint64(),
        "file": pa.uint64(),
        "line": pa.uint64(),  # in an archive, plus the member's number times LINES_PER_MEMBER
        "last": pa.bool_(),  # a long document has a row for each chunk, and this is true for the last that stays
    }
)
ADDRESS = "address"
"""One more column, with a web page's URL. Cached files are never rewritten, and the oldest lack it."""

REJECTIONS_FILE = "rejected.npy"
MEMBERS_FILE = "members.json"
LINES_PER_MEMBER = 2**32
TOP_HOSTS = 20

_STORED_SCHEMA = SCHEMA.append(pa.field(ADDRESS, pa.string()))
_LAST = SCHEMA.names.index("last")
_MAX_HOSTS = 100_000
_BATCH_BYTES = 2**22
_BATCH_ROWS = 2**15


class WrittenCounts(DropCounts):
    """What a DocumentWriter counts."""

    kept: int
    """The rows in FILE."""
    bytes: int
    documents: int
    """The documents that passed the filters and end in this unit."""
    starts_in_document: bool
    """Whether the first row belongs to a document that began in the unit before."""
    dropped_chunks: dict[str, int]
    edits: DropCounts
    """What was removed from, or replaced in, the documents that stay."""
    hosts: dict[str, int]
    """The documents of the commonest hosts."""


class CleanCounts(WrittenCounts):
    """What a clean job did."""

    passed_filters: int
    """`documents` as it was before `boilerplate` and `classifier`, which is what `max_documents` counts."""
    rejections: list[str]
    """The drop reasons that `read_rejections` numbers."""
    other_languages: dict[str, int]
    """A sample of the languages that the language filter dropped."""
    unused_columns: dict[str, int]
    """How many rows had text in each column that the task left out."""
    warnings: dict[str, int]
    """How many rows each warning is about."""
    notes: list[str]
    """Sentences on the members of archives that are left out."""
    near_the_cut: list[tuple[float, DropExample]]
    """The highest scores that a classifier dropped, and the lowest that it kept."""


CleanOutput = Output[CleanCounts]


def may_have_rows(output: CleanOutput) -> bool:
    return not output.cached or output.counts["kept"] > 0


def job_on(
    cleaned: CleanOutput, stage: str, version: int, inputs: JsonDict, settings: JsonDict, make: Callable[[Path], Counts]
) -> Job[Counts]:
    """Return a later stage's job that reads one clean output. `inputs` are its other inputs."""
    first = cleaned.job
    size = cleaned.counts["bytes"] if cleaned.cached else first.size
    return Job(stage, version, first.source, first.label, {"its text": first.key} | inputs, settings, make, size)


def read_batches(output: CleanOutput, *columns: str) -> Iterator[pa.RecordBatch]:
    """Yield a clean output's documents, a few megabytes at a time. Only the named columns are decompressed."""
    return _read_batches(output.fetch(FILE), columns)


def _read_batches(path: Path, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        stored = pa.ipc.open_file(file).schema.names
        fields = [index for index, name in enumerate(stored) if name in columns]
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False))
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

    Only a task that holds out unfiltered examples stores rows that failed the filters.
    """
    if not output.counts["rejections"]:
        return np.zeros(output.counts["kept"], np.int32)
    rejections: NDArray[np.int32] = np.load(output.fetch(REJECTIONS_FILE), mmap_mode="r")
    return rejections


@lru_cache(maxsize=4)
def _member_names(path: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = files.read_json(path, {})
    return names


def start_of_member(line: int) -> int:
    """Return line 0 of the file, or of the archive's member, that a stored `line` is in."""
    return line - line % LINES_PER_MEMBER


def locate(file: InputFile, line: int, member_lists: Iterable[Path]) -> tuple[str, int]:
    """Return the name and the line that a stored `line` of a file stands for: in an archive, those of its member.

    `member_lists` are clean outputs' MEMBERS_FILEs. If none has the archive's names, a member goes by its number.
    """
    member, line = divmod(line, LINES_PER_MEMBER)
    if not member:
        return file.name, line
    for path in member_lists:
        if names := _member_names(path).get(str(file.id)):
            return file.name + names[member - 1], line
    return f"{file.name}, member {member}", line


def find_address(path: Path, file: int, line: int) -> str | None:
    """Return the URL of the page from this file and line, if the FILE at `path` has it."""
    for batch in _read_batches(path, ("file", "line", ADDRESS)):
        matches = np.flatnonzero((batch["file"].to_numpy() == file) & (batch["line"].to_numpy() == line))
        if len(matches):
            address: str | None = batch.slice(matches[0], 1).to_pylist()[0].get(ADDRESS)
            return address
    return None


class DocumentWriter:
    """Writes a clean output's rows, and counts its documents. A document is dropped only if all its chunks are."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._buffer: list[list[object]] = []
        self._buffer_bytes = 0
        self._bytes = 0
        self._dropped_chunks: Counter[str] = Counter()
        self._hosts: Counter[str] = Counter()
        self._starts_in_document = False
        self.rows = 0
        self.documents = 0
        self.drops = DropLog()
        self.edits = DropLog()
        # Of the document that is being written:
        self._began_here = False
        self._latest_chunk: list[object] | None = None
        self._pending_drops: list[tuple[str, Place, str]] = []

    def begin_document(self) -> None:
        self.end_document()
        self._began_here = True

    def keep(self, text: bytes, place: Place) -> None:
        """Write a document, or its next chunk."""
        if self._latest_chunk:
            self._latest_chunk[_LAST] = False
        elif place.address and (host := host_of(place.address)):
            self._hosts[host] += 1
            if len(self._hosts) > _MAX_HOSTS:
                self._hosts = Counter(dict(self._hosts.most_common(_MAX_HOSTS // 10)))
        if not self.rows and not self._began_here:
            self._starts_in_document = True
        self._latest_chunk = self.append(text, place)

    def append(self, text: bytes, place: Place) -> list[object]:
        """Write a row that counts as no document, and return it. It can be changed until the next one comes."""
        if self._buffer_bytes >= _BATCH_BYTES or len(self._buffer) >= _BATCH_ROWS:
            self._flush()
        self._buffer.append([text, len(text), xxh3_64_intdigest(text), place.file, place.line, True, place.address])
        self._buffer_bytes += len(text)
        self.rows += 1
        return self._buffer[-1]

    def drop(self, reason: str, place: Place, shown: str) -> None:
        self._pending_drops.append((reason, place, shown))

    def end_document(self, *, goes_on: bool = False) -> None:
        """Count the document that was being written. `goes_on` says that the unit ends in the middle of it."""
        if self._latest_chunk and goes_on:
            self._latest_chunk[_LAST] = False
        elif self._latest_chunk:
            self.documents += 1
        if self._pending_drops and self._began_here and not self._latest_chunk:
            self.drops.add(*self._pending_drops[0])
        elif self._pending_drops:
            self._dropped_chunks.update(reason for reason, *_ in self._pending_drops)
        self._pending_drops.clear()
        self._latest_chunk = None

    def _flush(self) -> None:
        if self._buffer:
            columns = [list(column) for column in zip(*self._buffer, strict=True)]
            self._writer.write_batch(pa.record_batch(columns, schema=_STORED_SCHEMA))
        self._bytes += self._buffer_bytes
        self._buffer = []
        self._buffer_bytes = 0

    def finish(self) -> WrittenCounts:
        self._flush()
        return {
            **self.drops.summary(),
            "kept": self.rows,
            "bytes": self._bytes,
            "documents": self.documents,
            "starts_in_document": self._starts_in_document,
            "dropped_chunks": dict(self._dropped_chunks),
            "edits": self.edits.summary(),
            "hosts": dict(self._hosts.most_common(TOP_HOSTS)),
        }


@contextmanager
def writing(out: Path) -> Iterator[DocumentWriter]:
    """Yield the writer of a new clean output. Call its `finish` inside the block."""
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_file(str(out / FILE), _STORED_SCHEMA, options=options) as writer:
        yield DocumentWriter(writer)
