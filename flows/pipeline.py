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
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, ParamSpec

import httpx
from prefect import Flow, get_client, get_run_logger
from prefect.deployments import run_deployment
from prefect.exceptions import Abort, CancelledRun
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed
from pydantic import GetPydanticSchema, WithJsonSchema
from pydantic_core.core_schema import no_info_plain_validator_function

from ..errors import KilnError, Stopped
from ..recipes.fields import JsonDict
from ..recipes.schema import Recipe
from ..storage.lease import LeaseHeld, LeaseLost
from ..storage.run.folder import Run
from ..storage.timing import TIMING
from ..storage.workspace import Workspace
from ..tasks.data import report
from ..tasks.data.ancestry import Ancestry
from ..tasks.data.prepare import Prepared, prepare_result
from ..tasks.data.sources import SourceSelection
from ..tasks.refresh import night, retention
from ..tasks.runs import lineage
from ..tasks.runs.check import Part, check, check_stages
from ..tasks.runs.create import create_run
from ..tasks.runs.damaged_export import discard_damaged_exports
from ..tasks.runs.resume import require_intact, warn_of_changed_inputs
from ..tasks.runs.spec import RunSpec, later_stages, resolve, resolve_new, resolve_stored, store_later_stages
from ..tasks.runs.status import RefreshResult, RunResult, describe
from ..tasks.tracking.tracker import catch_up
from . import events
from .artifacts import linking_to_mlflow, logging_to_prefect, name_flow_run, publish
from .data_tasks import prepare_data, prepared_dataset, restore_shards, update_idle_run, update_run
from .deployed import cancelled_as_stopped, deployed_flow_run, flow_guard, raise_if_stopped
from .stored_recipe import given_recipe
from .train_tasks import train_and_register

log = logging.getLogger(__name__)

P = ParamSpec("P")


def _validated(recipe: object) -> Recipe | RunSpec:
    return recipe if isinstance(recipe, RunSpec) else Recipe.model_validate(recipe)


# On import, Prefect makes a JSON schema of each flow's parameters. With all keys of a recipe that would take a second.
_OPAQUE = GetPydanticSchema(lambda *_: no_info_plain_validator_function(_validated))
LoadedRecipe = Annotated[Recipe, _OPAQUE, WithJsonSchema({"type": "object"})]
RecipeOrSpec = str | Annotated[Recipe | RunSpec, _OPAQUE, WithJsonSchema({"type": "object"})]
"""A recipe or its path, which the flow resolves and checks; or the spec of a caller that has done both."""


class _RecipeFlow(Flow[..., Any]):
    """A flow whose runs store only the name of a Recipe. The server refuses parameters over half a megabyte."""

    def serialize_parameters(self, parameters: JsonDict) -> JsonDict:
        recipe = parameters["recipe"]
        recipe = recipe.given if isinstance(recipe, RunSpec) else recipe
        return super().serialize_parameters(parameters | {"recipe": getattr(recipe, "name", recipe)})


def recipe_flow(body: Callable[P, object]) -> Any:
    """Make a Prefect flow of a function, with lmkiln's log in the flow run's.

    A flow run that is stopped ends as Cancelled, and its caller gets a CancelledRun. Under a worker, one that finds
    another process holding its lease ends as Skipped.
    """

    @functools.wraps(body)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> object:
        # Signs of life let a silent flow run be restarted early, which helps only if its lease passes on as quickly.
        location = inspect.signature(body).bind(*args, **kwargs).arguments.get("workspace")
        shows_life = Workspace(location).store.takes_over_quickly
        try:
            with logging_to_prefect(), events.showing_life() if shows_life else nullcontext():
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


def _given(
    recipe: str | Recipe | RunSpec, workspace: str | None, overrides: list[str] | None
) -> tuple[Recipe, Workspace]:
    """Return the recipe as it was written, and the workspace, that a flow's parameters stand for."""
    if isinstance(recipe, RunSpec):
        return recipe.given, recipe.workspace
    ws = Workspace(workspace)
    return given_recipe(recipe, overrides or (), ws), ws


