"""Warning that a new run is scored on other validation text than the run that it will be compared with."""

import shlex

import numpy as np

from ...recipes.schema import Recipe
from ...storage.damage import skipping_damaged
from ...storage.formats import shards
from ...storage.formats.dataset import Dataset
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from .spec import RunSpec


def _predecessor(recipe: Recipe, workspace: Workspace) -> Run | None:
    """Return the latest other run of the same task that has a source of the same name, and validation text."""
    names = {source.name for source in recipe.data.sources}
    for run in sorted(workspace.runs(), key=lambda run: -run.manifest.created):
        if run.name != recipe.name and not run.manifest.trial and run.manifest.given["task"] == recipe.task:
            with skipping_damaged():
                validation = run.dataset().validation()
                if names & validation.keys() and any(split.tokens for split in validation.values()):
                    return run
    return None


def _validation_hashes(dataset: Dataset, workspace: Workspace) -> list[int]:
    held_out = [shard for split in dataset.validation().values() for shard in split.shards]
    return sorted(np.concatenate([np.empty(0, np.uint64), *shards.hashes(held_out, workspace.store)]).tolist())


def warnings(spec: RunSpec, dataset: Dataset | None) -> list[str]:
    """Return a warning if the validation text differs from the predecessor's. No dataset means that it may."""
    if spec.origin.stage:  # it is expected to have text of its own
        return []
    recipe = spec.recipe
    workspace = spec.workspace
    other = _predecessor(recipe, workspace)
    if other is None or (dataset and dataset.validation() == other.dataset().validation()):
        return []
    try:
        if dataset and _validation_hashes(dataset, workspace) == _validation_hashes(other.dataset(), workspace):
            return []
    except shards.DamagedShard:  # there is nothing left to compare with
        return []
    command = shlex.join(["lmkiln", "compare", other.name, recipe.name])
    way_out = f"use {command}; or give both a source with `split: validation`"
    if dataset:
        change = f"the validation text differs from that of {other.name}, so"
    else:
        change = f"the sources or filters are not those of {other.name}. If that changes the validation text,"
    return [f"{change} the scores of the two runs will not be comparable. To compare them, {way_out}"]
