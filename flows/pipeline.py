"""The flows. Each takes a recipe, a workspace and `key=value` overrides, and returns what `--json` prints.

`train_deployment` names a deployment of `train` on another work pool, so that this flow's own worker needs no GPU.
Deployments store this module's path, the flows' names and their parameters' names, so none of those may change.
"""

import functools
import inspect
import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Annotated, Any, ParamSpec

import httpx
from prefect import Flow, get_client, get_run_logger
from prefect.deployments import run_deployment
from prefect.exceptions import Abort, CancelledRun
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed
from pydantic import GetPydanticSchema, WithJsonSchema
from pydantic_core.core_schema import no_info_plain_validator_function

from ..errors import BadFile, KilnError, Stopped
from ..recipes.fields import JsonDict
from ..recipes.schema import Recipe
from ..storage.bucket.lease import LeaseLost
from ..storage.cache_lock import using_cache
from ..storage.lease import LeaseHeld
from ..storage.run.folder import Provenance, Run
from ..storage.workspace import Workspace
from ..tasks.data import report
from ..tasks.runs import chain, lineage
from ..tasks.runs.create import create_run
from ..tasks.runs.lineage import (
    RefreshOutcome,
    format_outcome,
    outcome_of,
    record_outcome,
    record_verdict,
    recording_failure,
)
from ..tasks.runs.refresh import RefreshPlan, create_refresh, plan_refresh, set_aside, skipped_outcome
from ..tasks.runs.resume import resumed_recipe, warn_of_changed_inputs, with_experiment_of
from ..tasks.runs.status import RunStatus, describe
from ..tasks.tracking.tracker import catch_up
from . import events
from .artifacts import linking_to_mlflow, name_flow_run, publish
from .data_tasks import prepare_data, prepared_dataset, restore_shards, update_benchmarks
from .deployed import cancelled_as_stopped, deployed_flow_run, flow_guard
from .prefect_log import logging_to_prefect
from .results import PrepareResult, RefreshResult, RunResult, prepare_result, run_result
from .stored_recipe import given_recipe
from .train_tasks import train_and_register

log = logging.getLogger(__name__)

P = ParamSpec("P")

# On import, Prefect makes a JSON schema of each flow's parameters. With all keys of a recipe that would take a second.
LoadedRecipe = Annotated[
    Recipe,
    GetPydanticSchema(lambda *_: no_info_plain_validator_function(Recipe.model_validate)),
    WithJsonSchema({"type": "object"}),
]


class _RecipeFlow(Flow[..., Any]):
    """A flow whose runs store only the name of a Recipe. The server refuses parameters over half a megabyte."""

    def serialize_parameters(self, parameters: JsonDict) -> JsonDict:
        brief = {key: value.name if isinstance(value, Recipe) else value for key, value in parameters.items()}
        return super().serialize_parameters(brief)


def recipe_flow(body: Callable[P, object]) -> Any:
    """Make a Prefect flow of a function, with lmkiln's log in the flow run's.

    A flow run that is stopped ends as Cancelled, and its caller gets a CancelledRun. Under a worker, one that finds
    another process holding its lease ends as Skipped.
    """

    @functools.wraps(body)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> object:
        # Only a bucket's leases pass to another machine as soon as a silent flow run is then restarted.
        in_a_bucket = "://" in str(inspect.signature(body).bind(*args, **kwargs).arguments.get("workspace"))
        try:
            with logging_to_prefect(), events.showing_life() if in_a_bucket else nullcontext():
                return body(*args, **kwargs)
        except LeaseHeld as error:
            if deployed_flow_run() is None:
                raise
            return Completed(name="Skipped", message=str(error))
        except (Stopped, CancelledRun) as error:
            if isinstance(error, LeaseLost) and deployed_flow_run():
                raise Abort(str(error)) from None  # the state is left to the restart of this flow run that took over
            return Cancelled(message=str(error))

    return _RecipeFlow(wrapped, name=body.__name__, persist_result=False)


@recipe_flow
def prepare(
    recipe: str | LoadedRecipe, workspace: str | None = None, overrides: list[str] | None = None, rebuild: bool = False
) -> PrepareResult:
    """Turn the sources into shards, redoing only what has changed."""
    ws = Workspace(workspace)
    recipe = given_recipe(recipe, overrides, ws)
    with flow_guard(recipe, ws, exclusive=False):
        jobs, dataset = prepare_data(recipe, ws, rebuild=rebuild)
    return prepare_result(jobs, dataset, recipe.task, ws)


