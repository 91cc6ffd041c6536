"""Finding the credentials for a bucket, by each cloud's own library, so that short-lived ones are renewed."""

import logging
import os
from datetime import timedelta
from typing import Any

from ..timing import TIMING

VARIABLES = {  # by scheme
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
# With one of these, the credentials themselves are in the environment, where obstore reads them.
_FIXED_BY = {
    "s3": ("AWS_ACCESS_KEY_ID",),
    "gs": ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN", "GOOGLE_SKIP_SIGNATURE"),
    "az": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS", "AZURE_STORAGE_TOKEN"),
}
_OBSTORE_MARGIN = timedelta(minutes=5)  # it asks for credentials again once they have less time left than this
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class NoCredentials(Exception):
    """No credentials could be had. The message is the cause, or empty if none are configured."""


def are_fixed(scheme: str) -> bool:
    """Whether the credentials are in environment variables, so that a running process cannot get newer ones."""
    return any(value and name.startswith(_FIXED_BY[scheme]) for name, value in os.environ.items())


def find(scheme: str) -> dict[str, Any]:
    """Look the credentials up afresh, and return them as arguments for obstore's `from_url`."""
    if are_fixed(scheme) or scheme == "az":  # obstore renews Azure's identities by itself
        return {}
    return _aws_settings() if scheme == "s3" else _google_settings()


def _aws_settings() -> dict[str, Any]:
    """Return what botocore finds: a profile in ~/.aws, or an instance's or a pod's role."""
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = Session()
    # Only botocore knows when a key expires, and it renews the key only when it is asked. So obstore has to ask often.
    ttl = _OBSTORE_MARGIN + timedelta(seconds=TIMING.credentials_check)
    try:
        profile = session.get_scoped_config()
        provider = Boto3CredentialProvider(session, ttl=ttl)
        provider()
    except (BotoCoreError, ClientError, RuntimeError) as error:  # the last is for a new key that has expired already
        raise NoCredentials(str(error).strip()) from None
    except ValueError:
        raise NoCredentials from None
    from_profile = {
        "region": None if os.environ.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"} else profile.get("region"),
        "endpoint": None if "AWS_ENDPOINT_URL" in os.environ else profile.get("endpoint_url"),
    }
    return {"credential_provider": provider} | {key: value for key, value in from_profile.items() if value}


def _google_settings() -> dict[str, Any]:
    """Return Google's application default credentials. obstore alone refuses federated and impersonated ones."""
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from google.auth.exceptions import GoogleAuthError
    from obstore.auth.google import GoogleCredentialProvider

    logging.getLogger("google.auth").setLevel(logging.ERROR)  # it warns if it knows no project, and none is needed
    try:
        found, _ = google.auth.default()  # given the scope, it would also ask another service for the project's name
        provider = GoogleCredentialProvider(with_scopes_if_required(found, [_GOOGLE_SCOPE]))  # type: ignore[no-untyped-call]
        provider()
    except (GoogleAuthError, ValueError) as error:
        raise NoCredentials(error.args[0]) from None  # the other arguments may hold the server's whole answer
    return {"credential_provider": provider}
