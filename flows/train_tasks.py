"""The Prefect tasks of the `train` flow: train, judge (for a refresh), export and register."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

from prefect import task
from prefect.cache_policies import NO_CACHE

from ..errors import KilnError, Stopped
from ..storage.run.attempts import Ending
from ..storage.run.folder import Run
from ..tasks import progress
from ..tasks.launch import signals, slurm, supervisor
from ..tasks.launch.monitor import PollStop
from ..tasks.launch.progress_reporter import ProgressReporter
from ..tasks.runs import status
from ..tasks.runs.spec import RunSpec
from ..tasks.tracking.tracker import Tracker
from ..tasks.tracking_record import TrackingRecord
from . import artifacts, deployed
from .data_tasks import restore_shards
from .server.flush_events import remembered

log = logging.getLogger(__name__)


def _supervise(work: supervisor.Work, spec: RunSpec, reporter: ProgressReporter, poll_stop: PollStop) -> None:
    """Supervise some work, and report what its processes write. Raise unless it finishes."""

    def report_and_poll_stop() -> Ending | None:
        reporter.poll()
        return poll_stop()

    restore = partial(restore_shards, spec.run, spec.recipe, spec.workspace)
    supervisor.supervise(work, spec.run, spec.recipe.compute, report_and_poll_stop, restore, check=True)


@task(name="train", task_run_name="train {spec.run.name}", cache_policy=NO_CACHE, persist_result=False)
@remembered
def train_model(spec: RunSpec, poll_stop: PollStop) -> None:
    """Train to the last step, here or through Slurm, and show the progress."""
    with progress.bar(spec.run.name, spec.run.total_steps) as update_bar:
        reporter = ProgressReporter(spec.run, update_bar)
        with artifacts.showing_progress(spec.run, lambda: (reporter.step, reporter.summary())):
            _supervise(slurm.run_attempt, spec, reporter, poll_stop)


@task(task_run_name="{job.name} {spec.run.name}", cache_policy=NO_CACHE, persist_result=False)
@remembered
def run_final_job(job: supervisor.Job, spec: RunSpec, poll_stop: PollStop) -> None:
    """Judge a refresh against the model that it started from, or write the run's export."""
    _supervise(job.run_attempt, spec, ProgressReporter(spec.run, lambda *_: None), poll_stop)


@task(name="register", task_run_name="register {run.name}", cache_policy=NO_CACHE, persist_result=False)
@remembered
def register_model(run: Run, tracker: Tracker) -> None:
    """Send MLflow what it lacks of the run, which now includes the model. Any failure but an outage is raised."""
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


def _check_stop_request(run: Run) -> None:
    """Obey a `lmkiln stop` that came while a deployed flow run waited to start or restart. Forget an older one."""
    request = run.stop_request.read()
    flow_run = deployed.root_flow_run.get()
    if request and flow_run:
        due = min(filter(None, (flow_run.expected_start_time, flow_run.start_time)), default=None)
        if due and request["at"] > due.timestamp():
            raise Stopped(f"{run.name} is saved at step {run.saved_step():,}: {request['reason']}")
    run.stop_request.delete()


def _train_and_export(spec: RunSpec, tracker: Tracker, poll_stop: PollStop) -> None:
    """Train to the last step, judge and export, while metrics go to MLflow."""
    run = spec.run
    try:
        with tracker.in_background():
            # A Slurm job does the final job too, so even a trained run goes there.
            if not run.has_ended() and (not run.is_trained() or spec.recipe.compute.slurm or slurm.queued_job(run)):
                train_model(spec, poll_stop)
            if job := supervisor.final_job(run):
                run_final_job.with_options(name=job.name)(job, spec, poll_stop)
    except Exception:
        if not run.lease.lost():
            run.store.exchange_records(run.key)
            tracker.try_to_send(status.outcome(run))
        raise


def train_and_register(spec: RunSpec) -> None:
    """Run the tasks that the run still needs. The caller holds its lease."""
    run = spec.run
    # MLflow keeps its link to the flow run that did the training.
    tracker = Tracker(run, spec.workspace, None if run.has_ended() else artifacts.flow_run_link())
    with artifacts.linking_to_mlflow(run, spec.workspace, log.info):
        if supervisor.final_job(run):
            _check_stop_request(run)
            with _polling_for_stops(run) as poll_stop:
                _train_and_export(spec, tracker, poll_stop)
        register_model(run, tracker)
