"""Requests for a bucket's objects, and their retries."""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from ..store import Unreachable
from ..timing import TIMING
from .connection import connect
from .failures import Failure, Throttled

log = logging.getLogger(__name__)

T = TypeVar("T")

PART_BYTES = 2**23
_MAX_PARTS = 9000  # S3 takes 10,000
_QUIET_SECONDS = 10  # of retries, before a warning
_PACED_TRIES = 4  # of a write that the server finds too soon after another process's


class Conflict(Exception):
    """A conditional write found another version of the object than it expected."""


class Entry(NamedTuple):
    """An object in a listing."""

    size: int
    version: str


class Content(NamedTuple):
    """A small object. `modified` is by the server's clock."""

    data: bytes
    version: str
    modified: float


def keep_trying(work: Callable[[], T], failure: type[Exception], seconds: float, *, warns: bool = False) -> T:
    """Return the result of `work`. While it raises `failure`, try again for so many seconds, and then raise that."""
    try:
        return work()  # apart from the retries, so that a long upload does not use up their time
    except failure:
        if seconds <= 0:
            raise
    import tenacity  # a bare GPU machine may lack it

    def warn_once(state: Any) -> None:
        nonlocal warns
        if warns and state.seconds_since_start > _QUIET_SECONDS:
            log.warning("%s. Trying again for up to %.0f s", state.outcome.exception(), seconds)
            warns = False

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(failure),
        wait=tenacity.wait_exponential(0.1, max=3, exp_base=1.25),
        # A process that exits waits for the threads of its pools.
        stop=lambda state: (state.seconds_since_start or 0) >= seconds or not threading.main_thread().is_alive(),
        before_sleep=warn_once,
        reraise=True,
    )(work)


def _version(e_tag: str | None) -> str:
    return (e_tag or "").strip('"')  # Azure quotes it in a header, and not in a listing


def _head(client: Any, path: str) -> Any:
    """Return an object's metadata and attributes. A refusal of HEAD has no body, so its cause is asked for by GET."""
    from obstore.exceptions import BaseError

    try:
        return client.get(path, options={"head": True})
    except BaseError as error:
        if Failure(error).status not in ("400", "401", "403"):
            raise
    return client.get(path)  # the content is streamed, so it is not downloaded


