"""From a source's `files` or `hub` to the files themselves, each with a hash that follows its content."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from ....errors import InputError
from ....modeling.common import cpu_count
from ....recipes.source import SourceConfig
from ....recipes.urls import without_queries
from ....storage import files
from ....storage.workspace import Workspace
from . import dataset_folders, hub
from .dataset_folders import CARD, UNKNOWN_ENDING, Card, has_readable_ending
from .remote import is_http, public_name, remote_filesystem
from .retries import why_unreadable, with_retries
from .streams import ARCHIVES, ASSUMED_SIZE, FORMATS, FileSlice, describe_ending, file_stamp, is_remote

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
    """Sentences for the user on the files that were left out of its folders."""

    @property
    def has_remote_files(self) -> bool:
        return any(map(is_remote, self.urls.values()))

    def only(self, names: Collection[str]) -> "Listing":
        return replace(self, urls={name: url for name, url in self.urls.items() if name in names})

    def files(self, workspace: Workspace) -> Iterator[FileSlice]:
        """Yield each file with its hash. It is lazy, so that a file beyond `max_documents` is never touched."""
        return (self._file(name, workspace) for name in self.urls)

    def all_files(self, workspace: Workspace) -> list[FileSlice]:
        """Return all files with their hashes. Local ones are hashed on all cores."""
        if self.has_remote_files:
            return list(self.files(workspace))
        files_per_job = 1 + len(self.urls) // _MAX_HASHING_JOBS
        # Its threads are daemons. With a ThreadPoolExecutor, Ctrl+C would wait for each thread to finish its file.
        with ThreadPool(cpu_count()) as threads:
            return list(threads.imap(lambda name: self._file(name, workspace), self.urls, files_per_job))

    def _file(self, name: str, workspace: Workspace) -> FileSlice:
        file = self._hashed(name, self.urls[name], workspace)
        if name not in self.target_files:
            return file
        target_file = self._hashed(*self.target_files[name], workspace)
        if target_file.content == file.content and file.size:
            raise InputError(
                f"source {self.source.name!r}: {name} is the same on both sides, so the model would learn to "
                "copy. If it has both languages, give it in `files`, and its columns as `source` and `target`"
            )
        return replace(file, content=files.digest([file.content, target_file.content]), target_file=target_file)

    def _hashed(self, name: str, url: str, workspace: Workspace) -> FileSlice:
        ending = describe_ending(url)
        file_format = "text" if self.source.is_aligned_files else ending.read_as(self.source)
        stamp = file_stamp(url)
        if url in self.hub_versions:
            git_hash, size = self.hub_versions[url]
            content = files.digest(git_hash)
        elif is_remote(url):
            content, size = with_retries(name, partial(_remote_hash_and_size, url), partial(why_unreadable, name))
        else:
            try:
                content, size = workspace.stat_cache.sha256(Path(url)), Path(url).stat().st_size
            except OSError as error:
                raise InputError(f"{name} cannot be read: {error.strerror}") from None
        return FileSlice(name, url, content, file_format, ending.compression, size, stamp=stamp)


def _remote_hash_and_size(url: str) -> tuple[str, int]:
    """Return a file's hash and size without fetching it: the hash is of its ETag, date and the like."""
    filesystem, path = remote_filesystem(url)
    info = filesystem.info(path)
    marks = [str(info[key]) for key in _VERSION_KEYS if key in info]
    # A new password leaves the hash as it is, unless nothing but the query could tell two files apart.
    address = path if is_http(url) and not marks else url
    version = info.get("blob_id") or [address, info.get("size"), *marks]
    return files.digest(version), info.get("size") or ASSUMED_SIZE


