"""From a source's `files` or `hub` to the files themselves, each with a hash that follows its content."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from ....errors import InputError
from ....modeling.common import cpu_count
from ....recipes.fields import JsonDict
from ....recipes.source import SourceConfig
from ....storage import files
from ....storage.workspace import Workspace
from . import dataset_folders, hub
from .dataset_folders import CARD
from .retries import http_status, is_transient, with_retries
from .streams import ARCHIVES, FORMATS, FileSlice, describe_ending, file_stamp, is_remote, remote_filesystem

# The entries of fsspec's `info` that change with a remote file's content.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "Content-MD5", "Digest", "Last-Modified", "LastModified", "mtime")
_MAX_HASHING_JOBS = 512


@dataclass(frozen=True)
class Listing:
    """The names of a source's files. None of them has been opened or hashed yet."""

    source: SourceConfig
    """The source, with the settings that a Hub dataset implies filled in."""
    urls: dict[str, str]
    """Each file's URL or absolute path, by name, in reading order."""
    commit: str | None = None
    target_files: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For line-aligned files: the name and URL of each one's translation."""
    hub_versions: dict[str, tuple[str, int]] = field(default_factory=dict)
    """For a Hub dataset: each file's git hash and size, by URL."""
    notes: list[str] = field(default_factory=list)
    """Sentences on the files of its folders that are left out."""

    @property
    def has_remote_files(self) -> bool:
        return any(map(is_remote, self.urls.values()))

    def only(self, names: Collection[str]) -> "Listing":
        return replace(self, urls={name: url for name, url in self.urls.items() if name in names})

    def files(self, workspace: Workspace) -> Iterator[FileSlice]:
        """Yield each file with its hash. It is lazy, so that a file beyond `max_documents` is never touched."""
        return (self._file(name, workspace) for name in self.urls)

    def all_files(self, workspace: Workspace) -> list[FileSlice]:
        """Return what `files` yields. Local files are hashed on all cores."""
        if any(map(is_remote, self.urls.values())):
            return list(self.files(workspace))
        files_per_job = 1 + len(self.urls) // _MAX_HASHING_JOBS
        with ThreadPool(cpu_count()) as threads:  # of daemons: a stop would wait for an executor's to end their files
            return list(threads.imap(lambda name: self._file(name, workspace), self.urls, files_per_job))

    def _file(self, name: str, workspace: Workspace) -> FileSlice:
        file = self._describe(name, self.urls[name], workspace)
        if name not in self.target_files:
            return file
        target_file = self._describe(*self.target_files[name], workspace)
        if target_file.content == file.content and file.size:
            raise InputError(
                f"source {self.source.name!r}: {name} is the same on both sides, so the model would learn to "
                "copy. If it has both languages, give it in `files`, and its columns as `source` and `target`"
            )
        return replace(file, content=files.digest([file.content, target_file.content]), target_file=target_file)

    def _describe(self, name: str, url: str, workspace: Workspace) -> FileSlice:
        ending = describe_ending(url)
        archive = None if self.source.is_aligned_files else ending.archive
        file_format = archive or (ending.format if self.source.format == "auto" else self.source.format)
        assert file_format is not None
        stamp = file_stamp(url)
        if url in self.hub_versions:
            git_hash, size = self.hub_versions[url]
            content = files.digest(git_hash)
        elif is_remote(url):
            content, size = with_retries(name, lambda: _remote_hash_and_size(name, url))
        else:
            content, size = _local_hash_and_size(name, Path(url), workspace)
        return FileSlice(name, url, content, file_format, ending.compression, size, stamp=stamp)


