"""The data stage inside a flow: running it, finding its result, and rebuilding a run's lost shards."""

import logging

from ..errors import InputError
from ..modeling.data.budget import remember_batch_counts
from ..recipes.schema import Recipe
from ..storage import upgrade
from ..storage.formats.dataset import Dataset
from ..storage.lease import LeaseHeld
from ..storage.run.folder import Run
from ..storage.workspace import Workspace
from ..tasks.data import report
from ..tasks.data.ancestry import Ancestry
from ..tasks.data.prepare import Prepared, prepare
from ..tasks.data.sources import SourceSelection
from ..tasks.runs import restore
from ..tasks.runs.spec import RunSpec
from .artifacts import publish
from .task_runner import DataWorkers

log = logging.getLogger(__name__)


def prepare_data(
    recipe: Recipe,
    workspace: Workspace,
    *,
    rebuild: bool = False,
    selections: dict[str, SourceSelection] | None = None,
    ancestry: Ancestry | None = None,
) -> Prepared:
    """Run the data stage's jobs as Prefect tasks, and publish its report.

    `selections` gives, by source, what to use in place of all its files: some of them, or an earlier result.
    """
    with workspace.using_cache(), DataWorkers(recipe.compute, workspace) as workers:
        prepared = prepare(recipe, workspace, workers, rebuild=rebuild, selections=selections, ancestry=ancestry)
        dataset = prepared.built_dataset
        if selections is None:
            remember_batch_counts(recipe, dataset, workspace)
    publish("data", recipe.name, "Data report", report.as_markdown(dataset))
    for sentence in report.sentences(dataset):
        log.info("%s", sentence)
    return prepared


def prepared_dataset(spec: RunSpec, digest: str | None) -> Dataset:
    """Return the dataset that was saved under `digest`; without one, the recipe's, if all of it is cached.

    The digest gives `train` just what `prepare` made, whatever has happened to the files in between.
    """
    if digest is None:
        dataset = prepare(spec.recipe, spec.workspace, None).dataset
    else:
        dataset = spec.workspace.load_dataset(digest)
    if dataset is None:
        raise InputError(f"the data of {spec.run.name} is not prepared: run the `prepare` or the `pipeline` flow")
    return dataset


def restore_shards(run: Run, recipe: Recipe, workspace: Workspace) -> None:
    """Rebuild any of a run's shards that are missing or damaged, as Prefect tasks on the recipe's workers."""
    if restore.may_lack_shards(run):
        with DataWorkers(recipe.compute, workspace) as workers:
            restore.restore_shards(run, workspace, workers)


def update_run(spec: RunSpec) -> None:
    """Give a run what may change between its attempts: the recipe's benchmarks, and its other free sections.

    The caller holds the run's lease.
    """
    if restore.lacks_benchmarks(spec.run, spec.recipe, spec.workspace):
        with DataWorkers(spec.recipe.compute, spec.workspace) as workers:
            restore.update_benchmarks(spec.run, spec.recipe, spec.workspace, workers)
    spec.run.write_recipe(spec.recipe)


def update_idle_run(spec: RunSpec) -> None:
    """Like `update_run`, for a run that another flow will train, or is training already and then keeps as it is."""
    run = spec.run
    if not (
        upgrade.is_outdated(run.store, run.key)
        or run.recipe().model_dump(exclude={"then"}) != spec.recipe.model_dump(exclude={"then"})
        or restore.lacks_benchmarks(run, spec.recipe, spec.workspace)
    ):
        return  # without taking the lease, which a flow run that is queued may need at any moment
    try:
        with run.lease.hold():
            run.upgrade_format()
            update_run(spec)
    except LeaseHeld as error:
        log.warning("%s, so it keeps the recipe that it has", error)
