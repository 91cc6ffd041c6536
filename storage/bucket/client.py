"""Requests to a bucket, through obstore, and what their failures mean to the user."""

import hashlib
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

from ...errors import InputError, KilnError, missing_extra
from ..store import Unreachable
from ..timing import TIMING

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 32
_PART_BYTES = 2**23
_MAX_PARTS = 9000  # S3 takes 10,000

_CREDENTIALS = {  # by scheme
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}


class Conflict(Exception):
    """A conditional write found another version than it expected."""


class Entry(NamedTuple):
    """An object in a listing."""

    size: int
    version: str


class Content(NamedTuple):
    """A small object."""

    data: bytes
    version: str
    modified: float
    """By the server's clock."""


def checked_url(url: str) -> str:
    """Return a workspace's URL without a slash at its end, or raise an InputError that says what is wrong with it."""
    scheme, _, path = url.partition("://")
    scheme = scheme.lower()
    if scheme not in _CREDENTIALS:
        raise InputError(f"a workspace is a folder, or starts with s3://, gs:// or az://; not with {scheme}://")
    name, *prefix = path.rstrip("/").split("/")
    if "@" in name or ":" in name or "?" in path:  # so the URL is not shown
        raise InputError(f"the workspace's URL takes only a bucket and a path. Set {_CREDENTIALS[scheme]} instead")
    if not re.fullmatch(r"[\w.-]+", name, re.A) or (prefix and not is_valid_key("/".join(prefix))):
        raise InputError(f"write the workspace {url} as {scheme}://BUCKET/PATH")
    if not find_spec("obstore") or (scheme == "s3" and not find_spec("botocore")):
        raise missing_extra(f"a workspace at {scheme}://", scheme)
    return "/".join([f"{scheme}://{name}", *prefix])