def list_source(source: SourceConfig, folder: Path, workspace: Workspace) -> Listing:
    """List a source's files by name, with paths relative to `folder`. A pattern that matches nothing is an error."""
    commit = None
    hub_versions = {}
    notes: list[str] = []
    if source.is_aligned_files:
        return _list_aligned(source, folder, workspace)
    if source.hub:
        config = source.hub.model_copy(update={"split": source.hub.split or source.split})
        dataset = hub.list_dataset(config, workspace.stat_cache)
        commit = dataset.commit
        hub_versions = dataset.files
        urls = {hub.display_name(url): url for url in sorted(dataset.files)}
        defaults = {key: value for key, value in dataset.source_defaults.items() if getattr(source, key) == "auto"}
        source = source.model_copy(update=defaults)
    else:
        names: dict[str, str] = {}  # by URL, so that a file matched twice is read once
        for pattern in source.files:
            if is_remote(pattern):
                names |= _list_remote(pattern, source, notes)
            else:
                names |= _list_local(pattern, source, folder, workspace, notes)
        urls = dict(sorted((name, url) for url, name in names.items()))
        notes += dataset_folders.describe_held_out_names(urls, source.split)
    for name, url in urls.items():
        if not dataset_folders.has_readable_ending(url, source):
            raise InputError(f"{name}: its ending is none of {' '.join([*FORMATS, *ARCHIVES])}; {_set_format(source)}")
    return Listing(source, urls, commit, hub_versions=hub_versions, notes=notes)


def _set_format(source: SourceConfig) -> str:
    return f"set `format` on source {source.name!r}, or give `init` its --format"


def _list_aligned(source: SourceConfig, folder: Path, workspace: Workspace) -> Listing:
    """List line-aligned files. The files that the two patterns match are paired in the order of their names."""
    source = source.model_copy(update={"format": "text"})
    first, second = (
        list_source(source.model_copy(update={"files": [pattern]}), folder, workspace).urls
        for pattern in (source.source, source.target)
    )
    if len(first) != len(second):
        raise InputError(f"source {source.name!r}: `source` matches {len(first)} files and `target` {len(second)}")
    return Listing(source, first, target_files=dict(zip(first, second.items(), strict=True)))


def _data_files(paths: dict[str, str], folder: str, card: str, source: SourceConfig, notes: list[str]) -> list[str]:
    """Return the URLs of a folder's data files, and note what else is there. `paths` has the URLs by relative path."""
    left_out = dataset_folders.choose_left_out(paths, source, dataset_folders.Card("", card))
    if paths and len(left_out) == len(paths):
        unknown = [path for path, reason in left_out.items() if reason == dataset_folders.UNKNOWN_ENDING]
        if not unknown:
            raise InputError(f"{folder} holds no data, only {', '.join(list(paths)[:3])}")
        raise InputError(
            f"{folder}: {len(unknown)} file(s) such as {unknown[0]} have no known ending; {_set_format(source)}"
        )
    notes += dataset_folders.describe_left_out(folder, left_out)
    return [url for path, url in paths.items() if path not in left_out]


def _list_local(
    pattern: str, source: SourceConfig, recipe_dir: Path, workspace: Workspace, notes: list[str]
) -> dict[str, str]:
    """Return the display name of each file that a path, folder or glob matches, by absolute path."""

    # Paths are compared as strings: pathlib's `relative_to` would be half the time of a cached run over many files.
    def below(folder: Path, paths: Iterable[str]) -> dict[str, str]:
        prefix = f"{str(folder).rstrip('/')}/"
        return {path: path.removeprefix(prefix) for path in paths}

    def named(paths: Iterable[str]) -> dict[str, str]:
        is_absolute = Path(pattern).expanduser().is_absolute()
        return {path: path for path in paths} if is_absolute else below(recipe_dir, paths)

    def matches(base: Path, pattern: str) -> Iterator[str]:
        """Yield the matching files. The workspace and `recipe.yaml` count only for a pattern inside the workspace."""
        # Unlike pathlib's, this glob leaves hidden files out, and takes absolute patterns.
        paths = (base / match for match in glob.iglob(pattern, root_dir=base, recursive=True))  # noqa: PTH207
        in_workspace = base.resolve().is_relative_to(workspace.root) or pattern.startswith(str(workspace.root))
        no_data = () if in_workspace else (f"{workspace.root}/", f"{recipe_dir / 'recipe.yaml'}/")
        for path in paths:
            if f"{os.path.normpath(path)}/".startswith(no_data):
                continue
            if path.is_file():
                yield str(path)
            elif path.is_symlink() and not path.exists():
                raise InputError(f"source {source.name!r}: {path} is a link to something that is not there")

    location = recipe_dir / Path(pattern).expanduser()
    if location.is_file():
        return named([str(location)])
    if location.is_dir():
        paths = {name: path for path, name in below(location, matches(location, "**/*")).items()}
        card = Path(paths[CARD]).read_text("utf-8-sig", "replace") if CARD in paths else ""
        display_names = named(_data_files(paths, pattern, card, source, notes))
    else:
        display_names = named(matches(recipe_dir, str(Path(pattern).expanduser())))
    if not display_names:
        nearest = next(folder for folder in (location, *location.parents) if folder.is_dir())
        contents = _describe_contents(nearest, (path.name for path in nearest.iterdir()))
        raise InputError(f"source {source.name!r}: no file matches {pattern}; {contents}")
    return display_names