def list_source(source: SourceConfig, folder: Path, workspace: Workspace, *, may_be_empty: bool = False) -> Listing:
    """List a source's files by name, with paths relative to `folder`.

    A pattern that matches nothing is an error. With `may_be_empty`, a local one is not, if its folder is there.
    """
    if source.is_aligned_files:
        # The files that the two patterns match are paired in the order of their names.
        finder = _FileFinder(source.replace(format="text"), folder, workspace, may_be_empty)
        sources, targets = finder.find([str(source.source)]), finder.find([str(source.target)])
        if len(sources) != len(targets):
            raise finder.error(f"`source` matches {len(sources)} files and `target` {len(targets)}")
        return Listing(finder.source, sources, target_files=dict(zip(sources, targets.items(), strict=True)))
    if source.hub:
        dataset = hub.list_dataset(source.hub.replace(split=source.hub.split or source.split), workspace.stat_cache)
        # A name leaves out the commit, so that it stays the same from one commit to the next.
        urls = {re.sub(r"^hf://datasets/([^@]+)@\w+/", r"\1/", url): url for url in sorted(dataset.files)}
        defaults = {key: value for key, value in dataset.source_defaults.items() if getattr(source, key) == "auto"}
        listing = Listing(source.replace(**defaults), urls, dataset.commit, hub_versions=dataset.files)
    else:
        finder = _FileFinder(source, folder, workspace, may_be_empty)
        urls = finder.find(source.files)
        notes = finder.notes + dataset_folders.describe_held_out_names(urls, source.split)
        listing = Listing(source, urls, notes=notes)
    for name, url in urls.items():
        if not has_readable_ending(url, source):
            raise InputError(f"{name}: its ending is none of {' '.join([*FORMATS, *ARCHIVES])}; {_set_format(source)}")
    return listing


def _set_format(source: SourceConfig) -> str:
    return f"set `format` on source {source.name!r}, or give `init` its --format"


@dataclass
class _FileFinder:
    """Expands a source's paths, URLs, folders and globs into files. `notes` collects what is left out of folders."""

    source: SourceConfig
    recipe_dir: Path
    workspace: Workspace
    may_be_empty: bool = False
    notes: list[str] = field(default_factory=list)

    def find(self, patterns: list[str]) -> dict[str, str]:
        """Return each file's URL or absolute path, by name and in the order of the names."""
        names: dict[str, str] = {}  # by URL, so that a file matched twice is read once
        for pattern in patterns:
            if is_remote(pattern):
                names |= {url: public_name(url) for url in self._find_remote(pattern)}
            elif Path(pattern).expanduser().is_absolute():
                names |= {path: path for path in self._find_local(pattern)}
            else:
                names |= _relative_names(self.recipe_dir, self._find_local(pattern))
        return dict(sorted((name, url) for url, name in names.items()))

    def error(self, problem: str) -> InputError:
        return InputError(f"source {self.source.name!r}: {problem}")

    def _data_files(self, folder: str, urls: dict[str, str], readme: str) -> list[str]:
        """Return the URLs of a folder's data files, and note the others. `urls` has all, by relative path."""
        left_out = dataset_folders.choose_left_out(urls, self.source, Card(readme, self.source.split))
        if urls and len(left_out) == len(urls):
            unknown = [path for path, reason in left_out.items() if reason == UNKNOWN_ENDING]
            if not unknown:
                raise InputError(f"{folder} holds no data, only {', '.join(list(urls)[:3])}")
            advice = _set_format(self.source)
            raise InputError(f"{folder}: {len(unknown)} file(s) such as {unknown[0]} have no known ending; {advice}")
        self.notes += dataset_folders.describe_left_out(folder, left_out)
        return [url for path, url in urls.items() if path not in left_out]

    def _find_local(self, pattern: str) -> list[str]:
        location = self.recipe_dir / Path(pattern).expanduser()
        if location.is_file():
            return [str(location)]
        if location.is_dir():
            inside = {name: path for path, name in _relative_names(location, self._glob(location, "**/*")).items()}
            readme = Path(inside[CARD]).read_text("utf-8-sig", "replace") if CARD in inside else ""
            paths = self._data_files(pattern, inside, readme)
        else:
            paths = list(self._glob(self.recipe_dir, str(Path(pattern).expanduser())))
        if not paths:
            nearest = next(folder for folder in (location, *location.parents) if folder.is_dir())
            below = location.relative_to(nearest).parts
            if self.may_be_empty and (not below or glob.has_magic(below[0])):
                return []
            contents = _describe_contents(nearest, (path.name for path in nearest.iterdir()))
            raise self.error(f"no file matches {pattern}; {contents}")
        return paths

    def _glob(self, base: Path, pattern: str) -> Iterator[str]:
        """Yield the matching files. The workspace and `recipe.yaml` match only a pattern inside the workspace."""
        root = self.workspace.root
        in_workspace = base.resolve().is_relative_to(root) or pattern.startswith(str(root))
        excluded = () if in_workspace else (f"{root}/", f"{self.recipe_dir / 'recipe.yaml'}/")
        # Unlike pathlib's, this glob leaves hidden files out, and takes absolute patterns.
        for match in glob.iglob(pattern, root_dir=base, recursive=True):  # noqa: PTH207
            path = base / match
            if f"{os.path.normpath(path)}/".startswith(excluded):
                continue
            if path.is_file():
                yield str(path)
            elif path.is_symlink() and not path.exists():
                raise self.error(f"{path} is a link to something that is not there")

    def _find_remote(self, pattern: str) -> list[str]:
        def explain(error: Exception) -> str:
            return f"source {self.source.name!r}: {pattern}: {without_queries(error)}"

        if not (urls := with_retries(pattern, partial(self._ask_server, pattern), explain)):
            raise self.error(f"no file matches {pattern}")
        return urls

    def _ask_server(self, pattern: str) -> list[str]:
        filesystem, path = remote_filesystem(pattern)
        filesystem.invalidate_cache()  # fsspec keeps listings for as long as the process lives
        on_web = is_http(pattern)  # there `?` starts a query, and only a last slash marks a folder
        wildcard = re.search(r"[*\[]", path.partition("?")[0]) if on_web else re.search(r"[*\[?]", path)
        is_folder = pattern.endswith("/") if on_web else not wildcard and filesystem.isdir(path)
        if not is_folder and not wildcard and (on_web or filesystem.exists(path)):
            return [pattern]
        entries = filesystem.find(path, detail=True) if is_folder else filesystem.glob(path, detail=True)
        top = path[: wildcard.start()].rpartition("/")[0] if wildcard else path.rstrip("/")
        urls = {}
        for name, entry in entries.items():
            is_file = entry.get("type") != "directory" and not name.endswith("/")  # a bucket's marker of a folder
            is_hidden = "/." in name.removeprefix(top)
            if is_file and not is_hidden:
                url = _full_url(filesystem, name, pattern)
                urls[public_name(url).removeprefix(f"{_full_url(filesystem, top, pattern)}/")] = url
        if not urls and not on_web:
            raise self.error(f"{pattern}: no file matches; {_describe_nearest_folder(filesystem, top, pattern)}")
        if not is_folder:
            return list(urls.values())
        readme = filesystem.cat_file(f"{top}/{CARD}").decode("utf-8-sig", "replace") if CARD in urls else ""
        return self._data_files(pattern, urls, readme)


