"""Progress on standard error: a bar with a measured ETA on a terminal, and plain lines in a log."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

log = logging.getLogger(__name__)
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02d}m"
    return f"{minutes}m {rest:02d}s" if minutes else f"{rest}s"


class Eta:
    """From the pace of the last few minutes."""

    def __init__(self, total: float) -> None:
        self._total = total
        self._marks: deque[tuple[float, float]] = deque(maxlen=600)

    def note(self, done: float) -> None:
        if self._marks and done < self._marks[-1][1]:  # a resume from an earlier checkpoint
            self._marks.clear()
        if not self._marks or done > self._marks[-1][1]:
            self._marks.append((time.monotonic(), done))

    def __str__(self) -> str:
        if len(self._marks) < 2 or self._marks[-1][1] >= self._total:
            return ""
        (began, first), (now, done) = self._marks[0], self._marks[-1]
        return f"ETA {duration((self._total - done) * (now - began) / (done - first))}"


@contextmanager
def bar(title: str, total: float, *, lines_every: float | None = None) -> Iterator[Callable[[float, str], None]]:
    """Yields a function that takes how much is done, and a remark."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[remark]}", markup=False),
    )
    eta, last_line = Eta(total), time.monotonic()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as shown:
        task = shown.add_task(title, total=total, remark="")

        def advance(done: float, remark: str) -> None:
            nonlocal last_line
            eta.note(done)
            shown.update(task, completed=done, remark=f"{remark}  {eta}")
            if lines_every and not console.is_terminal and time.monotonic() - last_line > lines_every:
                last_line = time.monotonic()
                log.info("%s: %s  %s", title, remark, eta)

        yield advance
