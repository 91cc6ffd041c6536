"""Text that a run keeps in its own folder, so that it outlives both the input files and the cache."""

import gzip
import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import KilnError
from ..store import Store


class Document(NamedTuple):
    """A document or a chunk of one, a conversation or a pair, as the clean stage stores it."""

    text: str
    hash: int
    file: int
    line: int
    """The line at which the document starts. All chunks of one document have the same."""


@dataclass(frozen=True)
class DocumentsRecord:
    """Some megabytes of documents, as compressed JSON."""

    store: Store
    key: str

    def read(self) -> list[Document] | None:
        """Return the documents, or None if there is no such record."""
        data = self.store.read(self.key)
        try:
            return None if data is None else [Document(*fields) for fields in json.loads(gzip.decompress(data))]
        except (OSError, EOFError, ValueError, zlib.error):
            raise KilnError(f"{self.store.location}/{self.key} is damaged; restore it, or delete it") from None

    def write(self, documents: Iterable[Document]) -> None:
        text = json.dumps(list(documents), ensure_ascii=False)
        self.store.write(self.key, gzip.compress(text.encode(), compresslevel=6, mtime=0))
