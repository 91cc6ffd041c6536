"""The runs of one registered model: the first, and its refreshes.

A refresh continues training the best run so far (the champion) on new files. The result (the challenger) becomes the
champion only if its validation loss is better.
"""

from typing import NotRequired, TypedDict

from ...storage.run.folder import Run
from ...storage.workspace import Workspace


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


def verdict(run: Run) -> Verdict | None:
    """Return the verdict on a refresh, or None for a run that has not been judged."""
    stored: Verdict | None = run.verdict.read()
    return stored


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
