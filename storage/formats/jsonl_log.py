"""A run's logs of metrics and samples: append-only files with a JSON object and its checksum on each line."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, TypedDict

from ...errors import Damaged
from ...recipes.fields import JsonDict
from .. import checksummed
from ..damage import warn_once
from ..store import Store

STAMP_KEYS = ("step", "attempt", "time")
"""The keys that every entry has besides its values."""


class Sample(TypedDict):
    """Text that the model generated at an evaluation. `gap` is shown between the prompt and the text."""

    prompt: str
    gap: str
    text: str


def sample_text(sample: Mapping[str, Any]) -> str:
    return f"{sample['prompt']}{sample.get('gap', '')}{sample['text']}"


class JsonlLog:
    """One log, with one writer. Readers never see a line that is only partly written."""

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self.key = key

    @property
    def path(self) -> Path:
        return self._store.fetch(self.key)

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def append(self, step: int, attempt: int, values: Mapping[str, object]) -> None:
        """Add an entry. Values that are NaN or infinite are left out, since JSON cannot hold them."""
        finite = {name: value for name, value in values.items() if not isinstance(value, float) or math.isfinite(value)}
        entry = {"step": step, "attempt": attempt, "time": time.time(), **finite}
        self._store.append(self.key, checksummed.encode(entry, one_line=True))

    def whole_size(self) -> int:
        """Return the size without a last line that is unfinished."""
        last = next(self._lines_backwards(), b"\n")
        return self.size() - (0 if last.endswith(b"\n") else len(last))

    def repair(self) -> None:
        """Cut off a last line that a crash left unfinished. No reader has counted it."""
        if (whole_size := self.whole_size()) < self.size():
            os.truncate(self.path, whole_size)

    def damage(self) -> Damaged:
        """Return the error for a log that has lost lines."""
        way_out = "The lines that it has lost are left out; restore it from a copy to have them back"
        return Damaged(f"{self._store.location}/{self.key}", "damaged" if self.path.exists() else "missing", way_out)

    def has_damaged_line(self) -> bool:
        try:
            for line in self._lines_backwards():
                _decode(line)
        except ValueError:
            return True
        return False

    def _parse(self, line: bytes) -> JsonDict | None:
        """Return the line's entry, or None if it has none. A damaged line is warned of."""
        try:
            return _decode(line)
        except ValueError:
            warn_once(str(self.damage()))
            return None

    def read(self, offset: int = 0) -> Iterator[tuple[JsonDict, int]]:
        """Yield each entry from a byte offset on, with the offset that follows it."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                offset += len(line)
                if entry := self._parse(line):
                    yield entry, offset

    def read_stored(self, offset: int = 0) -> Iterator[tuple[JsonDict, int]]:
        """Like `read`, but stop before the entries that would still be lost with this machine."""
        durable_bytes = self._store.durable_bytes(self.key)
        return takewhile(lambda entry: entry[1] <= durable_bytes, self.read(offset))

    def backwards(self) -> Iterator[JsonDict]:
        """Yield the entries from the newest to the oldest, reading no more of the file than is asked for."""
        return filter(None, map(self._parse, self._lines_backwards()))

    def _lines_backwards(self) -> Iterator[bytes]:
        end = self.size()
        partial_line = b""
        while end:
            start = max(0, end - 2**16)
            with self.path.open("rb") as file:
                file.seek(start)
                lines = (file.read(end - start) + partial_line).splitlines(keepends=True)
            partial_line = lines.pop(0) if start else b""
            yield from reversed(lines)
            end = start


def _decode(line: bytes) -> JsonDict | None:
    """Return the line's entry, or None if a crash left it unfinished. Raise ValueError if it is damaged."""
    if not line.endswith(b"\n") or b"\0\0" in line:  # a machine that loses power can leave a stretch of zeros
        return None
    entry = checksummed.decode(line)
    if not isinstance(entry, dict):
        raise ValueError("the line is no entry")
    return entry
