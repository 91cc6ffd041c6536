"""The libraries that list and open remote files: on web servers, on the Hub and in buckets."""

import io
import os
import re
from functools import partial
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote

import fsspec

from ....errors import InputError, missing_extra
from ....recipes.urls import has_query_values, with_variables_filled
from ....storage import files
from .retries import why_unreadable, with_retries

_HUB_FILE = re.compile(r"hf://datasets/([^@]+)@(\w+)/(.*)", re.S)
# For each scheme of a bucket: the module that reads it, and the extra that has this module.
_BUCKET_LIBRARIES = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "az")),
}


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def require_library(url: str) -> None:
    """Refuse a bucket's URL if the extra that reads it is not installed."""
    scheme, is_url, _ = url.partition("://")
    if is_url and scheme in _BUCKET_LIBRARIES:
        module, extra = _BUCKET_LIBRARIES[scheme]
        if find_spec(module) is None:
            raise missing_extra(f"a source at {scheme}://", extra)


def remote_filesystem(url: str) -> tuple[Any, str]:
    """Return a URL's fsspec file system, and its path there. That path may hold a secret, so no message may show it."""
    if is_http(url):
        from .http_folders import http_filesystem

        return http_filesystem(), with_variables_filled(url)
    require_library(url)
    # Or gcsfs would ask a second service, by gRPC, what kind of bucket it is.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    filesystem, path = fsspec.core.url_to_fs(url)
    return filesystem, path


def _locate_on_hub(url: str, hub_file: re.Match[str]) -> tuple[str, dict[str, str]]:
    """Return the plain address of a Hub file, and the headers to ask for it with.

    The Hub's own file system would list its folders again in each worker, and the Hub allows few such calls.
    """
    from huggingface_hub import constants, get_token

    if constants.HF_HUB_OFFLINE:
        raise InputError(f"{url} is not prepared yet, and HF_HUB_OFFLINE forbids fetching it")
    name, commit, path = hub_file.groups()
    token = get_token()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return f"{constants.ENDPOINT}/datasets/{name}/resolve/{commit}/{quote(path)}", headers


class _BucketFile(io.RawIOBase):
    """A file of fsspec's, which fetches block by block. A block that fails is tried again, and not the whole file."""

    def __init__(self, url: str) -> None:
        filesystem, path = remote_filesystem(url)
        self._retrying = partial(with_retries, url, explain=partial(why_unreadable, url))
        self._file: Any = None
        self._file = self._retrying(partial(filesystem.open, path, "rb"))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        start = self._file.tell()

        def read() -> int:
            self._file.seek(start)
            return int(self._file.readinto(buffer))

        return self._retrying(read)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()


def open_remote(url: str, *, seekable: bool, listed_size: int) -> Any:
    """Open a remote file for binary reading. Over HTTP it takes a single request, unless it is `seekable`."""
    from .http_file import RANGE_BYTES, HttpFile

    if hub_file := _HUB_FILE.fullmatch(url):
        file = HttpFile(url, *_locate_on_hub(url, hub_file), seekable=seekable)
    elif is_http(url):
        file = HttpFile(public_name(url), with_variables_filled(url), None, seekable=seekable, listed_size=listed_size)
    else:
        return io.BufferedReader(_BucketFile(url), 2**16)
    return io.BufferedReader(file, RANGE_BYTES) if seekable else file


def public_name(url: str) -> str:
    """Return a URL as it may be shown and stored. A link in a server's listing can have a query with values."""
    return f"{url.partition('?')[0]}?{files.digest(url)[:8]}" if has_query_values(url) else url
