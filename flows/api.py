"""The flows as plain functions. Each checks the recipe, and connects to Prefect only if there is work to do."""

import logging
import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from ..errors import KilnError
from ..recipes.fields import JsonDict
from ..recipes.schema import Recipe
from ..storage.formats.dataset import Dataset
from ..storage.run.folder import Run
from ..storage.workspace import Workspace
from ..tasks.data.prepare import prepare_result
from ..tasks.runs import lineage
from ..tasks.runs.check import Part, check, check_stages
from ..tasks.runs.fork import ForkPlan, create_fork
from ..tasks.runs.refresh import plan_refresh, resolve_and_check_refresh
from ..tasks.runs.resume import warn_of_changed_inputs
from ..tasks.runs.spec import RunSpec, later_stages, load_recipe, resolve, resolve_new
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
    """Prepare, train, export and register, or resume doing so. Return what `lmkiln run --json` prints."""
    ws = Workspace(workspace)
    spec = resolve(load_recipe(recipe, overrides, ws), ws)
    stages = check_stages(spec)
    runs = [stage.run for stage in stages]
    if unfinished := [run for run in runs if not run.is_finished()]:
        unfinished[0].lease.require_free()  # the flow would find that too, but only once a server has started
        try:
            return call_flow("pipeline.pipeline", spec, ws)
        except connection.ServerError:
            if not all(run.is_finished() for run in runs):
                raise
            log.warning("the Prefect server stopped answering, and its record of this run is not complete")
    else:
        log.info("%s has finished; there is nothing to do", runs[-1].name)
        _catch_up(runs, ws)
        for stage in stages:
            warn_of_changed_inputs(stage.run, stage.recipe)
            if failure := TrackingRecord.read(stage.run).failure:
                raise KilnError(failure)
        runs[-1].fetch_export()  # the result has its path
    return RunResult.of(runs).model_dump(mode="json")


def refresh(recipe: Recipe, workspace: Workspace) -> JsonDict:
    """Continue training the champion (the best model so far) on new files. With none, no server is started."""
    spec = resolve_and_check_refresh(recipe, workspace)
    with lineage.recording_failure(recipe.name, workspace):
        workspace.make_exports_durable(workspace.runs_of(recipe.name))
        is_idle = workspace.champion(recipe.name) and not lineage.unfinished(recipe.name, workspace)
        plan = plan_refresh(recipe, workspace) if is_idle else None
    if plan and not plan.new_files:
        later = [stage.run for stage in later_stages(spec, plan.champion)]
        if all(run.is_finished() for run in later):
            _catch_up([*workspace.runs_of(recipe.name), *later], workspace)
            lineage.record_outcome(recipe.name, workspace, "skipped", str(plan.skipped()))
            return RefreshResult.of(plan.champion, plan.skipped(), later).model_dump(mode="json")
    return call_flow("pipeline.refresh", spec, workspace)


def fork(plan: ForkPlan, workspace: Workspace) -> Run:
    """Create a run that branches from a checkpoint of another. A server is started only to prepare new sources."""
    dataset = None
    with workspace.using_cache():
        if plan.new_sources:
            record = call_flow("pipeline.prepare_fork", plan.data_recipe(), workspace, parent=plan.parent.name)
            dataset = Dataset(**record)
        return create_fork(plan, dataset, workspace)


def _catch_up(runs: list[Run], workspace: Workspace) -> None:
    """Send the bucket and MLflow what they lack of finished runs."""
    workspace.make_exports_durable(runs)
    catch_up(runs, workspace)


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
