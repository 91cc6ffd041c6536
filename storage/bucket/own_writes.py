"""Notes of what lmkiln has written into a run's local folder, by which a changed record is told from a damaged one."""

import shutil
import threading
import zlib
from pathlib import Path

from .. import files


class OwnWrites:
    """Writes the records of a run's `folder`, each after an empty note whose name has the content's checksum.

    A process deletes only its own note of a record's earlier content. So the processes need no lock between them, and
    whatever a record holds has its note at every moment, also after a kill.
    """

    def __init__(self, folder: Path, notes_dir: Path) -> None:
        self._folder = folder
        self._notes_dir = notes_dir
        self._last_notes: dict[str, Path] = {}
        self._lock = threading.RLock()

    def _notes_of(self, name: str) -> Path:
        return self._notes_dir / files.digest(name)[:16]

    def write(self, name: str, data: bytes, *, durable: bool) -> None:
        note = self._notes_of(name) / str(zlib.crc32(data))
        with self._lock:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
            files.write_bytes(self._folder / name, data, durable=durable)
            earlier = self._last_notes.get(name, note)
            self._last_notes[name] = note
            if earlier != note:
                earlier.unlink(missing_ok=True)

    def checksums(self, name: str) -> set[int]:
        """Return the CRC-32 of what each process last wrote to a record."""
        return {int(note.name) for note in self._notes_of(name).glob("[0-9]*")}

    def has_written(self, name: str, data: bytes) -> bool:
        return (self._notes_of(name) / str(zlib.crc32(data))).exists()

    def forget(self) -> None:
        shutil.rmtree(self._notes_dir, ignore_errors=True)
