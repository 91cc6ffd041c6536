"""The flows. Each takes a recipe, a workspace and `key=value` overrides, and returns what `--json` prints."""

import logging
import re
from typing import Any

from prefect import flow
from prefect.artifacts import create_markdown_artifact

from ..errors import InputError
from ..recipes.schema import Recipe
from ..storage import files
from ..storage.dataset import Dataset
from ..storage.workspace import Workspace
from ..tasks import pinning, status
from ..tasks.data import prepare as data
from ..tasks.data import report
from .log import logging_to_prefect
from .training import train_to_the_end
from .workers import Workers

log = logging.getLogger(__name__)


def _prepare(recipe: Recipe, home: Workspace, rebuild: bool, pinned: Dataset | None = None) -> data.Prepared:
    with Workers(recipe.compute) as workers:
        prepared = data.prepare(recipe, home, workers.execute, rebuild=rebuild, workers=workers.count, pinned=pinned)
    assert prepared.dataset is not None
    key = re.sub(r"[^a-z0-9]+", "-", f"data-{recipe.name.lower()}")
    create_markdown_artifact(report.as_markdown(prepared.dataset), key, "Data report")
    for name, source in prepared.dataset.sources.items():
        log.info(report.sentence(name, source))
    return prepared


@flow(name="prepare", persist_result=False)
def prepare(
    recipe: str | Recipe, workspace: str | None = None, overrides: list[str] | None = None, rebuild: bool = False
) -> dict[str, Any]:
    """Turn the sources into shards, redoing only what has changed."""
    home = Workspace(workspace)
    with logging_to_prefect():
        prepared = _prepare(Recipe.given(recipe, overrides), home, rebuild)
    assert prepared.dataset is not None
    # By content, so that `train` gets just this dataset, whatever happens to the files meanwhile.
    record = home.cache / "datasets" / f"{files.digest(prepared.dataset.model_dump())[:12]}.json"
    record.parent.mkdir(exist_ok=True)
    files.write_json(record, prepared.dataset.model_dump())
    return {"stages": prepared.stages, "dataset": record.stem, **report.as_json(prepared.dataset, home.root)}


def _prepared_dataset(recipe: Recipe, home: Workspace, key: str | None) -> Dataset:
    if key is not None:
        return Dataset.model_validate_json((home.cache / "datasets" / f"{files.slug(key)}.json").read_bytes())
    dataset = data.prepare(recipe, home, None).dataset
    if dataset is None:
        raise InputError(f"the data of {recipe.name} is not prepared: run the `prepare` or the `pipeline` flow")
    return dataset


@flow(name="train", persist_result=False)
def train(
    recipe: str | Recipe, workspace: str | None = None, overrides: list[str] | None = None, dataset: str | None = None
) -> dict[str, Any]:
    """Train on prepared data, or resume; then export and register."""
    settings, home = Recipe.given(recipe, overrides), Workspace(workspace)
    run = home.run(settings.name)
    with logging_to_prefect(), run.lease.hold():
        if not run.exists():
            pinning.create(run, settings, _prepared_dataset(settings, home, dataset), home)
        settings = pinning.resumed(run, settings)
        if not run.is_finished():
            _restore_data(settings, home, run.dataset())
            run.write_recipe(settings)
        train_to_the_end(run, settings, home)
    return status.describe(run)


def _restore_data(recipe: Recipe, home: Workspace, pinned: Dataset) -> None:
    if not pinning.data_is_whole(pinned, home):
        log.warning("some of the run's shards are missing or damaged; making them again")
        _prepare(recipe, home, False, pinned)
        if not pinning.data_is_whole(pinned, home):
            raise InputError(
                f"the shards of {recipe.name} are gone, and its files have changed. Restore them, or use a new name"
            )


@flow(name="pipeline", persist_result=False)
def pipeline(recipe: str | Recipe, workspace: str | None = None, overrides: list[str] | None = None) -> dict[str, Any]:
    """From text to a registered model. A run that exists keeps to the data that it started with."""
    settings, home = Recipe.given(recipe, overrides), Workspace(workspace)
    run, dataset = home.run(settings.name), None
    if run.exists():
        with logging_to_prefect():
            pinning.tell_of_changed_inputs(run, pinning.resumed(run, settings), home)
    else:
        dataset = prepare(settings, str(home.root))["dataset"]
    return train(settings, str(home.root), dataset=dataset)
