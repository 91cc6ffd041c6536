"""Records: the small files of a workspace that are replaced whole. Each is whole, absent or damaged."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..errors import Damaged
from . import checksummed, files
from .damage import warn_of_derived
from .store import Store

LOST = object()
"""What a record's `derive` returns if the other files do not tell the value."""


def nothing() -> None:
    """The `derive` of a record that lmkiln can do without: it reads as absent, and is written again when it is due."""


@dataclass(frozen=True)
class JsonRecord:
    """A JSON file with a checksum. A record that was written and has since vanished counts as damaged."""

    store: Store
    key: str
    _: KW_ONLY
    derive: Callable[[], Any] = lambda: LOST
    """Works out the value of a damaged record from other files. None stands for an absent record."""
    is_due: Callable[[], bool] = lambda: False
    """Whether other files show that the record has been written."""
    way_out: str = "Restore it from a copy"
    """What the user can do about damage, if the value cannot be derived."""

    def _encode(self, value: Any) -> bytes:
        return checksummed.encode(value)

    def _decode(self, data: bytes) -> Any:
        """Return the value, or raise ValueError."""
        return checksummed.decode(data)

    def _damaged(self, problem: str) -> Damaged:
        return Damaged(f"{self.store.location}/{self.key}", problem, self.way_out)

    def _was_written(self) -> bool:
        return self.store.was_written(self.key) or self.is_due()

    def read_stored(self) -> Any:
        """Return the value in the file, or None if it is absent. Raise Damaged, and derive nothing."""
        data = self.store.read(self.key)
        if data is None and self._was_written():
            data = self.store.read(self.key)  # another process may have written it, or deleted it, just now
            if data is None and self._was_written():
                raise self._damaged("missing")
        try:
            return None if data is None else self._decode(data)
        except ValueError:
            raise self._damaged("damaged") from None

    def read(self, default: Any = None) -> Any:
        """Return the value, or `default` if it is absent. A damaged one is derived, with a warning, or raises."""
        try:
            value = self.read_stored()
        except Damaged as damage:
            value = self.derive()
            if value is LOST:
                raise
            warn_of_derived(damage)
        return default if value is None else value

    def find_damage(self) -> Damaged | None:
        try:
            self.read_stored()
        except Damaged as damage:
            return damage
        return None

    def mend(self) -> bool:
        """Store what a damaged record is derived as. Return False if it cannot be derived."""
        value = self.derive()
        if value is None:
            self.delete()
        elif value is not LOST:
            self.write(value)
        return value is not LOST

    def write(self, value: Any, *, durable: bool = True) -> None:
        self.store.write(self.key, self._encode(value), durable=durable)
        self.store.mark_written(self.key)

    def delete(self) -> None:
        self.store.delete(self.key)


class StopRequest(JsonRecord):
    """A request to stop, with its `reason` and the time `at`. The file alone asks for that, whatever it holds."""

    def read_stored(self) -> Any:
        try:
            return super().read_stored()
        except Damaged:
            return {"reason": "it was asked to stop", "at": self.store.fetch(self.key).stat().st_mtime}

    def write(self, value: Any, *, durable: bool = True) -> None:
        try:
            self.store.write(self.key, self._encode(value), durable=durable)
        except OSError as error:
            if not files.is_disk_full(error):
                raise
            self.store.write(self.key, b"", durable=False)  # an empty file takes no space
