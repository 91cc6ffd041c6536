"""The runs of one registered model: the first and its refreshes, and how each refresh ended.

A refresh continues training the best run so far (the champion) on new files. The result (the challenger) becomes the
champion only if its validation loss is better.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, Self

from pydantic import BaseModel

from ...errors import KilnError, Stopped
from ...storage.run.folder import Run
from ...storage.workspace import Workspace


class Scores(BaseModel):
    """Each model's validation loss on `all` held-out text, on the `old` that the champion had, and on the `new`."""

    champion: dict[str, float]
    challenger: dict[str, float]


class Gain(BaseModel):
    """By how much the challenger's loss on all held-out text is lower, with the 95% interval."""

    difference: float
    low: float | None
    high: float | None


class Verdict(BaseModel):
    """Whether a refresh replaces the champion, and why. It has no scores if it diverged."""

    promoted: bool
    reason: str
    scores: Scores | None = None
    gain: Gain | None = None

    @classmethod
    def read(cls, run: Run) -> Self | None:
        """Return the verdict on a run, or None if it has not been judged."""
        stored = run.verdict.read()
        return cls(**stored) if stored else None

    def write(self, run: Run) -> None:
        run.verdict.write(self.model_dump())


class RefreshOutcome(BaseModel):
    """What a refresh did: the `refresh` field of its `--json` result."""

    outcome: Literal["first", "promoted", "declined", "skipped"]
    reason: str
    scores: Scores | None = None
    gain: Gain | None = None
    new_files: list[str] = []
    declined_files: list[str] = []
    unreadable_files: dict[str, str] = {}

    @classmethod
    def of(cls, run: Run) -> Self:
        """Return the outcome of the refresh that made this run. A run without a verdict is the model's first."""
        verdict = Verdict.read(run)
        if verdict is None:
            return cls(outcome="first", reason="there was no model yet")
        return cls(
            outcome="promoted" if verdict.promoted else "declined",
            new_files=list(run.manifest.new),
            declined_files=[] if verdict.promoted else list(run.manifest.new),
            **verdict.model_dump(exclude={"promoted"}),
        )

    def __str__(self) -> str:
        line = f"{self.outcome}: {self.reason}"
        if self.declined_files:
            line += f". Not tried again until they change: {', '.join(self.declined_files)}"
        if self.unreadable_files:
            line += f". Set aside until they change: {'; '.join(self.unreadable_files.values())}"
        return line


class LastRefresh(BaseModel):
    """How a model's last refresh ended, scheduled or not: as a RefreshOutcome says, or as `failed` or `stopped`."""

    ended_at: float
    outcome: str
    summary: str


def record_outcome(name: str, workspace: Workspace, outcome: str, summary: str) -> None:
    """Store how a recipe's refresh ended, for `status`."""
    record = workspace.last_refresh(name)
    workspace.store.path(record.key).parent.mkdir(parents=True, exist_ok=True)
    record.write(LastRefresh(ended_at=time.time(), outcome=outcome, summary=summary).model_dump())


@contextmanager
def recording_failure(name: str, workspace: Workspace) -> Iterator[None]:
    """Store the cause as the outcome of the recipe's refresh, if the block fails or is stopped."""
    try:
        yield
    except BaseException as error:
        outcome = "failed" if isinstance(error, Exception) and not isinstance(error, Stopped) else "stopped"
        with suppress(OSError, KilnError):  # which must not hide the cause
            record_outcome(name, workspace, outcome, f"{outcome}: {error or type(error).__name__}")
        raise


def unfinished(name: str, workspace: Workspace) -> Run | None:
    """Return the model's latest run if it needs resuming; None if it finished or diverged. There must be a run."""
    latest = workspace.runs_of(name)[-1]
    diverged = latest.is_declined() and latest.saved_step() < latest.total_steps
    return None if latest.is_finished() or diverged else latest