@recipe_flow
def prepare(
    recipe: RecipeOrSpec, workspace: str | None = None, overrides: list[str] | None = None, rebuild: bool = False
) -> JsonDict:
    """Turn the sources into shards, redoing only what has changed."""
    given, ws = _given(recipe, workspace, overrides)
    with flow_guard(given, ws, exclusive=False):
        spec = recipe if isinstance(recipe, RunSpec) else check(resolve_new(given, ws), Part.PREPARING).spec
        prepared = prepare_data(spec.recipe, ws, rebuild=rebuild)
    return prepare_result(prepared.stages, prepared.built_dataset, given.task, ws).model_dump(mode="json")


@recipe_flow
def train(
    recipe: RecipeOrSpec, workspace: str | None = None, overrides: list[str] | None = None, dataset: str | None = None
) -> JsonDict:
    """Train on prepared data, or resume; then export and register."""
    given, ws = _given(recipe, workspace, overrides)
    if deployed_flow_run():  # one that was restarted by mistake is skipped, and must not count as a restart
        ws.run(given.name).lease.require_free()
    with flow_guard(given, ws, exclusive=False):
        spec = recipe if isinstance(recipe, RunSpec) else check(resolve(given, ws), Part.START | Part.TRAINING).spec
        if spec.is_new:
            with ws.using_cache():
                spec = resolve_stored(create_run(spec, prepared_dataset(spec, dataset)), given)
        with spec.run.lease.hold():
            require_intact(spec.run)
            if not spec.run.has_ended():
                update_run(spec)
            train_and_register(spec)
        retention.thin_checkpoints(spec.run)
    return describe(spec.run).model_dump(mode="json")


@recipe_flow
def pipeline(
    recipe: RecipeOrSpec,
    workspace: str | None = None,
    overrides: list[str] | None = None,
    train_deployment: str | None = None,
) -> JsonDict:
    """Prepare, train, export and register, stage by stage. A run that exists keeps to the data that it started with."""
    parts = Part.NEW_RUN if train_deployment else Part.ALL
    given, ws = _given(recipe, workspace, overrides)
    with flow_guard(given, ws, exclusive=True):
        if not isinstance(recipe, RunSpec):
            discard_damaged_exports(given, ws)
        spec = recipe if isinstance(recipe, RunSpec) else check_stages(resolve(given, ws), parts)[0]
        store_later_stages(spec)
        runs = [_train_run(stage, train_deployment) for stage in chain([spec], later_stages(spec))]
        if verdict := lineage.Verdict.read(spec.run):  # this has finished what a refresh began
            lineage.record_outcome(spec.run.model_name, ws, night.outcome_of(spec.run, verdict, spec.recipe))
        return RunResult.of(runs).model_dump(mode="json")


@recipe_flow
def refresh(
    recipe: RecipeOrSpec,
    workspace: str | None = None,
    overrides: list[str] | None = None,
    train_deployment: str | None = None,
) -> JsonDict:
    """Train a challenger once enough new text has come, and promote it if it beats the champion; stage by stage.

    While there is no champion, this does what `pipeline` does.
    """
    parts = Part.NEW_RUN if train_deployment else Part.ALL
    given, ws = _given(recipe, workspace, overrides)
    results = []
    with flow_guard(given, ws, exclusive=True):
        if not isinstance(recipe, RunSpec):
            night.check_refresh(given, ws, parts)
        with lineage.recording_failure(given.name, ws):
            ws.make_exports_durable(ws.family(given.name))
        catch_up(ws.family(given.name), ws)
        for run, outcome in night.refresh_stages(given, _FlowWork(ws, parts, train_deployment)):
            get_run_logger().info("%s", f"{run.model_name}: {outcome}" if given.then else outcome)
            publish("refresh", run.model_name, "Refresh", report.escape_markdown(str(outcome)))
            events.announce_refresh(run.name, outcome)
            results.append((run, outcome))
        catch_up(ws.family(given.name), ws)  # a run that was declined without its judge has not been sent
    return RefreshResult.of(results).model_dump(mode="json")


