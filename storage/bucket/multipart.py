"""S3's unfinished multipart uploads, which no listing shows and which are paid for. obstore has no call for them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ...errors import KilnError
from .client import Bucket
from .connection import Connection


@lru_cache(maxsize=1)
def _s3_client(connection: Connection, renewals: int) -> Any:
    """Return a botocore client. The arguments only key the cache, so that it has the connection's credentials."""
    from botocore.session import Session

    return Session().create_client("s3", os.environ.get("AWS_REGION"))


def abandoned_uploads(bucket: Bucket, key: str, *, abort: bool) -> list[tuple[str, int]]:
    """Return the key and the bytes so far of each unfinished upload under a folder. With `abort`, end them too."""
    if bucket.connection.scheme == "az":  # Azure discards them by itself
        return []
    if bucket.connection.scheme == "gs":
        raise KilnError("abandoned uploads are not listed here: have a lifecycle rule of the bucket abort them")
    from botocore.exceptions import BotoCoreError, ClientError

    client = _s3_client(bucket.connection, bucket.connection.renewals)

    def listed(operation: str, field: str, **query: str) -> Iterator[Any]:
        for page in client.get_paginator(operation).paginate(Bucket=bucket.connection.name, **query):
            yield from page.get(field, [])

    workspace_prefix = f"{bucket.path('')}/".lstrip("/")
    found = []
    try:
        for upload in list(listed("list_multipart_uploads", "Uploads", Prefix=f"{bucket.path(key)}/")):
            identity = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
            with suppress(client.exceptions.NoSuchUpload):  # it has ended meanwhile
                size = sum(part["Size"] for part in listed("list_parts", "Parts", **identity))
                found.append((upload["Key"].removeprefix(workspace_prefix), size))
                if abort:
                    client.abort_multipart_upload(Bucket=bucket.connection.name, **identity)
    except (BotoCoreError, ClientError) as error:
        cause = getattr(error, "response", {}).get("Error", {}).get("Code") or type(error).__name__
        raise KilnError(f"the unfinished uploads at {bucket.url} are left alone: {cause}") from None
    return found
