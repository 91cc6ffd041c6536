"""The flows as plain functions. Each checks the recipe, and connects to Prefect only if there is work to do."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from ..errors import KilnError
from ..recipes.fields import JsonDict
from ..recipes.schema import Recipe
from ..storage.formats.dataset import Dataset
from ..storage.run.folder import Run
from ..storage.workspace import Workspace
from ..tasks.data.prepare import prepare_result
from ..tasks.refresh import night
from ..tasks.runs.check import Part, check, check_stages
from ..tasks.runs.damaged_export import discard_damaged_exports
from ..tasks.runs.fork import ForkPlan, create_fork
from ..tasks.runs.lineage import WorkIsDue
from ..tasks.runs.resume import warn_of_changed_inputs
from ..tasks.runs.spec import RunSpec, load_recipe, resolve, resolve_new, store_later_stages
from ..tasks.runs.status import RefreshResult, RunResult
from ..tasks.tracking.tracker import catch_up
from ..tasks.tracking_record import TrackingRecord
from .server import connection

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def prepare(
    recipe: PathLike | Recipe | JsonDict,
    workspace: PathLike | None = None,
    overrides: Sequence[str] = (),
    *,
    rebuild: bool = False,
) -> JsonDict:
    """Run the data stage alone. Return what `lmkiln prepare --json` prints."""
    ws = Workspace(workspace)
    spec = resolve_new(load_recipe(recipe, overrides, ws), ws)
    dry_run = check(spec, Part.PREPARING).dry_run
    if dry_run and dry_run.dataset and not rebuild and not connection.server_is_up(ws):
        log.info("all of it is cached")
        return prepare_result(dry_run.stages, dry_run.dataset, spec.recipe.task, ws).model_dump(mode="json")
    return call_flow("pipeline.prepare", spec, ws, rebuild=rebuild)


def run(
    recipe: PathLike | Recipe | JsonDict, workspace: PathLike | None = None, overrides: Sequence[str] = ()
) -> JsonDict:
    """Prepare, train, export and register, or resume doing so. Return what `lmkiln run --json` prints.

    A model's name stands for all of its work: its later stages, and any run that a refresh has left unfinished.
    """
    ws = Workspace(workspace)
    given = load_recipe(recipe, overrides, ws)
    discard_damaged_exports(given, ws)
    spec = resolve(given, ws)
    stages = check_stages(spec)
    family = ws.family(spec.run.name) if recipe == spec.run.name else []
    left_by_refresh = [own for own in family if own.manifest.generation > 1 and not own.has_ended()]
    if not left_by_refresh:
        return _run_stages(stages)
    if not all(stage.run.has_ended() for stage in stages):
        _run_stages(stages)
    return [run(unfinished.name, workspace) for unfinished in left_by_refresh][-1]


def _run_stages(stages: list[RunSpec]) -> JsonDict:
    """Train those of a recipe's checked stages that have work left."""
    ws = stages[0].workspace
    runs = [stage.run for stage in stages]
    if unfinished := [run for run in runs if not run.has_ended()]:
        unfinished[0].lease.require_free()  # the flow would find that too, but only once a server has started
        try:
            return call_flow("pipeline.pipeline", stages[0], ws)
        except connection.ServerError:
            if not all(run.has_ended() for run in runs):
                raise
            log.warning("the Prefect server stopped answering, and its record of this run is not complete")
    else:
        log.info("%s has finished; there is nothing to do", runs[-1].name)
        if runs[0].later_stages.find_damage():
            with ws.flow_lease(runs[0].name).hold():
                store_later_stages(stages[0])
        ws.make_exports_durable(runs)
        catch_up(runs, ws)
        for stage in stages:
            warn_of_changed_inputs(stage.run, stage.recipe)
            if failure := TrackingRecord.read(stage.run).failure:
                raise KilnError(failure)
        runs[-1].fetch_export()  # the result has its path
    return RunResult.of(runs).model_dump(mode="json")


def refresh(recipe: Recipe, workspace: Workspace, *, retry: bool = False) -> JsonDict:
    """Train on the new files, and promote what is better. While nothing is to be prepared, no server is started."""
    with suppress(WorkIsDue), workspace.flow_lease(recipe.name).hold():
        spec = night.check_refresh(recipe, workspace)
        if retry:
            night.retry_files(recipe, workspace)
        workspace.make_exports_durable(workspace.family(recipe.name))
        results = list(night.refresh_stages(recipe, night.Work(workspace)))
        catch_up(workspace.family(recipe.name), workspace)
        return RefreshResult.of(results).model_dump(mode="json")
    return call_flow("pipeline.refresh", spec, workspace)


def fork(plan: ForkPlan, workspace: Workspace) -> Run:
    """Create a run that branches from a checkpoint of another. A server is started only to prepare new sources."""
    dataset = None
    with workspace.using_cache():
        if plan.new_sources:
            record = call_flow("pipeline.prepare_fork", plan.data_recipe(), workspace, parent=plan.parent.name)
            dataset = Dataset(**record)
        return create_fork(plan, dataset, workspace)


def call_flow(name: str, recipe: Recipe | RunSpec, workspace: Workspace, **parameters: Any) -> JsonDict:
    """Connect to Prefect, and return the result of a flow. `name` is `MODULE.FLOW`, in this package."""
    module, _, flow = name.partition(".")
    workspace.store.check_writable()
    with connection.connected(workspace):
        flows = import_module(f".{module}", __package__)  # only now: Prefect reads its settings when it is imported
        from .deployed import cancelled_as_stopped

        with cancelled_as_stopped():
            result: JsonDict = getattr(flows, flow)(recipe, workspace.location, **parameters)
            return result
