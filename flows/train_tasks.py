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
from ..tasks.launch import runner, signals, slurm, supervisor
from ..tasks.launch.progress_reporter import ProgressReporter
from ..tasks.launch.supervisor import AttemptEnded, PollStop
from ..tasks.runs import status
from ..tasks.tracking.tracker import Tracker
from . import artifacts, deployed
from .data_tasks import restore_shards
from .server.flush_events import remembered

log = logging.getLogger(__name__)

_TASK_OPTIONS: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}


def _should_retry(task: Any, task_run: Any, state: Any) -> bool:
    """Prefect's retry condition: whether the supervisor found that the attempt is worth another."""
    error = state.data
    if retry := isinstance(error, AttemptEnded) and error.retry:
        log.warning("%s. Trying again", error)
    return retry


# Prefect's count is no limit. `compute.max_retries` is counted in the run's folder, where every layer of retry sees it.
@task(
    name="train", task_run_name="train {run.name}", retries=1_000_000, retry_condition_fn=_should_retry, **_TASK_OPTIONS
)
@remembered
def attempt_training(run: Run, recipe: Recipe, workspace: Workspace, poll_stop: PollStop) -> None:
    """Launch the ranks, and show their progress. Raises unless training finishes.

    A Slurm job goes on to judge and export the run, so that no such work is left to a login node.
    """
    restore_shards(run, recipe, workspace)
    with progress.bar(run.name, run.total_steps) as update_bar:
        reporter = ProgressReporter(run, update_bar)
        report_and_poll_stop = partial(_report_and_poll, reporter, poll_stop)
        with artifacts.showing_progress(run, lambda: (reporter.step, reporter.summary())):
            if _uses_slurm(run, recipe):
                slurm.train(run, recipe.compute, report_and_poll_stop)
                reporter.poll()
                return
            attempt = supervisor.run_attempt(run, recipe.compute, report_and_poll_stop)
            reporter.poll()
    if (stop := poll_stop()) and attempt.read().ended != "finished":
        raise Stopped(f"{run.name} is saved at step {run.saved_step():,}: {stop.message}")
    supervisor.require_finished(run, attempt)


def _report_and_poll(reporter: ProgressReporter, poll_stop: PollStop) -> Ending | None:
    reporter.poll()
    return poll_stop()


def _uses_slurm(run: Run, recipe: Recipe) -> bool:
    return bool(recipe.compute.slurm or slurm.queued_job(run))


@task(**_TASK_OPTIONS)
@remembered
def run_final_job(job: str, run: Run, recipe: Recipe, workspace: Workspace, poll_stop: PollStop) -> None:
    """Judge a refresh against the model that it started from, or write the run's export."""
    report_and_poll_stop = partial(_report_and_poll, ProgressReporter(run, lambda *_: None), poll_stop)
    restore = partial(restore_shards, run, recipe, workspace)
    runner.SupervisedRunner(recipe.compute, restore).run(job, run, report_and_poll_stop)


@task(name="register", task_run_name="register {run.name}", **_TASK_OPTIONS)
@remembered
def register_model(run: Run, tracker: Tracker) -> None:
    """Send MLflow what it lacks of the run, which now includes the model. Only an outage may keep that out."""
    run.mirror.flush()
    tracker.try_to_send()
    if failure := status.tracking_record(run).get("failure"):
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
            return request.ending("lmkiln") or signals.requested_stop(run)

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
                if not run.is_finished() and (not run.is_trained() or _uses_slurm(run, recipe)):
                    attempt_training(run, recipe, workspace, poll_stop)
                for job in runner.final_jobs(run):
                    name = supervisor.job_name(job)
                    named = run_final_job.with_options(name=name, task_run_name=f"{name} {{run.name}}")
                    named(job, run, recipe, workspace, poll_stop)
        except Exception:
            if not run.lease.lost():
                run.mirror.sync()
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
        if runner.final_jobs(run):
            _check_stop_request(run)
            _train_and_export(run, recipe, workspace, tracker)
        register_model(run, tracker)
