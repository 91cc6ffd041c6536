"""The Prefect tasks of the `train` flow: train, judge (for a refresh), export and register."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from ..errors import KilnError, Stopped
from ..recipes.schema import Recipe
from ..storage.run.attempts import Ending
from ..storage.run.folder import Run
from ..storage.workspace import Workspace
from ..tasks import progress
from ..tasks.launch import signals, slurm, supervisor
from ..tasks.launch.monitor import PollStop
from ..tasks.launch.progress_reporter import ProgressReporter
from ..tasks.runs import status
from ..tasks.tracking.tracker import Tracker
from ..tasks.tracking_record import TrackingRecord
from . import artifacts, deployed
from .data_tasks import restore_shards
from .server.flush_events import remembered

log = logging.getLogger(__name__)

_TASK_OPTIONS: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}


def _supervise(
    work: supervisor.Work, reporter: ProgressReporter, recipe: Recipe, workspace: Workspace, poll_stop: PollStop
) -> None:
    """Supervise some work on the reporter's run, and report what its processes write. Raise unless it finishes."""

    def report_and_poll_stop() -> Ending | None:
        reporter.poll()
        return poll_stop()

    restore = partial(restore_shards, reporter.run, recipe, workspace)
    supervisor.supervise(work, reporter.run, recipe.compute, report_and_poll_stop, restore, check=True)


@task(name="train", task_run_name="train {run.name}", **_TASK_OPTIONS)
@remembered
def train_model(run: Run, recipe: Recipe, workspace: Workspace, poll_stop: PollStop) -> None:
    """Train to the last step, here or through Slurm, and show the progress."""
    with progress.bar(run.name, run.total_steps) as update_bar:
        reporter = ProgressReporter(run, update_bar)
        with artifacts.showing_progress(run, lambda: (reporter.step, reporter.summary())):
            _supervise(slurm.run_attempt, reporter, recipe, workspace, poll_stop)


@task(**_TASK_OPTIONS)
@remembered
def run_final_job(job: supervisor.Job, run: Run, recipe: Recipe, workspace: Workspace, poll_stop: PollStop) -> None:
    """Judge a refresh against the model that it started from, or write the run's export."""
    _supervise(job.run_attempt, ProgressReporter(run, lambda *_: None), recipe, workspace, poll_stop)


@task(name="register", task_run_name="register {run.name}", **_TASK_OPTIONS)
@remembered
def register_model(run: Run, tracker: Tracker) -> None:
    """Send MLflow what it lacks of the run, which now includes the model. Only an outage may keep that out."""
    run.store.make_durable(run.key)
    tracker.try_to_send()
    if failure := TrackingRecord.read(run).failure:
        raise KilnError(failure)


@contextmanager
def _polling_for_stops(run: Run) -> Iterator[PollStop]:
    """Yield a PollStop for every way to stop a run. A stop signal is held back until the block has ended."""
    flow_run = deployed.root_flow_run.get()

    @cache
    def cancelled_in_prefect() -> bool:
        return flow_run is not None and deployed.is_cancelled(flow_run.id)

    with signals.deferred() as request:

        def poll_stop() -> Ending | None:
            if request.received and cancelled_in_prefect():
                return Ending("cancelled", "it was cancelled in Prefect")
            return request.ending_for(run, "lmkiln")

        try:
            yield poll_stop
        except Stopped as error:
            if request.received:  # the signal is raised again, and takes the error's place
                log.info("%s", error)
            raise


def _train_and_export(run: Run, recipe: Recipe, workspace: Workspace, tracker: Tracker) -> None:
    """Train to the last step, judge and export, while metrics go to MLflow."""
    with _polling_for_stops(run) as poll_stop:
        try:
            with tracker.in_background():
                if not run.is_finished() and (not run.is_trained() or recipe.compute.slurm or slurm.queued_job(run)):
                    train_model(run, recipe, workspace, poll_stop)
                for job in supervisor.final_jobs(run):
                    named_task = run_final_job.with_options(name=job.name, task_run_name=f"{job.name} {{run.name}}")
                    named_task(job, run, recipe, workspace, poll_stop)
        except Exception:
            if not run.lease.lost():
                run.store.exchange_records(run.key)
                tracker.try_to_send(status.outcome(run))
            raise


def _check_stop_request(run: Run) -> None:
    """Obey a `lmkiln stop` that came while a deployed flow run waited to start or restart. Forget older ones."""
    request = run.stop_request.read()
    flow_run = deployed.root_flow_run.get()
    if request and flow_run:
        due = min(filter(None, (flow_run.expected_start_time, flow_run.start_time)), default=None)
        if due and request["at"] > due.timestamp():
            raise Stopped(f"{run.name} is saved at step {run.saved_step():,}: {request['reason']}")
    run.stop_request.delete()


def train_and_register(run: Run, recipe: Recipe, workspace: Workspace) -> None:
    """Run the tasks that the run still needs. The caller holds its lease."""
    finished = run.is_finished()
    # MLflow keeps its link to the flow run that did the training.
    tracker = Tracker(run, workspace, None if finished else artifacts.flow_run_link())
    with artifacts.linking_to_mlflow(run, workspace, log.info):
        if supervisor.final_jobs(run):
            _check_stop_request(run)
            _train_and_export(run, recipe, workspace, tracker)
        register_model(run, tracker)
