"""`lmkiln logs`: what a run's processes have said, attempt by attempt, read from its folder."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from ...storage.run.folder import Run
from ...storage.timing import TIMING
from ...storage.workspace import Workspace
from ..launch import slurm
from ..launch.progress_reporter import Tail, describe_entry
from ..runs import status

log = logging.getLogger(__name__)


class _Reader:
    """Keeps its place in each of a run's records and log files."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tail = Tail(run, from_start=True)
        self._offsets: dict[Path, int] = {}
        self._begun: set[str] = set()  # the keys of the attempts whose first line has been shown
        self._ended: set[str] = set()

    def new_lines(self) -> Iterator[str]:
        """Yield what has been written since the last call."""
        run = self._run
        launches = [(attempt, attempt.read()) for attempt in (*run.attempts(), *run.jobs())]
        steps: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
        for entry in self._tail.new_entries():  # after the endings were read, so that none follows its attempt's end
            position = f"step {entry['step']:,}/{run.total_steps:,}"
            steps["attempt", entry["attempt"]] += [f"{position}  {line}" for line in describe_entry(entry)]
        yield from self._new_output(slurm.log_file(run))
        for attempt, record in sorted(launches, key=lambda launch: launch[1].started):
            if attempt.key in self._ended or not record.started:
                continue
            if attempt.key not in self._begun:
                self._begun.add(attempt.key)
                yield f"== {attempt.title()}, begun {datetime.fromtimestamp(record.started):%Y-%m-%d %H:%M:%S}"
            yield from self._tail.new_notes(attempt)
            yield from steps[attempt.kind, attempt.number]
            for path in attempt.log_files():
                yield from self._new_output(path)
            if ending := record.ending:
                self._ended.add(attempt.key)
                line = f"== {attempt.title()} ended as {ending.cause}"
                yield f"{line}: {ending.message}" if ending.message else line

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
