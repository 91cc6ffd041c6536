"""Retries for remote files and the Hub, and how to tell that an HTTP client's error is transient."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from email.utils import mktime_tz, parsedate_tz
from itertools import takewhile
from typing import Any, TypeVar

import tenacity

from ....errors import InputError, KilnError
from ....recipes.urls import without_queries
from ....storage.timing import TIMING

T = TypeVar("T")
log = logging.getLogger(__name__)

TRIES = 6
# Exception classes by name, since the HTTP clients behind fsspec and the Hub share no base class.
_NETWORK_ERRORS = {
    "ConnectionError",
    "TimeoutError",
    "TransportError",
    "ClientConnectionError",
    "ClientPayloadError",
    "HTTPClientError",
    "ServiceRequestError",
    "ServiceResponseError",
    "IncompleteReadError",
}


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception, and then each one that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _http_response(error: BaseException | None) -> tuple[int | None, Any]:
    """Return the HTTP status and headers behind an exception: aiohttp's, httpx's, botocore's, Azure's or gcsfs's."""
    for cause in with_causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict) and (metadata := response.get("ResponseMetadata")):
            return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
        if type(cause).__name__ == "HttpError" and isinstance(code := getattr(cause, "code", None), int):
            return code, {}
        status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 300:  # an answer that began well can still be cut
            return status, getattr(cause, "headers", None) or getattr(response, "headers", {})
    return None, {}


def http_status(error: BaseException | None) -> int | None:
    return _http_response(error)[0]


def is_offline(error: BaseException | None) -> bool:
    """Whether the Hub's client refused to send a request, because HF_HUB_OFFLINE is set."""
    return any(type(cause).__name__ == "OfflineModeIsEnabled" for cause in with_causes(error))


def why_unreadable(name: str, error: Exception) -> str:
    """Return the message for a remote file that its server, or the library in between, refuses."""
    problem = f"HTTP {status}" if (status := http_status(error)) else getattr(error, "strerror", None)
    return f"{name} cannot be read: {problem or type(error).__name__}"


def is_transient(error: BaseException | None) -> bool:
    """Whether a retry may succeed. The error's causes count too: fsspec reports a failing server as a missing file."""
    if is_offline(error):
        return False
    library_errors = list(takewhile(lambda cause: not isinstance(cause, KilnError), with_causes(error)))
    if library_errors and (status := http_status(error)):
        return status >= 500 or status in (408, 429)
    return any(kind.__name__ in _NETWORK_ERRORS for cause in library_errors for kind in type(cause).__mro__)


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    """Wait as long as the server asks, in `Retry-After` or the Hub's `RateLimit`; or else twice as long each time."""
    status, headers = _http_response(state.outcome.exception() if state.outcome else None)
    retry_after = headers.get("retry-after", "").strip()
    requested = 0.0
    if retry_after.isdecimal():
        requested = int(retry_after)
    elif date := parsedate_tz(retry_after):
        requested = mktime_tz(date) - time.time()
    elif status == 429 and (reset := re.search(r"\bt=(\d+)", headers.get("ratelimit", ""))):
        requested = int(reset[1]) + 1
    backoff = tenacity.wait_exponential(TIMING.remote_file_retry)
    return max(min(requested, TIMING.remote_file_patience), backoff(state))


def with_retries(what: str, fetch: Callable[[], T], explain: Callable[[Exception], str] | None = None) -> T:
    """Return `fetch()`, retrying transient errors. `what` names the thing fetched in the messages.

    With `explain`, any other error of a library becomes an InputError with that explanation.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_attempt(TRIES),
        wait=_seconds_to_wait,
        before_sleep=lambda state: log.warning("%s: fetching failed; trying again in %g s", what, state.upcoming_sleep),
    )
    try:
        return retrying(fetch)
    except tenacity.RetryError as error:
        last = error.last_attempt.exception()
        assert last is not None
        detail = f"HTTP {status}" if (status := http_status(last)) else without_queries(last.__cause__ or last)
        raise KilnError(
            f"{what}: fetching failed {TRIES} times ({detail}). Run again: finished files are kept"
        ) from None
    except Exception as error:
        if explain is None or isinstance(error, KilnError):
            raise
        raise InputError(explain(error)) from None
