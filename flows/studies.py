"""The flows of the studies, `sweep` and `forecast`. Each prepares its data once, and trains many small runs."""

from ..recipes.fields import JsonDict
from ..storage.formats.dataset import Dataset
from ..storage.workspace import Workspace
from ..tasks.data.prepare import prepare
from ..tasks.runs.spec import RunSpec, resolve_new
from ..tasks.studies.forecast import Forecast
from ..tasks.studies.sweep import Sweep
from ..tasks.studies.trials import TrialRun
from ..tasks.tracking.studies import send_study
from ..tasks.tracking.tracker import Tracker
from . import pipeline
from .artifacts import name_flow_run
from .data_tasks import prepare_data
from .side_by_side import train_all


def _dataset(spec: RunSpec) -> Dataset:
    """Return a recipe's data, preparing whatever the cache lacks."""
    return prepare(spec.recipe, spec.workspace, None).dataset or prepare_data(spec.recipe, spec.workspace).built_dataset


@pipeline.recipe_flow
def sweep(
    recipe: pipeline.LoadedRecipe,
    workspace: str,
    over: list[str],
    seeds: int,
    output: str,
    train_deployment: str | None = None,
) -> JsonDict:
    """Train a run for each setting and seed, and rank the settings on text that none of them trained on."""
    ws = Workspace(workspace)
    planned = Sweep(recipe, over, seeds, ws)
    name_flow_run(recipe.name)

    def create_trials() -> list[TrialRun]:
        with ws.using_cache():
            datasets = [planned.fork.dataset() if planned.fork else _dataset(spec) for spec in planned.specs]
            return planned.create_trials(datasets)

    with ws.flow_lease(planned.study.name).hold():
        report = planned.conclude(train_all(create_trials, planned.study, ws, train_deployment), output)
        report.mlflow_run_id = send_study(planned.study, ws)
    return report.model_dump(mode="json")


@pipeline.recipe_flow
def forecast(
    recipe: pipeline.LoadedRecipe, workspace: str, share: float, train_deployment: str | None = None
) -> JsonDict:
    """Train a ladder of small runs, fit a scaling law to them, and predict the recipe's bits per byte."""
    ws = Workspace(workspace)
    name_flow_run(recipe.name)
    with ws.using_cache():
        planned = Forecast(recipe, _dataset(resolve_new(recipe, ws)), share, ws)

    def create_trials() -> list[TrialRun]:
        with ws.using_cache():
            _dataset(resolve_new(recipe, ws))  # no run has needed it so far, so `gc` may have taken it
            return planned.create_trials()

    with ws.flow_lease(planned.study.name).hold():
        report = planned.conclude(train_all(create_trials, planned.study, ws, train_deployment))
        report.mlflow_run_id = send_study(planned.study, ws)
        if (real_run := ws.run(recipe.name)).exists() and real_run.is_finished():
            Tracker(real_run, ws).try_to_send()
    return report.model_dump(mode="json")
