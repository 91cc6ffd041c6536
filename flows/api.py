"""The flows as plain functions. Each checks what it can, and connects to Prefect only if there is work to do."""

import logging
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError, KilnError
from ..recipes.fields import JsonDict
from ..recipes.schema import Recipe
from ..storage.cache_lock import using_cache
from ..storage.formats.dataset import Dataset
from ..storage.run.folder import Run
from ..storage.workspace import Workspace
from ..tasks.data.prepare import Prepared
from ..tasks.data.sources import check_sources
from ..tasks.data.workers import starting_early
from ..tasks.runs import chain, lineage, status
from ..tasks.runs.fork import create_fork, plan_fork
from ..tasks.runs.init_model import with_inherited
from ..tasks.runs.lineage import format_outcome, record_outcome, recording_failure
from ..tasks.runs.preflight import check_data, check_memory, check_requirements, check_start
from ..tasks.runs.refresh import check_refreshable, plan_refresh, skipped_outcome
from ..tasks.runs.resume import resumed_recipe, warn_of_changed_inputs
from ..tasks.runs.status import describe
from ..tasks.tracking.tracker import catch_up
from .results import ForkResult, PrepareResult, RefreshResult, RunResult, prepare_result, run_result
from .server import connection

if TYPE_CHECKING:  # these import torch
    from ..tasks.studies.forecast import ForecastReport
    from ..tasks.studies.sweep import SweepReport

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
FindPool = Callable[[], str | None]
"""Returns the deployment of `train` for a study's runs, or None to train them here. It is called after the checks."""


def _dry_run(recipe: Recipe, workspace: Workspace) -> Prepared:
    """Check the data, and find what is cached. The files' hashes are kept for the flow."""
    dry_run = check_data(recipe, workspace)
    workspace.stat_cache.save()
    return dry_run


def prepare(
    recipe: PathLike | Recipe | JsonDict,
    workspace: PathLike | None = None,
    overrides: Sequence[str] = (),
    *,
    rebuild: bool = False,
) -> PrepareResult:
    """Run the data stage alone. Return what `lmkiln prepare --json` prints."""
    recipe = Recipe.given(recipe, overrides)
    ws = Workspace(workspace)
    check_requirements(recipe, ws)
    dry_run = _dry_run(with_inherited(recipe, ws), ws)
    if dry_run.dataset and not rebuild and not connection.server_is_up(ws):
        log.info("all of it is cached")
        return prepare_result(dry_run.stages, dry_run.dataset, recipe.task, ws)
    with starting_early(recipe.compute, sum(dry_run.input_bytes.values())):
        result: PrepareResult = _call_flow("prepare", recipe, ws, rebuild=rebuild)
    return result


def run(
    recipe: PathLike | Recipe | JsonDict, workspace: PathLike | None = None, overrides: Sequence[str] = ()
) -> RunResult:
    """Prepare, train, export and register, or resume doing so. Return what `lmkiln run --json` prints."""
    return _run_pipeline(Recipe.given(recipe, overrides), Workspace(workspace))


def _run_pipeline(recipe: Recipe, workspace: Workspace) -> RunResult:
    """Check every stage, then call the `pipeline` flow, unless all have finished already."""
    stages = recipe.stages()
    runs = [workspace.run(stage.name) for stage in stages]
    _check_run(recipe, workspace)
    _check_later_stages(recipe, workspace)
    if all(run.is_finished() for run in runs):
        log.info("%s has finished; there is nothing to do", runs[-1].name)
        lineage.upload_unsent(runs)
        catch_up(runs, workspace)
        for run, stage in zip(runs, stages, strict=True):
            warn_of_changed_inputs(run, resumed_recipe(run, stage), workspace)
            if failure := status.tracking_record(run).get("failure"):
                raise KilnError(failure)
        _ = runs[-1].fetch_export()  # which fetches it, since its path is in the result
        return run_result(runs)
    try:
        result: RunResult = _call_flow("pipeline", recipe, workspace)
    except connection.ServerError:
        if not all(run.is_finished() for run in runs):
            raise
        log.warning("the Prefect server stopped answering, and its record of this run is not complete")
        return run_result(runs)
    return result


def _check_run(recipe: Recipe, workspace: Workspace, stand_in: Recipe | None = None) -> None:
    """Refuse a run that could not start or resume. A `stand_in` is for a stage that has no starting model yet."""
    run = workspace.run(recipe.name)
    check_requirements(recipe, workspace)
    if run.exists():
        completed = resumed_recipe(run, recipe)
        if run.is_finished():
            if new := {benchmark.name for benchmark in recipe.eval.benchmarks} - run.benchmarks().keys():
                log.warning("it was not scored on %s; `lmkiln eval --benchmark` does that", ", ".join(sorted(new)))
            return
        run.lease.require_free()
        base_dir: Path | None = run.fetch_init_model()
        vocab_size = completed.model.vocab_size
    else:
        completed, base_dir, vocab_size = _check_new(stand_in or recipe, workspace)
    if not recipe.compute.slurm:  # whose nodes are not this machine
        check_memory(completed, base_dir, vocab_size)