@recipe_flow
def train(
    recipe: str | LoadedRecipe,
    workspace: str | None = None,
    overrides: list[str] | None = None,
    dataset: str | None = None,
) -> RunStatus:
    """Train on prepared data, or resume; then export and register."""
    ws = Workspace(workspace)
    recipe = given_recipe(recipe, overrides, ws)
    run = ws.run(recipe.name)
    with run.lease.hold(), flow_guard(recipe, ws, exclusive=False):
        if not run.exists():
            with using_cache(ws):
                create_run(run, recipe, prepared_dataset(recipe, ws, dataset), ws)
                run.mirror.flush()  # or `gc` would find no run that needs the data
        recipe = resumed_recipe(run, recipe)
        if not run.is_finished():
            update_benchmarks(run, recipe, ws)
            run.write_recipe(recipe)
        train_and_register(run, recipe, ws)
    return describe(run)


@recipe_flow
def pipeline(
    recipe: str | LoadedRecipe,
    workspace: str | None = None,
    overrides: list[str] | None = None,
    train_deployment: str | None = None,
) -> RunResult:
    """Prepare, train, export and register, stage by stage. A run that exists keeps to the data that it started with."""
    ws = Workspace(workspace)
    recipe = given_recipe(recipe, overrides, ws)
    with flow_guard(recipe, ws, exclusive=True):
        first_run = _train_run(recipe, ws, train_deployment)
        return run_result([first_run, *_train_later_stages(recipe, first_run, ws, train_deployment)])


@recipe_flow
def refresh(
    recipe: str | LoadedRecipe,
    workspace: str | None = None,
    overrides: list[str] | None = None,
    train_deployment: str | None = None,
) -> RefreshResult:
    """Continue training the champion (the best model so far) on new files, and promote the result if it is better.

    Any later stages are trained again from a new champion. While there is none, this does what `pipeline` does.
    """
    ws = Workspace(workspace)
    recipe = given_recipe(recipe, overrides, ws)
    with flow_guard(recipe, ws, exclusive=True):
        with recording_failure(recipe.name, ws):
            run, outcome = _refresh_first_stage(recipe, ws, train_deployment)
        later_runs = _train_later_stages(recipe, ws.champion(recipe.name) or run, ws, train_deployment)
    return {**describe(run), "refresh": outcome, "then": [describe(later) for later in later_runs]}


@recipe_flow
def prepare_fork(recipe: LoadedRecipe, workspace: str, parent: str) -> JsonDict:
    """Prepare a fork's new sources beside its parent's, and return the dataset's record."""
    ws = Workspace(workspace)
    name_flow_run(recipe.name)
    _, dataset = prepare_data(recipe, ws, selections=dict(ws.run(parent).dataset().sources))
    return dataset.model_dump()


def _refresh_first_stage(recipe: Recipe, workspace: Workspace, deployment: str | None) -> tuple[Run, RefreshOutcome]:
    """Train the first run or a challenger, and record and announce the outcome."""
    lineage.upload_unsent(workspace.runs_of(recipe.name))
    catch_up(workspace.runs_of(recipe.name), workspace)
    if workspace.champion(recipe.name) is None:
        run = _train_run(recipe, workspace, deployment)
        outcome = outcome_of(run)
    else:
        run, outcome = _train_challenger(recipe, workspace, deployment)
    summary = format_outcome(outcome)
    log.info("%s", summary)
    record_outcome(recipe.name, workspace, outcome["outcome"], summary)
    publish("refresh", recipe.name, "Refresh", report.escape_markdown(summary))
    events.announce_refresh(run.name, outcome)
    return run, outcome


def _train_later_stages(recipe: Recipe, first_run: Run, workspace: Workspace, deployment: str | None) -> list[Run]:
    """Train each stage of `then` that has not finished, and return all their runs."""
    runs = []
    for stage in chain.later_stages(recipe, workspace, first_run):
        stage.require_current()
        log.info("stage %s: %s", stage.provenance.stage, stage.run.name)
        runs.append(_train_run(stage.recipe, workspace, deployment, None if stage.run.exists() else stage.start()))
    return runs