class Bucket:
    """The objects under a URL, by their keys below it.

    A failed request is tried again for `patience` seconds. By default that is brief until the bucket has answered
    once, since the address may be wrong.
    """

    def __init__(self, url: str, patience: float | None = None) -> None:
        self.url = url
        scheme, _, path = url.partition("://")
        name, _, self._prefix = path.partition("/")
        self.connection = connect(scheme, name)
        self._patience = patience

    def path(self, key: str) -> str:
        """Return a key's full name in the bucket."""
        return f"{self._prefix}/{key}".strip("/")

    def _send(self, action: str, request: Callable[[Any], T], upload_bytes: int = 0, *, conditional: bool = False) -> T:
        """Call `request` with a client; and once more, with credentials that are looked up afresh, if it is refused.

        A missing object is a FileNotFoundError, and a false condition a Conflict. `action` is for other errors.
        """
        from obstore.exceptions import BaseError

        connection = self.connection
        # The timeout runs until the answer starts, which is after all of an upload.
        timeout_seconds = 10 if upload_bytes < 2**20 else 30 if upload_bytes < PART_BYTES else 120
        for _ in range(2):
            client = None
            try:
                client = connection.client(timeout_seconds)
                result = request(client)
            except (BaseError, FileNotFoundError) as error:
                failure = Failure(error)
            else:
                connection.has_answered = True
                return result
            if not failure.refuses_credentials:
                break
            connection.drop_credentials(client)
        if failure.is_missing_object or failure.is_about_a_folder:
            raise FileNotFoundError(f"{self.url}: there is no object to {action}")
        if conditional and failure.is_false_condition:
            connection.has_answered = True
            raise Conflict
        raise failure.explain(self.url, action, has_answered=connection.has_answered)

    def _persist(self, work: Callable[[], T]) -> T:
        usual = TIMING.bucket_patience if self.connection.has_answered else TIMING.bucket_first_contact
        return keep_trying(work, Unreachable, usual if self._patience is None else self._patience, warns=True)

    def _read(self, key: str, request: Callable[[Any], T]) -> T:
        return self._persist(lambda: self._send(f"read {key or 'the workspace'}", request))

    def _read_or_none(self, key: str, request: Callable[[Any], T]) -> T | None:
        """Like `_read`, but return None for a missing object."""
        try:
            return self._read(key, request)
        except FileNotFoundError:
            return None

    def _write(
        self, verb: str, key: str, request: Callable[[Any], T], size: int = 0, *, conditional: bool = False
    ) -> T:
        """Send a request that changes an object, at the pace that the server takes. `size` is that of an upload."""

        def guarded(client: Any) -> T:
            self._before_write()  # here, after any waiting for the pace or for credentials
            return request(client)

        def send() -> T:
            with self.connection.pacing(self.path(key)):
                return self._send(f"{verb} {key}", guarded, size, conditional=conditional)

        def send_in_turn() -> T:
            for _ in range(_PACED_TRIES - 1):
                with suppress(Throttled):
                    return send()
            return send()

        return self._persist(send_in_turn)

    def _before_write(self) -> None:
        """Raise unless a write or a deletion may be sent now. It always may, but see FencedBucket."""

    def list(self, key: str) -> dict[str, Entry]:
        """Return all objects under a folder, by their names below it."""
        folder = self.path(key)
        objects = self._read(key, lambda client: client.list(folder or None, chunk_size=1000).collect())
        entries = {item["path"]: Entry(item["size"], _version(item["e_tag"])) for item in objects}
        # Some tools store an empty object for each folder, and obstore drops the slash at the end of its name.
        parents = {path[: slash.start()] for path in entries for slash in re.finditer("/", path)} | {folder}
        return {
            path[len(folder) :].lstrip("/"): entry
            for path, entry in entries.items()
            if path not in parents and (entry.size or "." in path.rpartition("/")[2])
        }

    def folders(self, key: str) -> Sequence[str]:
        """Return the names of the folders directly inside one."""
        listing = self._read(key, lambda client: client.list_with_delimiter(self.path(key) or None))
        return [prefix.rpartition("/")[2] for prefix in listing["common_prefixes"]]

    def size(self, key: str) -> int | None:
        return self._read_or_none(key, lambda client: int(_head(client, self.path(key)).meta["size"]))

    def get(self, key: str) -> Content | None:
        def request(client: Any) -> Content:
            answer = client.get(self.path(key))
            meta = answer.meta
            return Content(bytes(answer.bytes()), _version(meta["e_tag"]), meta["last_modified"].timestamp())

        return self._read_or_none(key, request)

    def get_ranges(self, key: str, spans: Sequence[range]) -> Sequence[bytes]:
        """Return these spans of an object's bytes."""
        bounds = {"starts": [span.start for span in spans], "ends": [span.stop for span in spans]}
        parts = self._read(key, lambda client: client.get_ranges(self.path(key), **bounds, coalesce=0))
        return [bytes(part) for part in parts]

    def uploaded_hash(self, key: str) -> str | None:
        """Return an object's `sha256` attribute: the empty text if it has none, and None if the object is missing."""
        answer = self._read_or_none(key, lambda client: _head(client, self.path(key)))
        if answer is None:
            return None
        return {name.lower(): str(value) for name, value in answer.attributes.items()}.get("sha256", "")

    def download(self, key: str, path: Path) -> str | None:
        """Copy an object to a file, and return its SHA-256; or None if there is no such object."""

        def request(client: Any) -> str:
            digest = hashlib.sha256()
            file.seek(0)
            file.truncate()
            for chunk in client.get(self.path(key)).stream(2**20):
                digest.update(chunk)
                file.write(chunk)
            return digest.hexdigest()

        with path.open("wb") as file:
            return self._read_or_none(key, request)

    def put(self, key: str, data: bytes) -> None:
        """Write a small object."""
        self._write("write", key, lambda client: client.put(self.path(key), data, use_multipart=False), len(data))

    def put_if(self, key: str, data: bytes, version: str | None) -> str:
        """Write a small object that has this version or, for None, does not exist. Return its new version."""

        def request(client: Any) -> Any:
            mode: Any = "create" if version is None else {"e_tag": f'"{version}"'}
            if version is not None and self.connection.scheme == "gs":  # which compares generations, and lists none
                current = _head(client, self.path(key)).meta
                if _version(current["e_tag"]) != version:
                    raise Conflict
                mode["version"] = current["version"]
            return client.put(self.path(key), data, mode=mode)

        try:
            return _version(self._write("write", key, request, len(data), conditional=True)["e_tag"])
        except (Conflict, FileNotFoundError):
            current = self.get(key)  # an earlier try may have been carried out, and its answer lost
            if current is None or current.data != data:
                raise Conflict from None
            return current.version

    def upload(self, key: str, file: IO[bytes], **options: Any) -> None:
        """Write an object of any size. It appears whole. `options` are obstore's."""
        size = file.seek(0, os.SEEK_END)
        parts = {"chunk_size": max(PART_BYTES, size // _MAX_PARTS), "max_concurrency": 4}

        def request(client: Any) -> None:
            file.seek(0)
            client.put(self.path(key), file, **parts, **options)

        self._write("write", key, request, size, conditional="mode" in options)

    def delete(self, key: str) -> None:
        """Delete an object, if it exists. Where folders are objects too, one that is not empty stays."""
        with suppress(FileNotFoundError):
            self._write("delete", key, lambda client: client.delete(self.path(key)))
