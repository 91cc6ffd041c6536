"""The runs of one registered model: the first and its refreshes, and how each refresh ended.

A refresh continues training the best run so far (the champion) on new files. The result (the challenger) becomes the
champion only if its validation loss is better.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NotRequired, TypedDict

from ...errors import KilnError, Stopped
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from .status import LastRefresh


class Scores(TypedDict):
    """Each model's validation loss on `all` held-out text, on the `old` that the champion had, and on the `new`."""

    champion: dict[str, float]
    challenger: dict[str, float]


class Gain(TypedDict):
    """By how much the challenger's loss on all held-out text is lower, with the 95% interval."""

    difference: float
    low: float | None
    high: float | None


class Verdict(TypedDict):
    """Whether a refresh replaces the champion, and why. It has no scores if it diverged."""

    promoted: bool
    reason: str
    scores: Scores | None
    gain: NotRequired[Gain | None]


class RefreshOutcome(TypedDict):
    """What a refresh did: the `refresh` field of its `--json` result."""

    outcome: Literal["first", "promoted", "declined", "skipped"]
    reason: str
    scores: NotRequired[Scores | None]
    gain: NotRequired[Gain | None]
    new_files: list[str]
    declined_files: list[str]
    unreadable_files: NotRequired[dict[str, str]]


def verdict(run: Run) -> Verdict | None:
    """Return the verdict on a refresh, or None for a run that has not been judged."""
    stored: Verdict | None = run.verdict.read()
    return stored


def record_verdict(
    run: Run, promoted: bool, reason: str, scores: Scores | None = None, gain: Gain | None = None
) -> None:
    """Store whether a refresh replaces the champion."""
    run.verdict.write(Verdict(promoted=promoted, reason=reason, scores=scores, gain=gain))


def outcome_of(run: Run) -> RefreshOutcome:
    """Return the outcome of the refresh that made this run. A run without a verdict is the model's first."""
    stored = verdict(run)
    if stored is None:
        return {"outcome": "first", "reason": "there was no model yet", "new_files": [], "declined_files": []}
    new_files = list(run.manifest.new)
    return {
        "outcome": "promoted" if stored["promoted"] else "declined",
        "reason": stored["reason"],
        "scores": stored["scores"],
        "gain": stored.get("gain"),
        "new_files": new_files,
        "declined_files": [] if stored["promoted"] else new_files,
    }


def format_outcome(outcome: RefreshOutcome) -> str:
    """Return the outcome as one line for the user."""
    line = f"{outcome['outcome']}: {outcome['reason']}"
    if declined := ", ".join(outcome["declined_files"]):
        line += f". Not tried again until they change: {declined}"
    if unreadable := "; ".join(outcome.get("unreadable_files", {}).values()):
        line += f". Set aside until they change: {unreadable}"
    return line


def record_outcome(name: str, workspace: Workspace, outcome: str, summary: str) -> None:
    """Store how a recipe's refresh ended, for `status`."""
    record = workspace.last_refresh(name)
    workspace.store.path(record.key).parent.mkdir(parents=True, exist_ok=True)
    record.write(LastRefresh(ended_at=time.time(), outcome=outcome, summary=summary))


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


def upload_unsent(runs: list[Run]) -> None:
    """Give the bucket the exports that this machine wrote and could not upload. No other work would."""
    for run in runs:
        if run.mirror.has_unsent() and run.is_finished():
            with run.lease.hold():
                run.mirror.flush()
