"""Values computed from files, cached by each file's `stat`, so that a rerun opens no input and no manifest again."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from . import checksummed, files
from .timing import TIMING

T = TypeVar("T")


class StatCache:
    """A cache in one JSON file. Losing it, or damage to it, costs only time. Nothing is written before `save`.

    Files under `root` are named from there, so that it can be moved.
    """

    def __init__(self, path: Path, root: Path) -> None:
        self._path = path
        self._root = root.absolute()
        self._entries: dict[str, tuple[list[int], Any]] = {}
        with suppress(ValueError):
            self._entries = checksummed.decode(files.read_bytes(path) or b"{}")
        self._dirty = False

    @classmethod
    def of_workspace(cls, root: Path) -> "StatCache":
        return cls(root / "cache/memo.json", root)

    def get(self, path: Path, topic: str, compute: Callable[[Path], T], *, written_once: bool = False) -> T:
        """Return `compute(path)`, from the cache while the file is unchanged. `topic` names what is computed.

        A file that was written a moment ago is cached only if it is of a kind that is `written_once`.
        """
        stat = path.stat()
        name = str(path.absolute()).removeprefix(f"{self._root}{os.sep}")
        key = f"{name}:{topic}"  # device numbers differ among the machines that mount one file system
        # No program can set ctime back, so an edit shows even if it keeps the size and the modification time.
        stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        if key in self._entries and self._entries[key][0] == stamp:
            cached: T = self._entries[key][1]
            return cached
        settled = written_once or time.time() - stat.st_ctime > TIMING.file_settled
        value = compute(path)
        if settled:
            self._entries[key] = (stamp, value)
            self._dirty = True
        return value

    def remember(self, key: str, value: Any) -> None:
        """Keep a JSON value that belongs to no local file, such as the listing of a remote dataset."""
        self._entries[key] = ([], value)
        self._dirty = True

    def recall(self, key: str) -> Any:
        """Return what `remember` kept, or None."""
        return self._entries.get(key, ([], None))[1]

    def sha256(self, path: Path) -> str:
        return self.get(path, "sha256", files.sha256)

    def forget_deleted_files(self) -> None:
        def exists(key: str) -> bool:  # a Path's own method raises in a folder that may not be read
            return os.path.exists(self._root / key.rpartition(":")[0])  # noqa: PTH110

        kept = {key: entry for key, entry in self._entries.items() if not entry[0] or exists(key)}
        self._dirty |= len(kept) < len(self._entries)
        self._entries = kept

    def save(self) -> None:
        if self._dirty:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(self._path, checksummed.encode(self._entries, one_line=True), durable=False)
            self._dirty = False
