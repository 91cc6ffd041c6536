"""What a failed request means: whether it is worth trying again, and what to tell the user.

obstore's errors have no field for the HTTP status or the server's error code, so both are read from their text. The
rest of the server's answer is never shown, since it may repeat the request's credentials.
"""

import re

from ...errors import InputError, KilnError
from ..store import Unreachable
from . import credentials

_NO_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound")
_EXPIRED_CODES = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")
_UNKNOWN_KEY_CODES = ("AuthenticationFailed", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch")
_DENIED_CODES = ("AccessDenied", "AuthorizationPermissionMismatch")
_PASSING_STATUSES = ("408", "429", "499")
_PASSING_CODES = (  # a request that was cut or held up on its way, or a busy server
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "ServiceUnavailable",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
)


class Throttled(Unreachable):
    """The server asks for fewer requests."""


class Failure:
    """One of obstore's errors, with what its text says of the cause."""

    def __init__(self, error: Exception) -> None:
        self._kind = type(error).__name__
        self._text = str(error)
        # A deletion is sent as a batch, which succeeds and reports each object's own status or code.
        self._is_deletion = "DeleteFailed" in self._text
        self.status = self._search(r"(?:status code: |\(code: )(\d{3})\b")
        self.code = self._search(r"(?:<Code>|\(code: )([A-Za-z][\w.]*)")

    def _search(self, pattern: str) -> str | None:
        match = re.search(pattern, self._text)
        return match[match.lastindex or 0] if match else None

    @property
    def is_missing_object(self) -> bool:
        if self.code == "NoSuchKey":  # some servers say so of a deletion too
            return True
        return self._kind == "FileNotFoundError" and self.code not in _NO_BUCKET_CODES

    @property
    def is_false_condition(self) -> bool:
        """Whether the object was not as a conditional write expected. Azure's locks have the same two statuses."""
        is_locked = re.search("Immutable|Lease|Directory|PathConflict", self.code or "")
        return self._kind in ("AlreadyExistsError", "PreconditionError") and not is_locked

    @property
    def is_about_a_folder(self) -> bool:
        """Whether Azure, with a hierarchical namespace, has refused to delete a folder as if it were an object."""
        return self._is_deletion and bool(self._search("on a (non-empty )?directory"))

    @property
    def refuses_credentials(self) -> bool:
        return (
            self.status in ("401", "403")
            or self.code in (*_EXPIRED_CODES, *_DENIED_CODES, *_UNKNOWN_KEY_CODES)
            or self._kind in ("PermissionDeniedError", "UnauthenticatedError")
        )

    def explain(self, url: str, action: str, *, has_answered: bool) -> KilnError:
        """Return the error to raise: Unreachable if a later try may succeed. `action` is a verb, with its object."""
        name = url.split("/")[2]
        if self.code in _NO_BUCKET_CODES:
            return InputError(f"there is no bucket called {name!r}; create it, or check the workspace's URL")
        if self._search("redirect without LOCATION|PermanentRedirect|AuthorizationHeaderMalformed"):
            return InputError(f"the bucket {name!r} is in another region: set AWS_REGION")
        if self.status == "501":
            return InputError(f"{url} does not support conditional writes, which keep two machines off one run")
        if about_credentials := self._explain_credentials(url, action, has_answered):
            return about_credentials
        answer = " ".join(filter(None, [self.status and f"HTTP {self.status}", self.code]))
        if self.status == "429":
            return Throttled(f"the bucket at {url} gets too many requests to {action} ({answer})")
        is_final = self.status.startswith("4") if self.status else self._is_deletion
        if is_final and self.status not in _PASSING_STATUSES and self.code not in _PASSING_CODES:
            return KilnError(f"the bucket at {url} refuses to {action} ({answer})")
        cause = re.search("connection refused|connection reset|timed ?out|dns error|certificate", self._text.lower())
        why = cause[0].replace("timedout", "timed out") if cause else "no connection"
        return Unreachable(f"the bucket at {url} does not answer ({answer or why})")

    def _explain_credentials(self, url: str, action: str, has_answered: bool) -> KilnError | None:
        scheme = url.partition(":")[0]
        variables = credentials.VARIABLES[scheme]
        why = f" ({self.code})" if self.code else ""
        if self.code == "RequestTimeTooSkewed":
            return InputError(f"the bucket at {url} refuses this machine, whose clock is wrong{why}: set the clock")
        if self.code in _EXPIRED_CODES and credentials.are_fixed(scheme):
            return InputError(
                f"the credentials for {url} have expired{why}, and those in environment variables cannot be renewed: "
                "give new ones, or use a profile or a role"
            )
        if self.code in _EXPIRED_CODES:  # whatever rotates them may only be late
            return Unreachable(f"the credentials for {url} have expired{why}, and their source has no newer ones")
        has_none = self._search(
            "(?i)credential provider|token request|account must be specified|credentials? f(ile|rom)"
        )
        if has_none and has_answered:
            return Unreachable(f"the credentials for {url} could not be renewed")
        if has_answered and (self.code in _DENIED_CODES or (self.status == "403" and self._is_deletion)):
            return InputError(f"the credentials for {url} lack the right to {action}{why}")
        is_unknown_key = self.status == "401" or self.code in _UNKNOWN_KEY_CODES
        if has_answered and is_unknown_key and not credentials.are_fixed(scheme):
            return Unreachable(f"the credentials for {url} are no longer taken{why}, and their source has no others")
        if has_none or is_unknown_key or (self.refuses_credentials and not has_answered):
            return InputError(f"the credentials for {url} are missing or refused{why}: check {variables}")
        return None
