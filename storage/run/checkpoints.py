"""A run's checkpoint folders: finding, committing and pruning them. The trainer reads and writes the tensors."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...errors import Damaged, InputError
from ...recipes.fields import JsonDict
from .. import files
from ..damage import warn_once
from ..formats import manifest
from ..formats.manifest import Manifest
from ..store import Store
from .attempts import ExecutionConfig


class TrainerState(BaseModel):
    """What the training loop counts on the host, and needs again after a resume."""

    tokens: int = 0
    """Target tokens trained on so far."""
    skipped_in_a_row: int = 0
    """How many of the latest steps had a loss or gradient that was not finite."""
    spikes_in_a_row: int = 0
    """How many of the latest steps the spike guard skipped."""
    rollbacks: int = 0
    evaluated: bool = False
    """Whether the current step's evaluation is done."""
    last_score: float | None = None
    """The score of the latest evaluation."""
    worse_evaluations: int = 0
    """How many evaluations have got worse since the last one that was near the best."""

    @property
    def healthy(self) -> bool:
        """Whether the latest step was applied, and not skipped."""
        return not (self.skipped_in_a_row or self.spikes_in_a_row)


class CheckpointManifest(Manifest, TrainerState):
    """A checkpoint's manifest, with the trainer's counters at its step."""

    kind: str = "checkpoint"
    step: int
    attempt: int
    score: float | None = None
    """Lower is better: the validation loss, or the negated BLEU. None if the step was not evaluated."""
    milestone: bool = False
    """Whether it is never pruned."""
    scheduled: bool = True
    """Whether an unbroken run saves this step too. One saved for a stop or by the clock is no rollback's target."""
    layout: ExecutionConfig
    """The resolved `compute` settings that it was saved under."""
    length: JsonDict | None = None
    """Under `train.minutes`, a copy of the run's `length.json`, which no second timing would give again."""

    def trainer_state(self) -> TrainerState:
        return TrainerState(**self.model_dump(include=set(TrainerState.model_fields)))


class Checkpoints:
    """The `checkpoints` folder of a run. A checkpoint is named by its step; a `key` is a path inside the workspace."""

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._key = key
        self.folder = store.path(key)

    def _step_key(self, step: int, prefix: str = "") -> str:
        return f"{self._key}/{prefix}step-{step:08d}"

    def fetch(self, step: int) -> Path:
        """Return the step's folder, downloaded if need be, and not verified."""
        return self._store.fetch(self._step_key(step))

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in ascending order."""
        numbers = (key.rpartition("/step-")[2] for key in self._store.list(self._key, "step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def manifest(self, step: int) -> CheckpointManifest | None:
        """Return the step's manifest; or None if it has been pruned, or with a warning if it is damaged."""
        folder = manifest.fetch(self._store, self._step_key(step))
        try:
            return manifest.require(folder, CheckpointManifest, way_out="That checkpoint is not used")
        except Damaged as damage:
            if folder.exists():
                warn_once(str(damage))
            return None

    def find_corruption(self, step: int) -> str | None:
        """Hash the step's files. Describe the first problem, or return None if it is intact."""
        return manifest.verify(self._store, self._step_key(step))

    def is_usable(self, step: int) -> bool:
        """Whether the step's files are intact. If not, that is warned of."""
        if corruption := self.find_corruption(step):
            warn_once(f"{self.fetch(step)}: {corruption}")
        return corruption is None

    def scores(self) -> dict[int, float]:
        """Return the score of each checkpoint that was evaluated, by step. Lower is better."""
        manifests = {step: self.manifest(step) for step in self.steps()}
        return {step: saved.score for step, saved in manifests.items() if saved and saved.score is not None}

    def best(self) -> int | None:
        scores = self.scores()
        return min(scores, key=scores.__getitem__, default=None)

    def choose(self, which: str) -> Path:
        """Return the verified folder of `latest`, `best` or a step."""
        steps = self.steps()
        choices = {"latest": max(steps, default=None), "best": self.best()} | {str(step): step for step in steps}
        step = choices.get(which)
        if step is None:
            kept = ", ".join(map(str, steps)) or "none"
            raise InputError(f"{self.folder.parent.name} has no checkpoint {which!r} (steps kept: {kept})")
        if corruption := self.find_corruption(step):
            raise InputError(f"{self.fetch(step)}: {corruption}. Choose another step")
        return self.fetch(step)

    def recover_latest(self, warn: Callable[[str], None]) -> int | None:
        """Return the newest intact step, and rename later ones to `damaged-…`. If none is intact, rename nothing."""
        damaged: list[int] = []
        for step in reversed(self.steps()):
            corruption = self.find_corruption(step)
            if corruption is None:
                for later in damaged:
                    self._store.commit(self._store.path(self._step_key(later)), self._step_key(later, "damaged-"))
                    self._store.delete(self._step_key(later))
                return step
            warn(f"the checkpoint of step {step} is not usable: {corruption}")
            damaged.append(step)
        return None

    def staging_dir(self, step: int, attempt: int) -> Path:
        """Return the folder that the ranks write into before the commit."""
        return self._store.path(f"{self._key}/.partial-{step}-{attempt}")

    def commit(self, saved: CheckpointManifest) -> None:
        """Write the manifest into the staging folder, and make that the step's checkpoint."""
        staging_dir = self.staging_dir(saved.step, saved.attempt)
        manifest.write(staging_dir, saved)
        self._store.commit(staging_dir, self._step_key(saved.step))

    def start_from(self, folder: Path, step: int, **fields: Any) -> None:
        """Replace all checkpoints with a copy of another run's, as this step. `fields` change its manifest."""
        self._store.delete(self._key)
        with self._store.publish(self._step_key(step)) as staging_dir:
            files.copy_contents(folder, staging_dir)
            manifest.amend(staging_dir, step=step, scheduled=True, worse_evaluations=0, **fields)

    def rollback_targets(self) -> list[int]:
        """Return the steps that the spike guard may restore, in ascending order."""
        manifests = ((step, self.manifest(step)) for step in self.steps())
        return [step for step, saved in manifests if step and saved and saved.healthy and saved.scheduled]

    def prune(self, keep: int, keep_every: int | None, keep_evaluated: int = 0, keep_targets: int = 0) -> None:
        """Delete all but the best, the milestones, and the last so many: of all, with a score, and to roll back to."""
        saved_here = [step for step in self.steps() if step]  # step 0 is the champion's, which a refresh began with
        needed = [self.best(), *saved_here[-keep:], *sorted(self.scores(), reverse=True)[:keep_evaluated]]
        if keep_targets:
            needed += self.rollback_targets()[-keep_targets:]
        for key in self.keys_besides(needed, keep_every):
            self._store.delete(key)

    def keys_besides(self, steps: Collection[int | None], keep_every: int | None = None) -> list[str]:
        """Return the keys of all checkpoints but these and the milestones.

        A milestone was flagged as one when it was saved, or is at a multiple of `keep_every`.
        """

        def is_milestone(step: int) -> bool:
            saved = self.manifest(step)
            return bool((saved and saved.milestone) or (step and keep_every and step % keep_every == 0))

        return [self._step_key(step) for step in self.steps() if step not in steps and not is_milestone(step)]

    def damaged(self) -> list[str]:
        """Return the keys of the checkpoints that were set aside as damaged."""
        return self._store.list(self._key, "damaged-*")

    def remove_staging_dirs(self) -> None:
        files.remove_hidden_folders(self.folder)
