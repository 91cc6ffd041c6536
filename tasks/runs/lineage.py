"""The records of a model's refreshes: the verdict on each challenger, and how each night ended."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, Self

from pydantic import BaseModel

from ...errors import KilnError, Stopped
from ...storage.run.folder import Run
from ...storage.workspace import Workspace

_NAMED_FILES = 5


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
    """Whether a challenger replaces the champion, and why. It has no scores if it was never scored."""

    promoted: bool
    reason: str
    scores: Scores | None = None
    gain: Gain | None = None
    harmful_files: dict[str, str] = {}
    """The evidence against each new file that did harm, by name."""
    is_abandoned: bool = False
    """Whether it was declined before it had finished, since it was no longer wanted."""

    @classmethod
    def read(cls, run: Run) -> Self | None:
        """Return the verdict on a run, or None if it has not been judged."""
        stored = run.verdict.read()
        return cls(**stored) if stored else None

    def write(self, run: Run) -> None:
        run.verdict.write(self.model_dump())


class Waiting(BaseModel):
    """The new text that no champion has learnt yet."""

    waiting_files: list[str] = []
    waiting_tokens: int = 0
    needed_tokens: int = 0
    """How many further tokens must arrive before a refresh trains."""

    def note_waiting(self, tokens: dict[str, int], needed: int) -> None:
        """Take the tokens that each file has waiting."""
        self.waiting_files = list(tokens)
        self.waiting_tokens = sum(tokens.values())
        self.needed_tokens = needed if tokens else 0


class RefreshOutcome(Waiting):
    """What a refresh did for one model: the `refresh` field of its `--json` result."""

    outcome: Literal["first", "promoted", "declined", "skipped"]
    reason: str
    scores: Scores | None = None
    gain: Gain | None = None
    new_files: list[str] = []
    """The files that its challenger learnt."""
    declined_files: list[str] = []
    """All files that are set aside because they do harm. `evidence` says why."""
    evidence: dict[str, str] = {}
    unreadable_files: dict[str, str] = {}
    """All files that are set aside because they cannot be read, each with its error."""

    def __str__(self) -> str:
        sentences = [f"{self.outcome}: {self.reason}"]
        if self.waiting_tokens:
            sentences.append(
                f"Waiting: {self.waiting_tokens:,} tokens in {len(self.waiting_files):,} file(s); "
                f"training starts after {self.needed_tokens:,} more"
            )
        set_aside = [*(f"{name}: {why}" for name, why in self.evidence.items()), *self.unreadable_files.values()]
        if set_aside:
            more = [f"and {len(set_aside) - _NAMED_FILES:,} more"] if len(set_aside) > _NAMED_FILES else []
            sentences.append(f"Set aside until they change: {'; '.join([*set_aside[-_NAMED_FILES:], *more])}")
        return ". ".join(sentences)


class LastRefresh(Waiting):
    """How a model's last refresh ended, scheduled or not: as a RefreshOutcome says, or as `failed` or `stopped`."""

    ended_at: float
    outcome: str
    summary: str


def record_outcome(name: str, workspace: Workspace, outcome: RefreshOutcome) -> None:
    """Store how a model's refresh ended, for `status`."""
    last = LastRefresh(ended_at=time.time(), summary=str(outcome), **outcome.model_dump())
    workspace.last_refresh(name).write(last.model_dump())


class WorkIsDue(Exception):
    """A refresh that was only looking has found work that takes a server. It is no failure."""


@contextmanager
def recording_failure(name: str, workspace: Workspace, after: str = "") -> Iterator[None]:
    """Store the cause as the outcome of the recipe's refresh, if the block fails or is stopped.

    `after` says what the refresh had done by then. What is waiting stays as it was last counted.
    """
    try:
        yield
    except WorkIsDue:
        raise
    except BaseException as error:
        outcome = "failed" if isinstance(error, Exception) and not isinstance(error, Stopped) else "stopped"
        summary = f"{outcome}: {after}{error or type(error).__name__}"
        with suppress(OSError, KilnError):  # which must not hide the cause
            record = workspace.last_refresh(name)
            record.write(record.read({}) | {"ended_at": time.time(), "outcome": outcome, "summary": summary})
        raise


def unfinished(name: str, workspace: Workspace) -> Run | None:
    """Return the model's latest run, if it has work left."""
    return next((run for run in workspace.runs_of(name)[-1:] if not run.has_ended()), None)


def abandon(run: Run, cause: str) -> None:
    """Decline a run that has not finished, and is no longer wanted."""
    with run.lease.hold():
        Verdict(promoted=False, reason=f"{cause} before it had finished", is_abandoned=True).write(run)
