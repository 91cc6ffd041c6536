"""A run's logs of metrics and samples: append-only files with a JSON object on each line."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, TypedDict

from ...recipes.fields import JsonDict
from .. import files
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
        self._key = key

    @property
    def path(self) -> Path:
        return self._store.fetch(self._key)

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def append(self, step: int, attempt: int, values: Mapping[str, object]) -> None:
        """Add an entry. Values that are NaN or infinite are left out, since JSON cannot hold them."""
        finite = {name: value for name, value in values.items() if not isinstance(value, float) or math.isfinite(value)}
        line = json.dumps({"step": step, "attempt": attempt, "time": time.time(), **finite})
        self._store.append(self._key, line.encode() + b"\n")

    def repair(self) -> None:
        """Cut off a last line that a crash left unfinished. No reader has counted it."""
        last = next(self._lines_backwards(), b"\n")
        if not last.endswith(b"\n"):
            os.truncate(self.path, self.size() - len(last))

    def read(self, offset: int = 0) -> Iterator[tuple[JsonDict, int]]:
        """Yield each entry from a byte offset on, with the offset that follows it."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                offset += len(line)
                if entry := _parse(line):
                    yield entry, offset

    def read_stored(self, offset: int = 0) -> Iterator[tuple[JsonDict, int]]:
        """Like `read`, but stop before the entries that would still be lost with this machine."""
        durable_bytes = self._store.durable_bytes(self._key)
        return takewhile(lambda entry: entry[1] <= durable_bytes, self.read(offset))

    def backwards(self) -> Iterator[JsonDict]:
        """Yield the entries from the newest to the oldest, reading no more of the file than is asked for."""
        return filter(None, map(_parse, self._lines_backwards()))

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


def _parse(line: bytes) -> JsonDict | None:
    """Return the line's entry, or None if it is unfinished or broken."""
    entry: JsonDict | None = files.decode_json(line)  # a machine that lost power can leave a line of zeros
    return entry if line.endswith(b"\n") else None
