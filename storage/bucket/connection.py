"""Reaching a bucket through obstore: its URL, and a process's clients for it."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from ...errors import InputError, missing_extra
from ..store import Unreachable
from ..timing import TIMING
from . import credentials
from .failures import Throttled

_LIBRARIES = {"s3": ["obstore", "botocore"], "gs": ["obstore", "google", "google.auth"], "az": ["obstore"]}
_SERVICES = {"s3": "S3", "gs": "Google Cloud Storage"}


def is_valid_key(key: str) -> bool:
    return key.isprintable() and not {"", ".", ".."} & set(key.split("/"))


def checked_url(url: str) -> str:
    """Return a workspace's URL without a slash at its end, or raise an InputError that says what is wrong with it."""
    scheme, _, path = url.partition("://")
    scheme = scheme.lower()
    if scheme not in _LIBRARIES:
        raise InputError(f"a workspace is a folder, or starts with s3://, gs:// or az://; not with {scheme}://")
    name, *prefix = path.rstrip("/").split("/")
    if "@" in name or ":" in name or "?" in path:  # it may hold a secret, so the message does not repeat it
        variables = credentials.VARIABLES[scheme]
        raise InputError(f"the workspace's URL takes only a bucket and a path. Set {variables} instead")
    if not re.fullmatch(r"[\w.-]+", name, re.A) or (prefix and not is_valid_key("/".join(prefix))):
        raise InputError(f"write the workspace {url} as {scheme}://BUCKET/PATH")
    if not all(map(find_spec, _LIBRARIES[scheme])):
        raise missing_extra(f"a workspace at {scheme}://", scheme)
    return "/".join([f"{scheme}://{name}", *prefix])


class Connection:
    """A process's obstore clients for the bucket `name`: one for each timeout, all with the same credentials."""

    def __init__(self, scheme: str, name: str) -> None:
        self.scheme = scheme
        self.name = name
        self.has_answered = False
        self.clock_reading: tuple[float, float] | None = None
        """The server's time when it was last read, and this machine's monotonic time just after that."""
        self.renewals = 0
        """How often the credentials have been refused, and looked up again."""
        self._clients: dict[int, Any] = {}
        self._credentials: dict[str, Any] | None = None
        self._lock = threading.Lock()
        self._is_paced = scheme == "gs"  # any other server has to ask for it first, as R2 does
        self._next_write: dict[str, float] = {}  # by path, on the monotonic clock

    def client(self, timeout_seconds: int) -> Any:
        with self._lock:
            if timeout_seconds not in self._clients:
                self._clients[timeout_seconds] = self._new_client(timeout_seconds)
            return self._clients[timeout_seconds]

    def drop_credentials(self, refused_client: Any) -> None:
        """Have the next client look the credentials up again, unless another thread has seen to that already."""
        with self._lock:
            if any(client is refused_client for client in self._clients.values()):
                self._clients = {}
                self._credentials = None
                self.renewals += 1

    def _find_credentials(self) -> dict[str, Any]:
        try:
            return credentials.find(self.scheme)
        except credentials.NoCredentials as error:
            service = _SERVICES[self.scheme]
            cause = f" ({error})" if str(error) else ""
            if self.has_answered:  # so they are set up rightly, and the service that gives them out is failing
                raise Unreachable(f"the credentials for {service} could not be renewed{cause}") from None
            variables = credentials.VARIABLES[self.scheme]
            raise InputError(f"there are no credentials for {service}{cause}: set {variables}") from None

    def _new_client(self, timeout_seconds: int) -> Any:
        from obstore.store import from_url

        options: Any = {
            "allow_http": True,  # only an endpoint that the user gives can ask for it
            "connect_timeout": "5s",
            "read_timeout": f"{timeout_seconds}s",
            "timeout": "1day",
        }
        # These retries save the other parts of a large upload. All longer waiting is done by `keep_trying`.
        retries: Any = {"max_retries": timeout_seconds // 5, "retry_timeout": timedelta(seconds=timeout_seconds)}
        if self._credentials is None:
            self._credentials = self._find_credentials()
        url = f"{self.scheme}://{self.name}"
        return from_url(url, client_options=options, retry_config=retries, **self._credentials)

    @contextmanager
    def pacing(self, path: str) -> Iterator[None]:
        """Begin the block, which writes one object, no sooner after the last write to it than the server allows."""
        if moment := self._next_write.get(path):
            time.sleep(max(0, moment - time.monotonic()))
        try:
            yield
        except Throttled:
            self._is_paced = True
            raise
        finally:
            if self._is_paced:
                now = time.monotonic()
                with self._lock:
                    waiting = {other: moment for other, moment in self._next_write.items() if moment > now}
                    self._next_write = waiting | {path: now + TIMING.bucket_same_key}


_connections: dict[tuple[Any, ...], Connection] = {}


def connect(scheme: str, name: str) -> Connection:
    """Return this process's connection to a bucket, or a new one if its credentials have changed."""
    settings = (item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
    return _connections.setdefault((scheme, name, *settings), Connection(scheme, name))
