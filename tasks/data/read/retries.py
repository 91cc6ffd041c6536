"""Which errors of HTTP clients may pass, and retries for those."""

import logging
import re
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

import tenacity

from ....errors import KilnError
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
}


def _http_response(error: BaseException | None) -> tuple[int | None, Any]:
    """Return the HTTP status and headers of an exception or of one of its causes: aiohttp's, httpx's or botocore's."""
    if error is None:
        return None, {}
    response = getattr(error, "response", None)
    if isinstance(response, dict) and (metadata := response.get("ResponseMetadata")):
        return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    if isinstance(status, int):
        return status, getattr(error, "headers", None) or getattr(response, "headers", {})
    return _http_response(error.__cause__ or error.__context__)


def http_status(error: BaseException | None) -> int | None:
    return _http_response(error)[0]


def _requested_wait(error: BaseException | None) -> float:
    """Return the seconds that the server asked for: in `Retry-After` or, with a 429, in the Hub's `RateLimit`."""
    status, headers = _http_response(error)
    retry_after = headers.get("retry-after", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    if date := parsedate_tz(retry_after):
        return mktime_tz(date) - time.time()
    reset = re.search(r"\bt=(\d+)", headers.get("ratelimit", "")) if status == 429 else None
    return int(reset[1]) + 1 if reset else 0


def is_transient(error: BaseException | None) -> bool:
    """Whether an error may pass on a retry. Causes count too: fsspec reports a failing server as a missing file."""
    if error is None or isinstance(error, KilnError):
        return False
    if status := http_status(error):
        return status >= 500 or status in (408, 429)
    is_network_error = any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)
    return is_network_error or is_transient(error.__cause__ or error.__context__)


def with_retries(what: str, fetch: Callable[[], T]) -> T:
    """Return `fetch()`, retrying transient errors. `what` names it in the messages.

    It waits as long as the server asks, or else twice as long each time.
    """

    def seconds_to_wait(state: tenacity.RetryCallState) -> float:
        requested = _requested_wait(state.outcome.exception() if state.outcome else None)
        return max(min(requested, TIMING.remote_file_patience), 2.0 ** (state.attempt_number - 2))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_attempt(TRIES),
        wait=seconds_to_wait,
        before_sleep=lambda state: log.warning("%s: fetching failed; trying again in %g s", what, state.upcoming_sleep),
    )
    try:
        return retrying(fetch)
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception()
        detail = f"HTTP {status}" if (status := http_status(cause)) else str(cause and (cause.__cause__ or cause))
        raise KilnError(
            f"{what}: fetching failed {TRIES} times ({detail}). Run again: finished files are kept"
        ) from None