def _list_remote(pattern: str, source: SourceConfig, notes: list[str]) -> dict[str, str]:
    """Return the files that a URL, remote folder or remote glob matches. Each URL is its own display name."""

    def find() -> dict[str, str]:
        try:
            filesystem, path = remote_filesystem(pattern)
            filesystem.invalidate_cache()  # fsspec keeps listings for as long as the process lives
            is_http = pattern.startswith("http")
            wildcard = re.search(r"[*\[]" if is_http else r"[*\[?]", path)
            folder = pattern.endswith("/") if is_http else not wildcard and filesystem.isdir(path)
            if not folder and not wildcard and (is_http or filesystem.exists(path)):
                return {pattern: pattern}
            entries = filesystem.find(path, detail=True) if folder else filesystem.glob(path, detail=True)
            top = path[: wildcard.start()].rpartition("/")[0] if wildcard else path.rstrip("/")
            paths = [name for name, entry in entries.items() if _is_visible_file(name.removeprefix(top), entry)]
            if not paths and not is_http:
                raise InputError(f"no file matches; {_describe_nearest_folder(filesystem, top)}")
            has_card = folder and f"{top}/{CARD}" in paths
            card = filesystem.cat_file(f"{top}/{CARD}").decode("utf-8-sig", "replace") if has_card else ""
        except Exception as error:
            if is_transient(error):
                raise
            raise InputError(f"source {source.name!r}: {pattern}: {error}") from None
        urls = {name.removeprefix(f"{top}/"): filesystem.unstrip_protocol(name) for name in paths}
        return {url: url for url in (_data_files(urls, pattern, card, source, notes) if folder else urls.values())}

    if not (display_names := with_retries(pattern, find)):
        raise InputError(f"source {source.name!r}: no file matches {pattern}")
    return display_names


def _is_visible_file(relative_path: str, entry: JsonDict) -> bool:
    """Whether a listed entry is a file, and not hidden. In a bucket, a key that ends in a slash marks a folder."""
    return entry.get("type") != "directory" and "/." not in relative_path and not relative_path.endswith("/")


def _describe_contents(folder: object, names: Iterable[str]) -> str:
    visible = sorted(name for name in names if name and not name.startswith("."))
    return f"{folder} holds {', '.join(visible[:10]) or 'nothing'}{', …' if len(visible) > 10 else ''}"


def _describe_nearest_folder(filesystem: Any, path: str) -> str:
    """Say what the nearest remote folder at or above a path holds, or that its bucket is not there."""
    while "/" in path and not filesystem.isdir(path):
        path = path.rpartition("/")[0]
    try:
        names = [name.rpartition("/")[2] for name in filesystem.ls(path, detail=False)]
    except FileNotFoundError:
        return f"there is no bucket called {path!r}"
    return _describe_contents(filesystem.unstrip_protocol(path), names)


def _local_hash_and_size(name: str, path: Path, workspace: Workspace) -> tuple[str, int]:
    try:
        return workspace.stat_cache.sha256(path), path.stat().st_size
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from None


def _remote_hash_and_size(name: str, url: str) -> tuple[str, int]:
    """Return a file's hash and size without fetching it: the hash is of its ETag, date and the like."""
    try:
        filesystem, path = remote_filesystem(url)
        info = filesystem.info(path)
    except Exception as error:
        if is_transient(error):
            raise
        problem = f"HTTP {status}" if (status := http_status(error)) else getattr(error, "strerror", None)
        raise InputError(f"{name} cannot be read: {problem or type(error).__name__}") from None
    version = info.get("blob_id") or [url, info.get("size"), *(str(info[key]) for key in _VERSION_KEYS if key in info)]
    return files.digest(version), info.get("size") or 2**30
