"""Work units, the input of one clean job each: large files are split, and small ones grouped."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ....recipes.source import SourceConfig
from ....storage.workspace import Workspace
from .formats.columnar import parquet_metadata
from .formats.json_rows import is_json_lines
from .listing import Listing
from .retries import with_retries
from .streams import FileSlice, is_remote

SLICE_BYTES = 64 * 2**20
SMALL_FILE_BYTES = 2**20
MAX_UNGROUPED_FILES = 32
MAX_GROUP_FILES = 512


@dataclass(frozen=True)
class WorkUnit:
    """A file, a slice of a large file, or a group of small files."""

    name: str
    slices: tuple[FileSlice, ...]
    grouped: bool = False
    """Whether it is a group of small files, which are not neighbours in the source's order."""

    @property
    def text_size(self) -> int:
        return sum(file.text_size for file in self.slices)


def work_units(listing: Listing, workspace: Workspace) -> Iterator[WorkUnit]:
    """Yield a source's units: any groups of small files first, and then the other files in order."""
    files: Iterable[FileSlice] = listing.files(workspace)
    # Grouping needs every file's size, and with `max_documents` later remote files must stay untouched.
    if not (listing.source.max_documents and listing.has_remote_files):
        files = listing.all_files(workspace)
        small = [file for file in files if file.size < SMALL_FILE_BYTES]
        if len(small) > MAX_UNGROUPED_FILES:
            yield from _groups(sorted(small, key=lambda file: file.content), "")
            files = [file for file in files if file.size >= SMALL_FILE_BYTES]
    for file in files:
        slices = _split(file, listing.source, workspace)
        for number, file_slice in enumerate(slices, 1):
            yield WorkUnit(file.name if len(slices) == 1 else f"{file.name}, part {number}", (file_slice,))


def _groups(files: list[FileSlice], prefix: str) -> Iterator[WorkUnit]:
    """Group files by the leading bits of their hashes, so that a new file changes one group, and a rename none.

    `prefix` is the bits that `files` share. It grows to at least four, and on until the group is small enough.
    """
    small_enough = len(files) <= MAX_GROUP_FILES and sum(file.size for file in files) <= SLICE_BYTES
    if len(prefix) == 64 or (len(prefix) >= 4 and small_enough):
        yield WorkUnit(f"small files, group {prefix}", tuple(files), grouped=True)
        return
    shift = 63 - len(prefix)  # to the id's next bit
    for bit in (0, 1):
        if half := [file for file in files if (file.file_id >> shift) & 1 == bit]:
            yield from _groups(half, f"{prefix}{bit}")


def _split(file: FileSlice, source: SourceConfig, workspace: Workspace) -> list[FileSlice]:
    """Split a large, uncompressed file: Parquet by row groups, and local JSON Lines or text at line ends."""
    if file.size <= SLICE_BYTES or file.compression or file.target_file:
        return [file]
    if file.format == "parquet":
        return with_retries(file.name, lambda: _split_parquet(file))
    needs_whole_text = file.format == "text" and (source.truncate or source.max_chars)
    has_byte_line_ends = file.format in ("jsonl", "text") and "a\n".encode(source.encoding).endswith(b"a\n")
    if is_remote(file.url) or needs_whole_text or not has_byte_line_ends:
        return [file]
    if file.format == "jsonl" and not workspace.stat_cache.get(Path(file.url), "is JSON Lines", _has_json_lines):
        return [file]
    separator = rb"\n\r?\n" if file.format == "text" and source.documents == "paragraph" else rb"\n"
    topic = f"cuts {SLICE_BYTES} {separator!r}"
    starts = workspace.stat_cache.get(Path(file.url), topic, lambda path: _slice_starts(path, separator))
    stops = [start for start, _ in starts[1:]] + [file.size]
    return [
        replace(file, span=(start, stop), size=stop - start, first_line=line, is_last=stop == file.size)
        for (start, line), stop in zip(starts, stops, strict=True)
    ]


def _has_json_lines(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return is_json_lines(file.read(2**16) + file.readline(SLICE_BYTES) + file.readline(100))


def _slice_starts(path: Path, separator: bytes) -> list[tuple[int, int]]:
    """Return the byte offset and the line number at which each slice starts: after a match of `separator`."""
    starts = [(0, 1)]
    offset = 0
    line = 1
    latest_start = path.stat().st_size - SLICE_BYTES // 8  # so that the last slice is not tiny
    with path.open("rb") as file:
        while block := file.read(SLICE_BYTES // 16):
            if starts[-1][0] + SLICE_BYTES <= offset < latest_start and (match := re.search(separator, block[:-1])):
                starts.append((offset + match.end(), line + block.count(b"\n", 0, match.end())))
            offset += len(block)
            line += block.count(b"\n")
    return starts


def _split_parquet(file: FileSlice) -> list[FileSlice]:
    """Split a Parquet file into ranges of row groups, each about SLICE_BYTES when decoded."""
    metadata = parquet_metadata(file)
    slices = []
    first_row = 1
    first_group = size = rows = 0
    for index in range(metadata.num_row_groups):
        size += metadata.row_group(index).total_byte_size
        rows += metadata.row_group(index).num_rows
        if size >= SLICE_BYTES or index == metadata.num_row_groups - 1:
            slices.append(replace(file, span=(first_group, index + 1), size=size, first_line=first_row, rows=rows))
            first_group = index + 1
            first_row += rows
            size = rows = 0
    return slices
