"""Zip and tar archives, streamed member by member. Nothing is unpacked to disk, so a member's name is only a label."""

import io
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

from ....errors import InputError
from ....recipes.source import SourceConfig
from . import aligned_members, dataset_folders, streams
from .dataset_folders import CARD, Card, has_readable_ending
from .streams import FileSlice, RawReader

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
    """Whether a member is the README at the top, or in the one folder that archives often have there."""
    return CARD in (path, path.partition("/")[2])


def _zip_entries(archive: FileSlice, budget: _Budget) -> Iterator[Entry]:
    """Yield any dataset's card, and then the other members by name, as a folder's files come."""
    with streams.open_random_access(archive) as stream, zipfile.ZipFile(stream) as opened:
        infos = [info for info in opened.infolist() if not info.is_dir()]
        infos.sort(key=lambda info: (not _may_be_card(info.filename), info.filename))
        budget.require(sum(info.file_size for info in infos))
        for info in infos:
            if stat.S_ISLNK(info.external_attr >> 16):  # the high bits are the Unix mode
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
    with streams.open_stream(archive) as stream:
        opened: Any
        with tarfile.open(fileobj=budget.counting(stream), mode="r|", encoding="utf-8", errors="replace") as opened:
            while info := opened.next():
                opened.members.clear()  # tarfile would keep every header in memory
                budget.require(info.size)
                if info.sparse is not None:  # its holes are not in the stream
                    budget.spend(info.size)
                if not info.isdir():
                    yield info.name, info.size, opened.extractfile(info) if info.isfile() else None
            # tarfile stops at a missing or broken header as it does at the end, which is two blocks of zeros.
            is_zeros = [not any(block) for block in streams.blocks(opened.fileobj)]
            if not is_zeros or not all(is_zeros):
                raise tarfile.ReadError("it does not end as a tar archive does")


def _walk(archive: FileSlice, source: SourceConfig, budget: _Budget, depth: int = 1) -> Iterator[FileSlice]:
    """Yield each visible member, through any archives inside. A link or a device has no `stream`."""
    if depth > MAX_DEPTH:
        raise InputError(f"{archive.name}: archives may be nested {MAX_DEPTH} deep")
    entries = _zip_entries if archive.format == "zip" else _tar_entries
    with streams.naming_the_file(archive):
        for path, size, stream in entries(archive, budget):
            if dataset_folders.is_hidden(path):
                continue
            ending = streams.describe_ending(path)
            if stream and ending.compression:
                stream = budget.counting(streams.DECOMPRESSORS[ending.compression](RawReader(stream)))
            name = f"{archive.name}/{path.removeprefix('./')}"
            file_format = ending.read_as(source)
            member = replace(archive, name=name, format=file_format, compression="", size=size, stream=stream)
            if stream and ending.archive:
                yield from _walk(member, source, budget, depth + 1)
            else:
                yield member


def member_paths(file: FileSlice, source: SourceConfig) -> Iterator[str]:
    """Yield the path of each file in an archive."""
    return (_path(member, file) for member in _walk(file, source, _Budget(file)) if member.stream)


def _path(member: FileSlice, archive: FileSlice) -> str:
    return member.name.removeprefix(f"{archive.name}/")


def _aligned(file: FileSlice, source: SourceConfig, pairs: dict[str, str]) -> Iterator[FileSlice]:
    """Yield each of these members with its translation. The archive is opened twice, to read the two in step."""
    for member in _walk(file, source, _Budget(file)):
        if member.stream and (target_path := pairs.get(_path(member, file))):
            for target in _walk(file, source, _Budget(file)):
                if target.stream and _path(target, file) == target_path:
                    yield replace(member, format="text", target_file=replace(target, format="text"))
                    break


def members(file: FileSlice, source: SourceConfig, notes: list[str]) -> Iterator[FileSlice]:
    """Yield an archive's data files, each valid until the next; or any other file itself.

    Files are left out as they are from a folder, and `notes` gets a sentence on them at the end. That choice needs all
    the names, which a tar archive tells only once it has been read. So a member in doubt is put off to a second pass.
    An archive without tables may have line-aligned files, whose endings are the source's `source` and `target`.
    """
    if not file.is_archive:
        yield file
        return
    paths = []
    links = {}
    put_off = set()
    card = Card("", source.split)
    has_yielded = False
    for member in _walk(file, source, _Budget(file)):
        path = _path(member, file)
        if member.stream is None:
            links[path] = "as links or devices"
            continue
        paths.append(path)
        if not card.readme and _may_be_card(path):
            with streams.open_stream(member) as stream:
                readme = stream.read(_MAX_CARD_BYTES).decode("utf-8-sig", "replace")
            card = Card(readme, source.split, folder=path.removesuffix(CARD))
        if not has_readable_ending(path, source):
            continue
        may_be_aligned = source.source is not None and member.format == "text"
        if dataset_folders.depends_on_others(path, source) or card.excludes(path) or may_be_aligned:
            put_off.add(path)
        else:
            has_yielded = True
            yield member

    if not has_yielded and any(aligned_members.is_side(path, source) for path in paths):
        pairs, left_out = aligned_members.choose_pairs(file.name, paths, source)
        yield from _aligned(file, source, pairs)
        notes += dataset_folders.describe_left_out(file.name, left_out | links)
        notes += dataset_folders.describe_held_out_names(pairs, source.split)
        return

    left_out = dataset_folders.choose_left_out(paths, source, card)
    if too_soon := [path for path in left_out.keys() - put_off if has_readable_ending(path, source)]:
        raise InputError(f"{file.name}: its card leaves out {min(too_soon)}, which comes before it; unpack it first")
    if paths and len(left_out) == len(set(paths)):
        raise InputError(dataset_folders.describe_left_out(file.name, left_out)[0] + ". Nothing else is there")
    if wanted := put_off - left_out.keys():
        for member in _walk(file, source, _Budget(file)):
            if member.stream and _path(member, file) in wanted:
                yield member
    notes += dataset_folders.describe_left_out(file.name, left_out | links)
    notes += dataset_folders.describe_held_out_names([path for path in paths if path not in left_out], source.split)