def is_valid_key(key: str) -> bool:
    return key.isprintable() and not {"", ".", ".."} & set(key.split("/"))


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int = _THREADS) -> list[R]:
    """Return the function of each item. The calls wait for the bucket side by side."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, items))
    finally:
        was_interrupted = not isinstance(sys.exception(), Exception | None)
        pool.shutdown(wait=not was_interrupted, cancel_futures=True)


def back_off(failing_seconds: float) -> None:
    """Pause before the next try of something that has been failing for so long."""
    time.sleep(min(3, 0.1 + failing_seconds / 4))


def _aws_settings() -> dict[str, Any]:
    """Return what obstore does not find by itself. It reads only the environment, and botocore also ~/.aws."""
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        return {}
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = Session()
    try:
        profile = session.get_scoped_config()
        provider = Boto3CredentialProvider(session)
        provider()
    except (BotoCoreError, ValueError) as error:
        cause = f" ({error})" if isinstance(error, BotoCoreError) else ""
        raise InputError(f"there are no credentials for S3{cause}: set {_CREDENTIALS['s3']}") from None
    from_profile = {
        "region": None if os.environ.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"} else profile.get("region"),
        "endpoint": None if "AWS_ENDPOINT_URL" in os.environ else profile.get("endpoint_url"),
    }
    return {"credential_provider": provider} | {key: value for key, value in from_profile.items() if value}


class _Connection:
    """One bucket's obstore clients."""

    def __init__(self, address: str) -> None:
        self.has_answered = False
        self._address = address
        self.client = cache(self._new_client)

    def _new_client(self, timeout_seconds: int) -> Any:
        from obstore.store import from_url

        options: Any = {
            "allow_http": True,  # only an endpoint that the user gives can ask for it
            "connect_timeout": "5s",
            "read_timeout": f"{timeout_seconds}s",
            "timeout": "1day",
        }
        # These retries save the other parts of a large upload. All longer waiting is done by Bucket.
        retries: Any = {"max_retries": timeout_seconds // 5, "retry_timeout": timedelta(seconds=timeout_seconds)}
        settings = _aws_settings() if self._address.startswith("s3:") else {}
        return from_url(self._address, client_options=options, retry_config=retries, **settings)


@cache
def _connection(address: str, settings: tuple[tuple[str, str], ...]) -> _Connection:
    """`settings` are only the cache's key, for a process that changes its credentials."""
    return _Connection(address)


class _Guarded:
    """A file that can be read only as long as a condition holds."""

    def __init__(self, file: IO[bytes], condition: Callable[[], bool]) -> None:
        self.seek = file.seek
        self._file = file
        self._condition = condition

    def read(self, size: int = -1) -> bytes:
        if not self._condition():
            raise TimeoutError("the upload was given up, since its lease could not be renewed")
        return self._file.read(size)


def _version(e_tag: str | None) -> str:
    return (e_tag or "").strip('"')  # Azure quotes it in a header, and not in a listing


class Bucket:
    """The objects under a URL, by their keys below it.

    A failed request is tried again for `patience` seconds. By default that is brief until the bucket has answered
    once, since the address may be wrong.
    """

    def __init__(self, url: str, patience: float | None = None) -> None:
        self.url = url
        self.scheme, _, path = url.partition("://")
        self.name, _, self._prefix = path.partition("/")
        self._patience = patience
        settings = tuple(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
        self.connection = _connection(f"{self.scheme}://{self.name}", settings)

    def expect_answers(self) -> None:
        """Be patient from the first request on, as in a process whose parent has reached the bucket."""
        self.connection.has_answered = True

    def path(self, key: str) -> str:
        """Return a key's full name in the bucket."""
        return f"{self._prefix}/{key}".strip("/")

    def explain(self, error: Exception) -> KilnError:
        """Return the error to show. An answer's body is left out, since it may repeat the request's credentials."""
        text = str(error)
        status = re.search(r"status code: (\d{3})", text)
        code = re.search(r"<Code>(\w+)</Code>", text)
        if re.search("NoSuchBucket|ContainerNotFound", text):
            return InputError(f"there is no bucket called {self.name!r}; create it, or check the workspace's URL")
        if re.search("redirect without LOCATION|PermanentRedirect|AuthorizationHeaderMalformed", text):
            return InputError(f"the bucket {self.name!r} is in another region: set AWS_REGION")
        if status and status[1] == "501":
            return InputError(f"{self.url} does not support conditional writes, which keep two machines off one run")
        is_refusal = type(error).__name__ in ("PermissionDeniedError", "UnauthenticatedError")
        is_refusal |= bool((status and status[1] in ("401", "403")) or re.search("(Expired|Invalid)Token", text))
        if not self.connection.has_answered:  # later, it is a service that renews them that is failing
            is_refusal |= bool(re.search("(?i)token request|account must be specified|credentials? (file|from)", text))
        if is_refusal:
            why = f" ({code[1]})" if code else ""
            variables = _CREDENTIALS[self.scheme]
            return InputError(f"the credentials for {self.url} are missing or refused{why}: check {variables}")
        cause = re.search("(?i)connection refused|connection reset|timed ?out|dns error|certificate", text)
        why = f"HTTP {status[1]}" if status else cause[0].lower().replace("dout", "d out") if cause else "no connection"
        return Unreachable(f"the bucket at {self.url} does not answer ({why})")

    def _request(self, request: Callable[[Any], T], upload_bytes: int = 0) -> T:
        """Call `request` with a client. A missing object is a FileNotFoundError, and a failed condition a Conflict."""
        from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

        connection = self.connection
        failing_since = None
        has_warned = False
        # The timeout runs until the answer starts, which is after all of an upload.
        timeout_seconds = 10 if upload_bytes < 2**20 else 30 if upload_bytes < _PART_BYTES else 120
        while True:
            try:
                result = request(connection.client(timeout_seconds))
                connection.has_answered = True
                return result
            except (AlreadyExistsError, PreconditionError):
                raise Conflict from None
            except FileNotFoundError as error:
                if not re.search("NoSuchBucket|ContainerNotFound", str(error)):
                    raise
                problem = self.explain(error)
            except BaseError as error:
                problem = self.explain(error)
            usual = TIMING.bucket_patience if connection.has_answered else TIMING.bucket_first_contact
            patience = usual if self._patience is None else self._patience
            failing_since = failing_since or time.monotonic()
            waited = time.monotonic() - failing_since
            is_exiting = not threading.main_thread().is_alive()  # which waits for the threads of a pool
            if not isinstance(problem, Unreachable) or waited >= patience or is_exiting:
                raise problem
            if waited > 10 and not has_warned:
                log.warning("%s. Trying again for up to %.0f s", problem, patience)
                has_warned = True
            back_off(waited)

    def list(self, key: str) -> dict[str, Entry]:
        """Return all objects under a folder, by their names below it."""
        folder = self.path(key)
        objects = self._request(lambda client: client.list(folder or None, chunk_size=1000).collect())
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
        listing = self._request(lambda client: client.list_with_delimiter(self.path(key) or None))
        return [prefix.rpartition("/")[2] for prefix in listing["common_prefixes"]]

    def size(self, key: str) -> int | None:
        try:
            return int(self._request(lambda client: client.head(self.path(key)))["size"])
        except FileNotFoundError:
            return None

    def get(self, key: str) -> Content | None:
        def request(client: Any) -> Content:
            answer = client.get(self.path(key))
            meta = answer.meta
            return Content(bytes(answer.bytes()), _version(meta["e_tag"]), meta["last_modified"].timestamp())

        try:
            return self._request(request)
        except FileNotFoundError:
            return None

    def get_ranges(self, key: str, spans: Sequence[range]) -> Sequence[bytes]:
        """Return these spans of an object's bytes."""
        bounds = {"starts": [span.start for span in spans], "ends": [span.stop for span in spans]}
        parts = self._request(lambda client: client.get_ranges(self.path(key), **bounds, coalesce=0))
        return [bytes(part) for part in parts]

    def put(self, key: str, data: bytes) -> str:
        """Write a small object, and return its version."""
        answer = self._request(lambda client: client.put(self.path(key), data, use_multipart=False), len(data))
        return _version(answer["e_tag"])

    def put_if(self, key: str, data: bytes, version: str | None) -> str:
        """Like `put`, but raise Conflict unless the object has this version or, for None, does not exist."""

        def request(client: Any) -> Any:
            mode: Any = "create" if version is None else {"e_tag": f'"{version}"'}
            if version is not None and self.scheme == "gs":  # which compares generations, and lists none
                current = client.head(self.path(key))
                if _version(current["e_tag"]) != version:
                    raise Conflict
                mode["version"] = current["version"]
            return client.put(self.path(key), data, mode=mode)

        try:
            return _version(self._request(request, len(data))["e_tag"])
        except (Conflict, FileNotFoundError):
            current = self.get(key)  # an earlier try may have been carried out, and its answer lost
            if current is None or current.data != data:
                raise Conflict from None
            return current.version

    def upload(self, key: str, file: IO[bytes], **options: Any) -> None:
        """Write an object of any size. It appears whole. `options` are obstore's."""
        size = file.seek(0, os.SEEK_END)
        parts = {"chunk_size": max(_PART_BYTES, size // _MAX_PARTS), "max_concurrency": 4}

        def request(client: Any) -> None:
            file.seek(0)
            client.put(self.path(key), file, **parts, **options)

        self._request(request, size)

    def upload_new(self, key: str, file: IO[bytes], sha256: str, may_go_on: Callable[[], bool]) -> None:
        """Upload an object that does not exist, so that `uploaded_hash` gives `sha256`.

        Only a small one can be written on that condition, and raise Conflict. So `may_go_on` is asked for each part.
        """
        condition = {"mode": "create"} if file.seek(0, os.SEEK_END) <= _PART_BYTES else {}
        self.upload(key, cast(IO[bytes], _Guarded(file, may_go_on)), attributes={"sha256": sha256}, **condition)

    def uploaded_hash(self, key: str) -> str | None:
        """Return None if there is no such object, and the empty text if `upload_new` did not write it."""
        try:
            answer = self._request(lambda client: client.get(self.path(key), options={"head": True}))
        except FileNotFoundError:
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
            try:
                return self._request(request)
            except FileNotFoundError:
                return None

    def delete(self, keys: Sequence[str]) -> None:
        """Delete objects, if they exist."""

        def delete_one(key: str) -> None:
            with suppress(FileNotFoundError):
                self._request(lambda client: client.delete(self.path(key)))

        in_parallel(delete_one, keys)