def _check_later_stages(recipe: Recipe, workspace: Workspace, first_run: Run | None = None) -> bool:
    """Refuse any stage of `then` that could not run. Return whether all have finished."""
    stages = list(chain.later_stages(recipe, workspace, first_run))
    for stage in stages:
        stage.require_current()
        compute = stage.recipe.compute
        if compute.nodes > 1 and not compute.slurm and not stage.run.is_finished():
            log.warning(
                "each stage is joined by its own name: the other nodes need `lmkiln join %s` too", stage.run.name
            )
        try:
            _check_run(stage.recipe, workspace, stage.stand_in)
        except InputError as error:
            raise InputError(f"then.{stage.provenance.stage}: {error}") from None
    return all(stage.run.is_finished() for stage in stages)


def refresh(
    recipe: PathLike | Recipe, workspace: PathLike | None = None, overrides: Sequence[str] = ()
) -> RefreshResult:
    """Continue training the champion (the best model so far) on new files. With none, no server is started."""
    recipe = Recipe.given(recipe, overrides)
    ws = Workspace(workspace)
    check_requirements(recipe, ws)
    check_refreshable(recipe)
    with recording_failure(recipe.name, ws):
        plan = None
        lineage.upload_unsent(ws.runs_of(recipe.name))
        if ws.champion(recipe.name) is None:
            check_sources(recipe, ws)
        elif lineage.unfinished(recipe.name, ws) is None:
            plan = plan_refresh(recipe, ws)
    has_all_stages = _check_later_stages(recipe, ws, ws.champion(recipe.name))
    if plan and not plan.new_files and has_all_stages:
        later = [stage.run for stage in chain.later_stages(recipe, ws, plan.champion)]
        lineage.upload_unsent(later)
        catch_up([*ws.runs_of(recipe.name), *later], ws)
        outcome = skipped_outcome(plan)
        record_outcome(recipe.name, ws, "skipped", format_outcome(outcome))
        return {**describe(plan.champion), "refresh": outcome, "then": [describe(run) for run in later]}
    result: RefreshResult = _call_flow("refresh", recipe, ws)
    return result


def fork(
    parent: str,
    name: str,
    workspace: PathLike | None,
    *,
    step: int | None,
    overrides: Sequence[str],
    skip: tuple[int, int] | None,
) -> ForkResult:
    """Create a run that branches from a checkpoint of `parent`. A server is started only to prepare new sources."""
    ws = Workspace(workspace)
    plan = plan_fork(ws.existing_run(parent), name, step, overrides, skip)
    dataset = None
    with using_cache(ws):
        if plan.new_sources:
            dataset = Dataset(**_call_flow("prepare_fork", plan.data_recipe(), ws, parent=parent))
        run = create_fork(plan, dataset, ws)
    return {**describe(run), "recipe": str(run.recipe_file)}


def sweep(
    recipe: Recipe, workspace: Workspace, over: Sequence[str], seeds: int, output: str, find_pool: FindPool
) -> "SweepReport":
    """Check every setting, and then call the `sweep` flow. `output` names the file of the best recipe."""
    from ..tasks.studies.sweep import best_recipe_file, grid

    settings = grid(recipe, over, seeds)
    output_file = best_recipe_file(recipe, output)
    for setting in settings:
        check_requirements(setting.recipe, workspace)
        _check_new(setting.recipe, workspace)
    options = {"over": list(over), "seeds": seeds, "output": str(output_file), "train_deployment": find_pool()}
    result: SweepReport = _call_flow("sweep", recipe, workspace, module="studies", **options)
    return result


def forecast(recipe: Recipe, workspace: Workspace, share: float, find_pool: FindPool) -> "ForecastReport":
    """Check the recipe, and then call the `forecast` flow."""
    from ..tasks.studies.ladder import check_forecastable

    check_forecastable(recipe)
    check_requirements(recipe, workspace)
    _check_new(recipe, workspace)
    options = {"share": share, "train_deployment": find_pool()}
    result: ForecastReport = _call_flow("forecast", recipe, workspace, module="studies", **options)
    return result


def _check_new(recipe: Recipe, workspace: Workspace) -> tuple[Recipe, Path | None, int | None]:
    """Refuse a new run whose starting model or files are lacking.

    Return its recipe with what it inherits, that model's folder, and the vocabulary's size if it is known yet.
    """
    completed = with_inherited(recipe, workspace)
    base_dir = check_start(completed, workspace)
    return completed, base_dir, _dry_run(completed, workspace).vocab_size


def _call_flow(name: str, recipe: Recipe, workspace: Workspace, module: str = "pipeline", **parameters: object) -> Any:
    """Connect to Prefect, and return the result of the flow of that name in a module of this package."""
    workspace.store.check_writable()
    with connection.connected(workspace):
        flows = import_module(f".{module}", __package__)  # only now: Prefect reads its settings when it is imported
        from .deployed import cancelled_as_stopped

        with cancelled_as_stopped():
            return getattr(flows, name)(recipe, workspace.location, **parameters)
