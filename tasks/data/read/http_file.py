"""Reading a file over HTTP, for however long that takes. Only silence times out, and a cut goes on where it was."""

import io
import logging
import ssl
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import httpx

from ....errors import FileChanged, InputError, KilnError
from ....recipes.urls import without_queries
from ....storage.timing import TIMING
from .retries import why_unreadable, with_retries

log = logging.getLogger(__name__)

RANGE_BYTES = 2**22
"""The least that a reader who seeks should ask for at once."""


def _hide_queries(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_queries(record.getMessage()), None
    return True


logging.getLogger("httpx").addFilter(_hide_queries)  # it logs the URL of each request


@cache
def _client(*, trust_env: bool) -> httpx.Client:
    """Return this process's client. It trusts the system's certificates, as fsspec's does."""
    return httpx.Client(verify=ssl.create_default_context(), follow_redirects=True, trust_env=trust_env)


class HttpFile(io.RawIOBase):
    """A remote file's bytes: by one request or, if it is `seekable`, by a request for each read.

    `name` is for messages. `hub_headers` are given for a file of the Hub, whose URL pins its content. An answer
    that has no length may be cut without a sign, so one that ends before `listed_size` counts as cut.
    """

    def __init__(
        self, name: str, url: str, hub_headers: dict[str, str] | None, *, seekable: bool, listed_size: int = 0
    ) -> None:
        self._listed_size = listed_size
        self._name = name
        self._url = url
        self._is_on_hub = hub_headers is not None
        self._headers = {"Accept-Encoding": "identity"} | (hub_headers or {})
        self._seekable = seekable
        self._position = 0
        self._has_answered = False
        self._size: int | None = None
        self._version: str | None = None
        self._is_encoded = False  # then ranges would count the compressed bytes
        self._response: httpx.Response | None = None
        self._chunks: Iterator[bytes] = iter(())
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            if not self._has_answered:
                self.read(1)
            if self._size is None:
                raise self._needs_ranges()
            offset += self._size
        elif whence == io.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise OSError("it is shorter than its format allows")
        if offset != self._position:
            self._hang_up()
            self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(self._next_chunk(len(buffer)))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        self._position += count
        return count

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _hang_up(self) -> None:
        if self._response:
            self._response.close()
        self._response, self._chunks, self._unread = None, iter(()), memoryview(b"")

    def _is_short(self) -> bool:
        return self._position < self._listed_size and not self._is_encoded

    def _needs_ranges(self) -> InputError:
        return InputError(f"{self._name} is read out of order, and its server sends no ranges; download it first")

    def _next_chunk(self, wanted: int) -> bytes:
        """Return the next bytes, or none at the end. The tries are counted anew after any progress."""
        try:
            if chunk := next(self._chunks, b""):
                return chunk
            if self._response and self._size is None:
                if self._is_short():
                    raise httpx.ReadError("the answer ends too soon")
                return b""
        except httpx.HTTPError as error:
            self._hang_up()
            if not (self._version or self._is_on_hub or self._seekable):
                # Nothing would show whether the rest is of the same file, so the caller has to start again.
                raise ConnectionError(without_queries(error)) from None
            log.warning("%s: the connection broke after %s bytes; going on", self._name, f"{self._position:,}")
        if self._size is not None and self._position >= self._size:
            return b""
        try:
            return with_retries(self._name, partial(self._request, wanted), partial(why_unreadable, self._name))
        except KilnError:
            self._hang_up()  # or the next read would take the failed answer for the file's end
            raise

    def _request(self, wanted: int) -> bytes:
        """Ask for the file from the position on, and return the first chunk of that."""
        self._hang_up()
        headers = dict(self._headers)
        if (self._position or self._seekable) and not self._is_encoded:
            last = self._position + wanted - 1 if self._seekable else ""
            headers["Range"] = f"bytes={self._position}-{last}"
        client = _client(trust_env=self._is_on_hub)
        request = client.build_request("GET", self._url, headers=headers, timeout=TIMING.remote_file_silence)
        self._response = client.send(request, stream=True)
        if self._size is None and self._response.headers.get("Content-Range") == f"bytes */{self._position}":
            self._size = self._position  # nothing was left
            return b""
        skip = self._position - self._check(self._response.raise_for_status())
        if skip < 0 or (self._seekable and skip > RANGE_BYTES):
            raise self._needs_ranges()
        self._chunks = self._response.iter_bytes()
        for chunk in self._chunks:
            if len(chunk) > skip:
                return chunk[skip:]
            skip -= len(chunk)
        if skip or self._size or self._is_short():
            raise ConnectionError("the answer ends too soon")
        return b""

    def _check(self, response: httpx.Response) -> int:
        """Return the byte at which an answer starts, after making sure that it is of the same file as those before."""
        headers = response.headers
        self._is_encoded = headers.get("Content-Encoding", "").lower() not in ("", "identity")
        start, length = "0", headers.get("Content-Length", "")
        if response.status_code == httpx.codes.PARTIAL_CONTENT:
            span, _, length = headers.get("Content-Range", "").partition("/")
            start = span.removeprefix("bytes ").partition("-")[0]
        size = int(length) if length.isdecimal() and not self._is_encoded else None
        version = None if self._is_on_hub else headers.get("ETag") or headers.get("Last-Modified")
        if not self._has_answered:
            self._has_answered, self._version = True, version
        if version != self._version or len({size, self._size} - {None}) > 1:
            raise FileChanged(f"{self._name} changed while it was being read; run again", self._name)
        self._size = self._size if size is None else size
        return int(start)
