"""The tasks of the `train` flow."""

import logging
import signal
from collections.abc import Callable
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run

from ..errors import Stopped
from ..recipes.schema import Recipe
from ..storage.run import Run
from ..storage.workspace import Workspace
from ..tasks import progress, signals, status, supervise
from ..tasks.follow import Follower
from ..tasks.tracking import Tracker
from .history import remember

log = logging.getLogger(__name__)

_OPTIONS: dict[str, Any] = {
    "cache_policy": NO_CACHE,
    "persist_result": False,
    "on_completion": [remember],
    "on_failure": [remember],
}


def _worth_retrying(task: Any, task_run: Any, state: Any) -> bool:
    error = state.data
    if retry := isinstance(error, supervise.AttemptEnded) and error.retry:
        log.warning("%s. Trying again", error)
    return retry


# The budget that counts is in the run's folder, where every layer of retry sees it.
@task(name="train", retries=1_000_000, retry_condition_fn=_worth_retrying, **_OPTIONS)
def attempt_training(run: Run, recipe: Recipe, stop: Callable[[], supervise.Stop | None]) -> None:
    with progress.bar(run.name, run.total_steps) as advance:
        follower = Follower(run, advance)

        def look() -> supervise.Stop | None:
            follower.poll()
            return stop()

        attempt = supervise.run_attempt(run, recipe.compute, look)
        follower.poll()
    if stop() and attempt.read().ended != "finished":
        raise Stopped(f"{run.name} is saved at step {run.saved_step():,}")
    supervise.require_finished(run, attempt)


@task(name="export", **_OPTIONS)
def export_model(run: Run) -> None:
    from ..modeling.trained import TrainedModel
    from ..tasks.export import export

    log.info("exporting, and checking the export in transformers")
    export(TrainedModel.from_run(run), run.export)


@task(name="register", **_OPTIONS)
def register_model(tracker: Tracker) -> None:
    tracker.try_to_send()


def train_to_the_end(run: Run, recipe: Recipe, home: Workspace) -> None:
    """The caller holds the run's lease."""
    tracker = Tracker(run, home, {"prefect.flow_run_id": str(flow_run.id)})
    if not run.is_finished():
        with signals.deferred() as request:

            def stop() -> supervise.Stop | None:
                if request.received is None:
                    return None
                return (
                    "cancelled" if request.received == signal.SIGINT else "preempted",
                    f"lmkiln got {request.received.name}",
                )

            try:
                with tracker.in_background():
                    attempt_training(run, recipe, stop)
            except Exception:
                tracker.try_to_send(status.outcome(run))
                if request.received:
                    log.info("%s is saved at step %d", run.name, run.saved_step())
                raise
        export_model(run)
    register_model(tracker)
