"""`lmkiln promote`: making any finished run of a model its champion."""

import time

from pydantic import BaseModel

from ...errors import InputError
from ...storage.formats import manifest
from ...storage.lease import LeaseHeld
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..runs import lineage
from ..tracking.tracker import catch_up, is_sent
from ..tracking_record import TrackingRecord


class Promotion(BaseModel):
    """The result of `lmkiln promote`."""

    model: str
    champion: str
    replaced: str | None
    model_version: int | None
    """The version that is now the registry's `champion`; None if MLflow has yet to hear of it."""
    unlearnt_files: list[str]
    """The new files of the champions since, which wait for a refresh again."""
    then: list["Promotion"] = []
    """The later stages that have gone back to runs that started from this one."""


def promote(run: Run, workspace: Workspace) -> Promotion:
    """Make a run its model's champion, here and in the registry. Later stages go back to what they made of it."""
    if run.manifest.trial:
        raise InputError(f"{run.name} is a run of a study, and no registered model; run the study's best recipe")
    if not run.is_finished():
        why = "was declined, and has kept no weights" if run.is_declined() else "has not finished"
        raise InputError(f"{run.name} {why}")
    if corruption := manifest.verify(run.store, f"{run.key}/export"):
        raise InputError(f"{run.location}/export: {corruption}")
    workspace.store.check_writable()
    flow_lease = workspace.flow_lease(run.recipe_name)
    if flow_lease.holder():
        raise LeaseHeld(f"{run.recipe_name} is being trained or refreshed; wait for that, or `lmkiln stop` it")
    with flow_lease.hold():
        family = workspace.family(run.recipe_name)
        chain = [run]
        while follower := _latest_after(chain[-1], family):
            chain.append(follower)
        first, *later = (_make_champion(own, workspace) for own in chain)
    return first.model_copy(update={"then": later})


def _latest_after(earlier: Run, family: list[Run]) -> Run | None:
    """Return the last champion of the next stage that started from this run."""
    followers = (
        run for run in reversed(family) if run.manifest.after and run.manifest.after.uid == earlier.manifest.uid
    )
    return next((run for run in followers if run.is_finished() and not run.is_declined()), None)


def _make_champion(run: Run, workspace: Workspace) -> Promotion:
    name = run.model_name
    if workspace.promotion(name).find_damage():  # this is the way out of that
        workspace.promotion(name).delete()
    replaced = workspace.champion(name)
    if overtaken := lineage.unfinished(name, workspace):
        lineage.abandon(overtaken, f"{run.name} was promoted")
    generation = workspace.next_generation(name) - 1
    workspace.promotion(name).write({"uid": run.manifest.uid, "generation": generation, "at": time.time()})
    runs = workspace.runs_of(name)
    catch_up(runs, workspace)
    since = (own for own in runs if own.manifest.generation > run.manifest.generation and not own.is_declined())
    return Promotion(
        model=name,
        champion=run.name,
        replaced=replaced.name if replaced and replaced.name != run.name else None,
        model_version=TrackingRecord.read(run).version if is_sent(run) else None,
        unlearnt_files=sorted({file for own in since if own.is_finished() for file in own.manifest.new}),
    )
