"""Reaching a bucket through obstore: its URL, its credentials, and what a failed request means to the user."""

import os
import re
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from typing import Any

from ...errors import InputError, KilnError, missing_extra
from ..store import Unreachable

NO_SUCH_BUCKET = re.compile("NoSuchBucket|ContainerNotFound")
_CREDENTIALS = {  # by scheme
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}


def is_valid_key(key: str) -> bool:
    return key.isprintable() and not {"", ".", ".."} & set(key.split("/"))


def checked_url(url: str) -> str:
    """Return a workspace's URL without a slash at its end, or raise an InputError that says what is wrong with it."""
    scheme, _, path = url.partition("://")
    scheme = scheme.lower()
    if scheme not in _CREDENTIALS:
        raise InputError(f"a workspace is a folder, or starts with s3://, gs:// or az://; not with {scheme}://")
    name, *prefix = path.rstrip("/").split("/")
    if "@" in name or ":" in name or "?" in path:  # it may hold a secret, so the message does not repeat it
        raise InputError(f"the workspace's URL takes only a bucket and a path. Set {_CREDENTIALS[scheme]} instead")
    if not re.fullmatch(r"[\w.-]+", name, re.A) or (prefix and not is_valid_key("/".join(prefix))):
        raise InputError(f"write the workspace {url} as {scheme}://BUCKET/PATH")
    if not find_spec("obstore") or (scheme == "s3" and not find_spec("botocore")):
        raise missing_extra(f"a workspace at {scheme}://", scheme)
    return "/".join([f"{scheme}://{name}", *prefix])


def _aws_settings() -> dict[str, Any]:
    """Return the settings in ~/.aws, which botocore finds. obstore reads only the environment."""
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


class Connection:
    """A process's obstore clients for the bucket `name`: one for each timeout."""

    def __init__(self, scheme: str, name: str) -> None:
        self.scheme = scheme
        self.name = name
        self.has_answered = False
        self.client = cache(self._new_client)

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
        settings = _aws_settings() if self.scheme == "s3" else {}
        return from_url(f"{self.scheme}://{self.name}", client_options=options, retry_config=retries, **settings)

    def explain(self, error: Exception, url: str) -> KilnError:
        """Return the error to show for one of obstore's, which has no field for the HTTP status.

        The answer's body is left out, since it may repeat the request's credentials.
        """
        text = str(error)
        status = match[1] if (match := re.search(r"status code: (\d{3})", text)) else None
        if NO_SUCH_BUCKET.search(text):
            return InputError(f"there is no bucket called {self.name!r}; create it, or check the workspace's URL")
        if re.search("redirect without LOCATION|PermanentRedirect|AuthorizationHeaderMalformed", text):
            return InputError(f"the bucket {self.name!r} is in another region: set AWS_REGION")
        if status == "501":
            return InputError(f"{url} does not support conditional writes, which keep two machines off one run")
        if (
            status in ("401", "403")
            or type(error).__name__ in ("PermissionDeniedError", "UnauthenticatedError")
            or re.search("(Expired|Invalid)Token", text)
            # Once the bucket has answered, these only mean that the service which renews credentials is failing.
            or (not self.has_answered and re.search("(?i)token request|account must be specified", text))
            or (not self.has_answered and re.search("(?i)credentials? (file|from)", text))
        ):
            why = f" ({code[1]})" if (code := re.search(r"<Code>(\w+)</Code>", text)) else ""
            variables = _CREDENTIALS[self.scheme]
            return InputError(f"the credentials for {url} are missing or refused{why}: check {variables}")
        cause = re.search("connection refused|connection reset|timed ?out|dns error|certificate", text.lower())
        why = cause[0].replace("timedout", "timed out") if cause else "no connection"
        return Unreachable(f"the bucket at {url} does not answer ({f'HTTP {status}' if status else why})")


_connections: dict[tuple[Any, ...], Connection] = {}


def connect(scheme: str, name: str) -> Connection:
    """Return this process's connection to a bucket, or a new one if its credentials have changed."""
    settings = (item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
    return _connections.setdefault((scheme, name, *settings), Connection(scheme, name))
