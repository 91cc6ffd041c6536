"""Training a study's runs at the same time: in threads that share this machine, or on a work pool."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

from ..errors import KilnError, Stopped
from ..storage.run.study import Study
from ..storage.timing import TIMING
from ..storage.workspace import Workspace
from ..tasks import progress
from ..tasks.launch import signals, supervisor
from ..tasks.studies import slots
from ..tasks.studies.trials import TrialRun
from ..tasks.tracking.studies import send_study
from ..tasks.tracking.tracker import catch_up
from . import pipeline
from .deployed import cancelled_as_stopped

log = logging.getLogger(__name__)

_Attend = Callable[[TrialRun, Callable[[], object]], None]
"""Takes a trial and the call that trains it. It makes the call, and notes how the trial ended."""


def train_all(
    create_trials: Callable[[], Sequence[TrialRun]], study: Study, workspace: Workspace, deployment: str | None
) -> dict[str, str]:
    """Create a study's runs and train them, and return the errors by run. One that is deleted is made again."""
    errors: dict[str, str] = {}
    while True:
        trials = create_trials()
        send_study(study, workspace)
        errors |= _train_once([trial for trial in trials if trial.run.name not in errors], workspace, deployment)
        deleted = [trial.run.name for trial in trials if not trial.run.exists()]
        if not deleted:
            return errors
        log.info("making again what was deleted meanwhile: %s", ", ".join(deleted))
        errors = {name: error for name, error in errors.items() if name not in deleted}


def _train_once(trials: Sequence[TrialRun], workspace: Workspace, deployment: str | None) -> dict[str, str]:
    """Train the runs that have work left, and return the errors by run. A run that fails stops no other.

    After a run was stopped, the others end too, and then the study stops.
    """
    to_do = [trial for trial in trials if trial.has_work_left()]
    log.info("runs: %d done already, %d to do", len(trials) - len(to_do), len(to_do))
    errors: dict[str, KilnError] = {}
    ended: list[TrialRun] = []

    def attend(trial: TrialRun, train: Callable[[], object]) -> None:
        try:
            with cancelled_as_stopped(), progress.as_one_of_many():
                train()
        except KilnError as error:
            errors[trial.run.name] = error
        ended.append(trial)
        log.info("%d/%d: %s", len(ended), len(to_do), errors.get(trial.run.name) or trial.summary())

    if to_do and deployment:  # they are all queued at once, and go on if this process ends
        children = [pipeline.submit_training(trial.spec, deployment) for trial in to_do]
        log.info("they are queued as flow runs of %s, for the workers of its pool", deployment)
        for trial, child in zip(to_do, children, strict=True):
            attend(trial, partial(pipeline.wait_for_training, trial.run, child))
    elif to_do:
        _train_in_threads(to_do, slots.share_this_machine(trials), attend)
    if stop := next((error for error in errors.values() if isinstance(error, Stopped)), None):
        raise stop
    catch_up([trial.run for trial in trials if trial.run.exists()], workspace)
    return {name: str(error) for name, error in errors.items()}


def _train_in_threads(trials: list[TrialRun], share: slots.Share, attend: _Attend) -> None:
    """Run a `train` subflow for each trial, as many at once as there are slots. A stop signal saves all that run."""
    free_slots: SimpleQueue[str | None] = SimpleQueue()
    for gpus in share.slots:
        free_slots.put(gpus)
    log.info("training %d at a time", min(len(trials), len(share.slots)))

    def train(trial: TrialRun) -> None:
        if request.received or not trial.run.exists():
            return
        gpus = free_slots.get()
        supervisor.visible_gpus.set(gpus)
        try:
            spec = replace(trial.spec, recipe=share.apply(trial.spec.recipe))
            attend(trial, partial(pipeline.train, spec, spec.workspace.location))
        finally:
            free_slots.put(gpus)

    with (
        signals.deferred() as request,
        progress.bar("runs", len(trials)) as update_bar,
        ThreadPoolExecutor(len(share.slots)) as threads,
    ):
        futures = {threads.submit(copy_context().run, train, trial): trial for trial in trials}
        while wait(futures, TIMING.poll).not_done:
            with suppress(OSError):  # a network file system may fail for a moment
                done = sum(trial.share_done() if job.running() else job.done() for job, trial in futures.items())
                update_bar(done, "")
    for future in futures:
        future.result()