def _train_run(
    recipe: Recipe, workspace: Workspace, train_deployment: str | None, provenance: Provenance | None = None
) -> Run:
    """Train the run that has the recipe's name, and return it. If it is new, prepare its data and create it first."""
    run = workspace.run(recipe.name)
    if run.exists():
        # It may have to hash the whole corpus, and only warns, so training does not wait for it.
        arguments = (run, resumed_recipe(run, recipe), Workspace(workspace.store))
        threading.Thread(target=warn_of_changed_inputs, args=arguments, daemon=True).start()
    else:
        with using_cache(workspace):
            digest = prepare(recipe, workspace.location)["dataset"]
            dataset = prepared_dataset(recipe, workspace, digest)
            with run.lease.hold():
                if not run.exists():
                    create_run(run, recipe, dataset, workspace, provenance)
    _call_train(run, recipe, workspace, train_deployment)
    return run


def _train_challenger(recipe: Recipe, workspace: Workspace, train_deployment: str | None) -> tuple[Run, RefreshOutcome]:
    """Resume an unfinished refresh, or start one. Return its run, or the champion if there is no new text."""
    run = lineage.unfinished(recipe.name, workspace)
    unreadable_files = {}
    if run is None:
        plan, run = _create_challenger(recipe, workspace)
        unreadable_files = plan.unreadable_files
        if run is None:
            return plan.champion, skipped_outcome(plan)
    try:
        _call_train(run, with_experiment_of(run, recipe), workspace, train_deployment)
    except KilnError:
        attempt = run.last_attempt()
        if attempt is None or (record := attempt.read()).ended != "diverged":
            raise
        # Decline it, or every later refresh would resume it and diverge on the same files.
        record_verdict(run, False, f"it diverged: {record.message}")
    return run, {**outcome_of(run), "unreadable_files": unreadable_files}


def _create_challenger(recipe: Recipe, workspace: Workspace) -> tuple[RefreshPlan, Run | None]:
    """Prepare the new files, setting aside those that cannot be read, and create a run if there is text to learn."""
    while (plan := plan_refresh(recipe, workspace)).new_files:
        try:
            with using_cache(workspace):
                _, dataset = prepare_data(plan.recipe, workspace, selections=plan.selections)
                return plan, create_refresh(plan, dataset, workspace)
        except BadFile as error:
            if error.name not in plan.new_files:
                raise
            set_aside(error, plan, workspace)
    return plan, None


def _call_train(run: Run, recipe: Recipe, workspace: Workspace, deployment: str | None) -> None:
    """Run the `train` flow and wait for it: in this process, or as a flow run of `deployment`."""
    # The terminal gets these messages from `train`.
    with linking_to_mlflow(run, workspace, get_run_logger().info), cancelled_as_stopped():
        if deployment is None or run.is_finished():
            train(recipe, workspace.location)
        else:
            child = submit_training(run, resumed_recipe(run, recipe), workspace, deployment)
            log.info("training as a flow run of %s", deployment)
            wait_for_training(run, child)


def submit_training(run: Run, recipe: Recipe, workspace: Workspace, deployment: str) -> Any:
    """Schedule a flow run of a deployment of `train`, and return it."""
    restore_shards(run, recipe, workspace)  # here, so that no GPU waits for it
    update_benchmarks(run, recipe, workspace)
    run.write_recipe(recipe)
    parameters = {"recipe": f"{run.location}/{run.recipe_file.name}", "workspace": workspace.location, "overrides": []}
    # With this key, a flow run that is restarted after a crash finds its child again.
    idempotency_key = f"{flow_run.id} {run.manifest.uid}"
    return run_deployment(deployment, parameters=parameters, timeout=0, idempotency_key=idempotency_key)


def wait_for_training(run: Run, child: Any) -> None:
    """Wait for the flow run of `submit_training`. Raise unless the run has finished."""
    state = child.state
    # An automation restarts a crashed one, or fails it. One that was restarted by mistake is skipped, and trains on.
    while not state.is_final() or state.is_crashed() or (state.name == "Skipped" and run.lease.holder()):
        time.sleep(3)
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            state = client.read_flow_run(child.id).state
    run.mirror.settle()
    if not run.is_finished() or state.is_failed():
        raise (CancelledRun if state.is_cancelled() else KilnError)(f"training ended as {state.name}: {state.message}")
