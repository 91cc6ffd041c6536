"""`lmkiln logs`: what a run's processes have said, attempt by attempt, read from its folder."""

import logging
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from ...recipes.fields import JsonDict
from ...storage.run.attempts import Attempt
from ...storage.run.folder import Run
from ...storage.timing import TIMING
from ...storage.workspace import Workspace
from ..launch import slurm
from ..launch.progress_reporter import describe_entry
from ..runs import status

log = logging.getLogger(__name__)


class _Reader:
    """Keeps its place in each of a run's records."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._offsets: dict[Path, int] = {}
        self._notes_read: dict[Path, int] = {}  # by the attempt's folder
        self._ended: set[Path] = set()

    def new_lines(self) -> Iterator[str]:
        """Yield what has been written since the last call."""
        run = self._run
        launches = [(attempt, attempt.read()) for attempt in (*run.attempts(), *run.jobs())]
        entries = self._new_entries()  # after the endings were read, so that none follows its attempt's end
        yield from self._new_output(slurm.log_file(run))
        for attempt, record in sorted(launches, key=lambda launch: launch[1].started):
            if attempt.folder in self._ended or not record.started:
                continue
            if attempt.folder not in self._notes_read:
                yield f"== {attempt.title()}, begun {datetime.fromtimestamp(record.started):%Y-%m-%d %H:%M:%S}"
            yield from self._new_notes(attempt)
            for entry in entries.get(attempt.number, ()) if attempt.kind == "attempt" else ():
                yield from (f"step {entry['step']:,}/{run.total_steps:,}  {line}" for line in describe_entry(entry))
            for path in run.log_files(attempt):
                yield from self._new_output(path)
            if ending := record.ending:
                self._ended.add(attempt.folder)
                yield f"== {attempt.title()} ended as {ending.cause}: {ending.message}".removesuffix(": ")

    def _new_notes(self, attempt: Attempt) -> list[str]:
        notes = next((rank.notes for rank in attempt.ranks()), [])
        read = self._notes_read.get(attempt.folder, 0)
        self._notes_read[attempt.folder] = max(read, len(notes))
        return notes[read:]

    def _new_entries(self) -> dict[int, list[JsonDict]]:
        """Return the new metrics and samples in the order of their writing, by attempt."""
        entries = []
        for jsonl_log in (self._run.metrics, self._run.samples):
            for entry, offset in jsonl_log.read(self._offsets.get(jsonl_log.path, 0)):
                self._offsets[jsonl_log.path] = offset
                entries.append(entry)
        by_attempt: dict[int, list[JsonDict]] = {}
        for entry in sorted(entries, key=lambda entry: entry["time"]):
            by_attempt.setdefault(entry["attempt"], []).append(entry)
        return by_attempt

    def _new_output(self, path: Path) -> Iterator[str]:
        if path.exists():
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                yield from (line.decode(errors="replace").rstrip("\r\n") for line in file)
                self._offsets[path] = file.tell()


def wait_for_creation(name: str, workspace: Workspace) -> None:
    """Wait while a flow is preparing the data of a run that has not started yet."""
    run = workspace.run(name)
    recipe_names = filter(None, (name, name.rpartition(".")[0]))  # it may be a later stage
    leases = [workspace.flow_lease(recipe_name) for recipe_name in recipe_names]

    def is_awaited() -> bool:
        return not run.attempts() and any(lease.holder() for lease in leases)

    if is_awaited():
        log.info("waiting for the data of %s to be prepared", name)
    while is_awaited():
        time.sleep(TIMING.poll)


def read_logs(run: Run, *, follow: bool) -> Iterator[str]:
    """Yield the lines so far and, with `follow`, the further ones for as long as the run is running."""
    reader = _Reader(run)
    while follow and status.state(run) == "running":
        yield from reader.new_lines()
        time.sleep(TIMING.poll)
    yield from reader.new_lines()