@recipe_flow
def prepare_fork(recipe: LoadedRecipe, workspace: str, parent: str) -> JsonDict:
    """Prepare a fork's new sources beside its parent's, and return the dataset's record."""
    ws = Workspace(workspace)
    name_flow_run(recipe.name)
    sources = ws.run(parent).dataset().sources
    return prepare_data(
        recipe, ws, selections=dict(sources), ancestry=Ancestry.pinned_by(ws.run(parent))
    ).built_dataset.model_dump()


def _train_run(spec: RunSpec, train_deployment: str | None) -> Run:
    """Train the spec's run, and return it. If it is new, prepare its data and create it first."""
    if spec.problem:  # a later stage is resolved only now, so no check has seen this
        raise spec.problem
    if spec.origin.stage:
        log.info("stage %s: %s", spec.origin.stage, spec.run.name)
    if spec.is_new:
        with spec.workspace.using_cache():
            dataset = prepared_dataset(spec, prepare(spec, spec.workspace.location)["dataset"])
            spec = resolve_stored(create_run(spec, dataset), spec.given)
    elif not spec.run.manifest.champion:
        # It may have to hash the whole corpus, and only warns, so training does not wait for it.
        threading.Thread(target=warn_of_changed_inputs, args=(spec.run, spec.recipe), daemon=True).start()
    _call_train(spec, train_deployment)
    return spec.run


@dataclass(frozen=True)
class _FlowWork(night.Work):
    """Does a refresh's work as Prefect tasks and subflows."""

    parts: Part
    train_deployment: str | None

    def prepare(self, recipe: Recipe, selections: dict[str, SourceSelection], ancestry: Ancestry) -> Prepared:
        return prepare_data(recipe, self.workspace, selections=selections, ancestry=ancestry)

    def check(self, spec: RunSpec) -> None:
        check(spec, self.parts & ~Part.DATA if spec.origin.champion else self.parts)  # a refresh has read its files

    def train(self, spec: RunSpec) -> None:
        _train_run(spec, self.train_deployment)


def _call_train(spec: RunSpec, deployment: str | None) -> None:
    """Run the `train` flow and wait for it: in this process, or as a flow run of `deployment`."""
    raise_if_stopped()
    # The terminal gets these messages from `train`.
    with linking_to_mlflow(spec.run, spec.workspace, get_run_logger().info), cancelled_as_stopped():
        if deployment is None or spec.run.has_ended():
            train(spec, spec.workspace.location)
        else:
            child = submit_training(spec, deployment)
            log.info("training as a flow run of %s", deployment)
            wait_for_training(spec.run, child)


def submit_training(spec: RunSpec, deployment: str) -> Any:
    """Schedule a flow run of a deployment of `train`, and return it."""
    run = spec.run
    restore_shards(run, spec.recipe, spec.workspace)  # here, so that no GPU waits for it
    update_idle_run(spec)
    parameters = {"recipe": f"{run.location}/recipe.yaml", "workspace": spec.workspace.location, "overrides": []}
    # With this key, a flow run that is restarted after a crash finds its child again.
    idempotency_key = f"{flow_run.id} {run.manifest.uid}"
    return run_deployment(deployment, parameters=parameters, timeout=0, idempotency_key=idempotency_key)


def wait_for_training(run: Run, child: Any) -> None:
    """Wait for the flow run of `submit_training`. Raise unless the run has ended."""
    state = child.state
    # An automation restarts a crashed one, or fails it. One that was restarted by mistake is skipped, and trains on.
    while not state.is_final() or state.is_crashed() or (state.name == "Skipped" and run.lease.holder()):
        time.sleep(TIMING.server_poll)
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            state = client.read_flow_run(child.id).state
    run.store.exchange_records(run.key)
    if not run.has_ended() or state.is_failed():
        raise (CancelledRun if state.is_cancelled() else KilnError)(f"training ended as {state.name}: {state.message}")
