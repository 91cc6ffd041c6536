"""Zip and tar archives, streamed member by member. Nothing is unpacked to disk, so a member's name is only a label."""

import io
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

from ....errors import InputError
from ....recipes.source import SourceConfig
from . import dataset_folders
from .streams import (
    DECOMPRESSORS,
    FileSlice,
    RawReader,
    describe_ending,
    naming_the_file,
    open_random_access,
    open_stream,
)

MAX_DEPTH = 3
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 2**28
_MAX_CARD_BYTES = 2**20


class _Budget:
    """Counts the bytes that come out of an archive at all levels, and refuses one that expands past the limit."""

    def __init__(self, archive: FileSlice) -> None:
        self._archive = archive
        self._limit = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.size)
        self._spent = 0

    def require(self, size: int) -> None:
        if self._spent + size > self._limit:
            raise InputError(
                f"{self._archive.name} expands to more than {self._limit:,} bytes. The limit is {MAX_EXPANSION} times "
                f"an archive's size, or {ALWAYS_ALLOWED_BYTES:,} bytes; unpack it yourself if you trust it"
            )

    def spend(self, size: int) -> None:
        self.require(size)
        self._spent += size

    def counting(self, stream: IO[bytes]) -> io.BufferedReader:
        return io.BufferedReader(RawReader(stream, on_read=self.spend), 2**16)


Entry = tuple[str, int, IO[bytes] | None]
"""A member's name, its size, and its bytes; None for a link or a device."""


def _may_be_card(path: str) -> bool:
    """Whether it is the README at the top, or in the one folder that archives often have there."""
    return dataset_folders.CARD in (path, path.partition("/")[2])


def _zip_entries(archive: FileSlice, budget: _Budget) -> Iterator[Entry]:
    """Yield the members in the order of their names, which is a folder's; but a dataset's card first."""
    with open_random_access(archive) as stream, zipfile.ZipFile(stream) as opened:
        infos = sorted((info for info in opened.infolist() if not info.is_dir()), key=lambda info: info.filename)
        infos.sort(key=lambda info: not _may_be_card(info.filename))
        budget.require(sum(info.file_size for info in infos))
        for info in infos:
            if info.external_attr >> 28 == 0o12:  # the Unix file type of a symbolic link
                yield info.filename, 0, None
                continue
            try:
                member = opened.open(info)
            except RuntimeError as error:  # a password, or a method of compression that Python lacks
                problem = "it is encrypted" if info.flag_bits & 1 else error
                raise InputError(f"{archive.name}: {info.filename} cannot be read: {problem}") from None
            with member:
                yield info.filename, info.file_size, budget.counting(member)


def _tar_entries(archive: FileSlice, budget: _Budget) -> Iterator[Entry]:
    """Yield the members in the order in which they are stored."""
    with open_stream(archive) as stream:
        opened: Any
        with tarfile.open(fileobj=budget.counting(stream), mode="r|", encoding="utf-8", errors="replace") as opened:
            while info := opened.next():
                opened.members.clear()  # or it would keep each header
                budget.require(info.size)
                if info.sparse is not None:  # its holes are not in the stream
                    budget.spend(info.size)
                if not info.isdir():
                    yield info.name, info.size, opened.extractfile(info) if info.isfile() else None
            # tarfile stops at a missing or broken header as it does at the end, which is two blocks of zeros.
            rest = [not any(block) for block in iter(lambda: opened.fileobj.read(2**16), b"")]
            if not rest or not all(rest):
                raise tarfile.ReadError("it does not end as a tar archive does")


def _walk(archive: FileSlice, source: SourceConfig, budget: _Budget, depth: int) -> Iterator[tuple[FileSlice, bool]]:
    """Yield each visible member, through any archives inside, and whether it is a regular file."""
    if depth > MAX_DEPTH:
        raise InputError(f"{archive.name}: archives may be nested {MAX_DEPTH} deep")
    with naming_the_file(archive):
        for name, size, stream in (_zip_entries if archive.format == "zip" else _tar_entries)(archive, budget):
            if dataset_folders.is_hidden(name):
                continue
            ending = describe_ending(name)
            member = replace(
                archive,
                name=f"{archive.name}/{name.removeprefix('./')}",
                format=ending.archive or (ending.format or "text" if source.format == "auto" else source.format),
                compression="",
                size=size,
                stream=stream,
            )
            if stream and ending.compression:
                member = replace(member, stream=budget.counting(DECOMPRESSORS[ending.compression](RawReader(stream))))
            if stream and ending.archive:
                yield from _walk(member, source, budget, depth + 1)
            else:
                yield member, stream is not None


def members(file: FileSlice, source: SourceConfig, notes: list[str]) -> Iterator[FileSlice]:
    """Yield an archive's data files, each valid until the next; or any other file itself.

    What is left out is chosen as in a folder, and is described in `notes` at the end. That choice needs all the names,
    which a tar archive tells only once it has been read. So a member in doubt waits, for a second pass if it is wanted.
    """
    if not file.is_archive:
        yield file
        return

    def walk() -> Iterator[tuple[str, FileSlice, bool]]:
        for member, is_regular in _walk(file, source, _Budget(file), 1):
            yield member.name[len(file.name) + 1 :], member, is_regular

    paths = []
    links = {}
    in_doubt = set()
    card = dataset_folders.Card()
    is_on_card = None
    for path, member, is_regular in walk():
        if not is_regular:
            links[path] = "as links or devices"
            continue
        paths.append(path)
        if not card.text and _may_be_card(path):
            with open_stream(member) as stream:
                text = stream.read(_MAX_CARD_BYTES).decode("utf-8-sig", "replace")
            card = dataset_folders.Card(path.removesuffix(dataset_folders.CARD), text)
            is_on_card = card.gives(source.split)
        if dataset_folders.has_readable_ending(path, source):
            if dataset_folders.depends_on_others(path, source) or (is_on_card and not is_on_card(path)):
                in_doubt.add(path)
            else:
                yield member
    left_out = dataset_folders.choose_left_out(paths, source, card)
    if read_in_vain := [
        path for path in left_out.keys() - in_doubt if dataset_folders.has_readable_ending(path, source)
    ]:
        raise InputError(
            f"{file.name}: its card leaves out {min(read_in_vain)}, which comes before it; unpack it first"
        )
    if paths and len(left_out) == len(set(paths)):
        raise InputError(dataset_folders.describe_left_out(file.name, left_out)[0] + ". Nothing else is there")
    if wanted := in_doubt - left_out.keys():
        yield from (member for path, member, is_regular in walk() if is_regular and path in wanted)
    notes += dataset_folders.describe_left_out(file.name, left_out | links)
    notes += dataset_folders.describe_held_out_names([path for path in paths if path not in left_out], source.split)
