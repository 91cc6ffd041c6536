"""Progress on standard error: a bar with a measured ETA on a terminal, and plain lines in a log."""

import logging
import os
import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from ..storage.timing import TIMING

log = logging.getLogger(__name__)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Stop as on a signal, which saves first, when the reader has gone: `lmkiln run 2>&1 | head`."""
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):
            os.dup2(nowhere, descriptor)
        os.kill(os.getpid(), signal.SIGUSR1)


console = _Console(stderr=True, markup=False, highlight=False, emoji=False)

_is_one_of_many = ContextVar("is_one_of_many", default=False)


class UpdateBar(Protocol):
    """Takes how much is done, a remark to show beside the bar, and the total if that was not known at first."""

    def __call__(self, done: float, remark: str, total: float | None = None, /) -> None: ...


@contextmanager
def as_one_of_many() -> Iterator[None]:
    """Mark the block as training a run beside others. The terminal then shows only their progress together."""
    token = _is_one_of_many.set(True)
    try:
        yield
    finally:
        _is_one_of_many.reset(token)


def is_shown(record: logging.LogRecord) -> bool:
    """The terminal's filter. Of a run that is one of many, it shows only the warnings that are not about a step."""
    return not _is_one_of_many.get() or (record.levelno > logging.INFO and record.module != "progress_reporter")


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02d}m"
    return f"{minutes}m {rest:02d}s" if minutes else f"{rest}s"


class Eta:
    """The time left, from the recent pace. As text it is `ETA 3m 20s`, or empty while unknown."""

    def __init__(self, total: float) -> None:
        self.total = total
        self._history: deque[tuple[float, float]] = deque()  # (time, done)

    def update(self, done: float, at: float | None = None) -> None:
        """Note how much is done now, or was at an earlier time."""
        if self._history and done < self._history[-1][1]:  # a resume from an earlier checkpoint
            self._history.clear()
        if not self._history or done > self._history[-1][1]:
            self._history.append((time.monotonic() if at is None else at, done))
        while len(self._history) > 2 and self._history[-1][0] - self._history[1][0] > TIMING.eta_window:
            self._history.popleft()

    def seconds_left(self, now: float | None = None) -> float | None:
        """Return the seconds left at the last progress, or at a later time; None while the pace is unknown."""
        if len(self._history) < 2:
            return None
        first_time, first_done = self._history[0]
        last_time, done = self._history[-1]
        end = last_time + (self.total - done) * (last_time - first_time) / (done - first_done)
        return max(0.0, end - (now or last_time))

    def __str__(self) -> str:
        seconds = self.seconds_left()
        return f"ETA {format_duration(seconds)}" if seconds else ""


@contextmanager
def bar(title: str, total: float, *, log_every_seconds: float | None = None) -> Iterator[UpdateBar]:
    """Show a progress bar for the block. Without a terminal, log a line every `log_every_seconds` instead."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[remark]}", markup=False),
    )
    eta = Eta(total)
    logged_at = time.monotonic()
    hidden = not console.is_terminal or _is_one_of_many.get()
    with Progress(*columns, console=console, transient=True, disable=hidden, redirect_stdout=False) as display:
        task = display.add_task(title, total=total or None, remark="")

        def update(done: float, remark: str, total: float | None = None) -> None:
            nonlocal logged_at
            eta.total = total or eta.total
            eta.update(done)
            display.update(task, completed=done, total=total or None, remark=f"{remark}  {eta}")
            if log_every_seconds and hidden and time.monotonic() - logged_at > log_every_seconds:
                logged_at = time.monotonic()
                log.info("%s: %s  %s", title, remark, eta)

        yield update
