"""Guards for flows that a worker runs: no overlap, no backlog of scheduled runs, and no endless restarts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import CancelledRun
from prefect.states import Cancelled

from ..errors import KilnError, Stopped
from ..recipes.schema import Recipe
from ..storage.cache import STAGES, Cache
from ..storage.json_record import JsonRecord
from ..storage.workspace import Workspace
from .artifacts import name_flow_run

root_flow_run: ContextVar[FlowRun | None] = ContextVar("root_flow_run", default=None)
"""The flow run that a worker started, also inside its subflows. It is the one that a user cancels."""
stop_check: ContextVar[Callable[[], None]] = ContextVar("stop_check", default=lambda: None)
"""Raises Stopped if `lmkiln stop` has asked the flow that holds the recipe's lease to stop."""


def raise_if_stopped() -> None:
    stop_check.get()()


def _obey(request: JsonRecord) -> None:
    if stored := request.read():
        raise Stopped(stored["reason"])


def deployed_flow_run() -> FlowRun | None:
    """Return the current flow run, if it was made from a deployment."""
    context = FlowRunContext.get()
    return context.flow_run if context and context.flow_run and context.flow_run.deployment_id else None


def is_cancelled(flow_run_id: UUID) -> bool:
    """Ask the server whether a flow run was ever cancelled. To its process, that and preemption are one SIGTERM."""
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        return any(state.is_cancelling() or state.is_cancelled() for state in client.read_flow_run_states(flow_run_id))
    return False


@contextmanager
def cancelled_as_stopped() -> Iterator[None]:
    """Turn Prefect's error for a flow that ended as Cancelled back into lmkiln's."""
    try:
        yield
    except CancelledRun as error:
        raise Stopped(str(error)) from None


def _cancel_overdue(flow_run: FlowRun) -> None:
    """Cancel the flow runs that this deployment's schedule made while no worker was free: this one does their work."""
    overdue = {
        "deployment_id": {"any_": [flow_run.deployment_id]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "expected_start_time": {"before_": datetime.now(UTC)},
    }
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        for other in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(overdue)):
            if other.auto_scheduled:
                client.set_flow_run_state(other.id, Cancelled(message=f"{flow_run.name} did its work"), force=True)


def _count_cache_entries(workspace: Workspace) -> int:
    """Return a number that grows whenever the data stage gets something done."""
    cache = Cache(workspace)
    return sum(len(cache.locations(stage)) for stage in STAGES) + len(workspace.saved_datasets())


def _check_restart(flow_run: FlowRun, recipe: Recipe, workspace: Workspace) -> None:
    """Record this start of a flow run. Raise if it is a restart after a cancel, or one too many without progress."""
    if flow_run.run_count > 1 and is_cancelled(flow_run.id):
        raise CancelledRun("it had been cancelled before its machine vanished")
    runs = workspace.family(recipe.name)
    if not runs and workspace.run(recipe.name).exists():  # the recipe is a refresh's own, as `train` may be given
        runs = [workspace.run(recipe.name)]
    is_training = bool(runs and not runs[-1].has_ended())
    progress = [
        len(runs),
        sum(run.saved_step() for run in runs[-1:]),
        0 if is_training else _count_cache_entries(workspace),
    ]

    restarts = workspace.flow_restarts(str(flow_run.id))
    previous = restarts.read({})
    without_progress = previous["fruitless"] + 1 if previous.get("progress") == progress else 0
    attempt = runs[-1].last_launch() if previous and runs else None
    if without_progress > recipe.compute.max_retries or (attempt and attempt.read().gave_up):
        raise KilnError("it came back more often without progress than compute.max_retries allows")
    restarts.write({"progress": progress, "fruitless": without_progress})


@contextmanager
def flow_guard(recipe: Recipe, workspace: Workspace, *, exclusive: bool) -> Iterator[None]:
    """Wrap a flow's body, and name its flow run. Under a worker, count its restarts and cancel the schedule's backlog.

    With `exclusive`, hold the recipe's lease too: LeaseHeld is raised if another such flow is working on the recipe.
    """
    name_flow_run(recipe.name)
    flow_run = deployed_flow_run()
    with ExitStack() as stack:
        if exclusive:
            stack.enter_context(workspace.flow_lease(recipe.name).hold())
            run = workspace.run(recipe.name)
            if run.exists() and run.recipe_name != recipe.name:  # a refresh or a stage writes its model's records too
                stack.enter_context(workspace.flow_lease(run.recipe_name).hold())
            request = workspace.flow_stop_request(recipe.name)
            request.delete()  # one that is still meant is written again
            stack.callback(stop_check.reset, stop_check.set(partial(_obey, request)))
        if flow_run:
            stack.callback(root_flow_run.reset, root_flow_run.set(flow_run))
            _check_restart(flow_run, recipe, workspace)
            _cancel_overdue(flow_run)
        yield
        if flow_run:
            _cancel_overdue(flow_run)
            workspace.flow_restarts(str(flow_run.id)).delete()