def _full_url(filesystem: Any, path: str, pattern: str) -> str:
    """Return the URL of a path that a pattern led to. adlfs would change the scheme, and leave the account out."""
    if container := re.match(r"(az|abfss?)://[^/]+", pattern):
        return container[0] + "".join(path.partition("/")[1:])
    return str(filesystem.unstrip_protocol(path))


def _relative_names(folder: Path, paths: Iterable[str]) -> dict[str, str]:
    """Return each path's name below the folder. pathlib's `relative_to` would double the time of a cached run."""
    prefix = f"{str(folder).rstrip('/')}/"
    return {path: path.removeprefix(prefix) for path in paths}


def _describe_contents(folder: object, names: Iterable[str]) -> str:
    visible = sorted(name for name in names if name and not name.startswith("."))
    return f"{folder} holds {', '.join(visible[:10]) or 'nothing'}{', …' if len(visible) > 10 else ''}"


def _describe_nearest_folder(filesystem: Any, path: str, pattern: str) -> str:
    """Say what the nearest remote folder at or above a path holds, or that its bucket is not there."""
    while "/" in path and not filesystem.isdir(path):
        path = path.rpartition("/")[0]
    try:
        names = [name.rpartition("/")[2] for name in filesystem.ls(path, detail=False)]
    except FileNotFoundError:
        return f"there is no bucket called {path!r}"
    return _describe_contents(_full_url(filesystem, path, pattern), names)
