"""S3's unfinished multipart uploads, which no listing shows and which are paid for. obstore has no call for them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...errors import KilnError
from .client import Bucket


class Upload(NamedTuple):
    """An upload that was begun. `size` is that of its parts so far."""

    key: str
    id: str
    size: int


class MultipartUploads:
    """Those under a workspace's URL."""

    def __init__(self, bucket: Bucket) -> None:
        from botocore.session import Session

        self._bucket = bucket
        self._client = Session().create_client("s3", os.environ.get("AWS_REGION"))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError) as error:
            cause = getattr(error, "response", {}).get("Error", {}).get("Code") or type(error).__name__
            if cause != "NoSuchUpload":  # it has ended meanwhile
                raise KilnError(f"the unfinished uploads at {self._bucket.url} are left alone: {cause}") from None

    def list(self, key: str = "") -> Iterator[Upload]:
        """Yield those under a folder."""
        name = self._bucket.name
        prefix = f"{self._bucket.path('')}/".lstrip("/")
        folder = f"{self._bucket.path(key)}/".lstrip("/")
        with self._explaining():
            for page in self._client.get_paginator("list_multipart_uploads").paginate(Bucket=name, Prefix=folder):
                for upload in page.get("Uploads", []):
                    pages = self._client.get_paginator("list_parts").paginate(
                        Bucket=name, Key=upload["Key"], UploadId=upload["UploadId"]
                    )
                    size = sum(part["Size"] for parts in pages for part in parts.get("Parts", []))
                    yield Upload(upload["Key"].removeprefix(prefix), upload["UploadId"], size)

    def abort(self, upload: Upload) -> None:
        with self._explaining():
            path = self._bucket.path(upload.key)
            self._client.abort_multipart_upload(Bucket=self._bucket.name, Key=path, UploadId=upload.id)
