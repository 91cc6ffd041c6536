"""Text that a run keeps in its own folder, so that it outlives both the input files and the cache."""

import gzip
import json
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from ..json_record import JsonRecord


class Document(NamedTuple):
    """A document or a chunk of one, a conversation or a pair, as the clean stage stores it."""

    text: str
    hash: int
    file: int
    line: int
    """The line at which the document starts. All chunks of one document have the same."""


class DocumentsRecord(JsonRecord):
    """Some megabytes of documents, as compressed JSON. The checksum is gzip's own."""

    def _encode(self, value: Iterable[Document]) -> bytes:
        return gzip.compress(json.dumps(list(value), ensure_ascii=False).encode(), compresslevel=6, mtime=0)

    def _decode(self, data: bytes) -> list[Document]:
        try:
            return [Document(*fields) for fields in json.loads(gzip.decompress(data))]
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError from error
