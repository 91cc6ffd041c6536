"""Listing a web server's folders."""

from typing import Any

from aiohttp import ClientTimeout
from fsspec.implementations.http import HTTPFileSystem

from ....storage.timing import TIMING


class _StrictFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """fsspec's walk takes any OSError for an empty folder, so a timeout would leave a subfolder out unnoticed."""

    async def _ls(self, url: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super()._ls(url, *args, **kwargs)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise RuntimeError(f"a folder cannot be listed: {error}") from error


def http_filesystem() -> Any:
    """Return the file system of web servers. Only silence times out; by default, aiohttp ends a request after 300 s."""
    silence = TIMING.remote_file_silence
    return _StrictFileSystem(timeout=ClientTimeout(sock_connect=silence, sock_read=silence))
