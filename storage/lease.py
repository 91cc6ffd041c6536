"""One writer for a run.

On one machine the kernel knows at once that a holder has died, through a file lock. From another machine only the
heartbeat tells. A holder that wakes up after it was replaced is fenced off by the attempt's number.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import KilnError
from . import files

BEAT_SECONDS = 5
STALE_SECONDS = 60


class Held(KilnError):
    """Another process is writing the run."""


class Lease:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._record = folder / "holder.json"

    def _lock(self) -> FileLock:
        # A lock for each host: a network file system may keep a vanished machine's lock for a long time.
        return FileLock(self._folder / f".lock-{files.slug(socket.gethostname())}")

    def holder(self) -> dict[str, Any] | None:
        """The `host` and `pid` of the live holder, if there is one."""
        record: dict[str, Any] | None = files.read_json(self._record)
        if record is None:
            return None
        if record["host"] != socket.gethostname():
            return record if time.time() - record["beat"] < STALE_SECONDS else None
        try:
            with self._lock().acquire(timeout=0.1, poll_interval=0.02):
                return None
        except Timeout:
            return record

    def require_free(self) -> None:
        if holder := self.holder():
            raise Held(f"{self._folder.name} is already running, as process {holder['pid']} on {holder['host']}")

    @contextmanager
    def hold(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        self.require_free()
        try:
            locked = self._lock().acquire(timeout=2)  # `holder` takes the lock for an instant
        except Timeout:
            self.require_free()
            raise Held(f"{self._folder.name} is already running on this machine") from None
        mine = {"host": socket.gethostname(), "pid": os.getpid(), "token": secrets.token_hex(8)}
        released = threading.Event()

        def still_mine() -> bool:
            return bool(files.read_json(self._record, mine)["token"] == mine["token"])

        def beat() -> None:
            while not released.wait(BEAT_SECONDS) and still_mine():
                with suppress(OSError):  # a full disk is reported by whoever has something to save
                    files.write_json(self._record, {**mine, "beat": time.time()}, durable=False)

        with locked:
            files.write_json(self._record, {**mine, "beat": time.time()})
            heart = threading.Thread(target=beat, daemon=True)
            heart.start()
            try:
                yield
            finally:
                released.set()
                heart.join()
                if still_mine():
                    self._record.unlink(missing_ok=True)
