"""`lmkiln eval`: a trained model's metrics, on its run's validation split or on the user's files."""

import logging
import tempfile
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from ...errors import InputError
from ...modeling.inference import TrainedModel
from ...recipes.schema import Recipe
from ...recipes.tasks import TASKS
from ...recipes.training import EvalConfig
from ...storage.bucket.shards import remote_hashes
from ...storage.bucket.store import BucketStore
from ...storage.formats import shards
from ...storage.formats.dataset import Dataset
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..data.detect import detect
from ..data.prepare import prepare
from ..runs.restore import restore_shards

log = logging.getLogger(__name__)


class Overlap(TypedDict):
    """How much of the scored text the model was trained on. A long document counts as its chunks."""

    documents: int
    of: int
    files: list[str]
    """The scored files that are, byte for byte, among the run's inputs."""


class ScoreReport(TypedDict):
    """The `val/` metrics of a run's weights at `step`, or of the average of the steps in `averaged`."""

    name: str
    step: int
    averaged: list[int] | None
    metrics: dict[str, float]
    overlap: Overlap | None
    """For given files, if the model's run is in the workspace."""


def score(model: TrainedModel, workspace: Workspace, paths: Sequence[str], max_tokens: int | None) -> ScoreReport:
    """Evaluate the model on the files in `paths`, or if there are none, on its run's validation split."""
    weights = model.metadata.run
    run = next((run for run in workspace.runs() if run.manifest.uid == weights.uid), None)
    if paths:
        metrics, overlap = _score_files(model, paths, max_tokens, run)
    else:
        metrics = _score_validation(model, run, workspace, max_tokens)
        overlap = None
    return {
        "name": weights.name,
        "step": weights.step,
        "averaged": weights.averaged,
        "metrics": metrics,
        "overlap": overlap,
    }


def _find_overlap(run: Run, scored: Dataset, workspace: Workspace) -> Overlap:
    """Count the scored documents, which are in `workspace`, that the run trained on. Warn if there are any."""
    sources = run.dataset().sources.values()
    hashes = np.concatenate(list(shards.hashes(scored.shards(), workspace.store)))
    trained_on = np.zeros(len(hashes), bool)
    store = run.store
    present = shards.existing([shard for source in sources for shard in source.train.shards], store)
    by_shard = remote_hashes(present, store) if isinstance(store, BucketStore) else shards.hashes(present, store)
    for training_hashes in by_shard:
        trained_on |= np.isin(hashes, training_hashes)
    inputs = {file.content for source in sources if source.train.shards for file in source.files}
    files = [file.name for source in scored.sources.values() for file in source.files if file.content in inputs]
    # Where no document matches, the run may have cut or normalised the same files in another way.
    unit = "chunks" if any(source.train.further_chunks for source in scored.sources.values()) else "documents"
    what = f"{trained_on.sum():,} of these {len(hashes):,} {unit}" if trained_on.any() else ", ".join(files[:3])
    if what:
        log.warning("%s was trained on %s, so this score flatters it", run.name, what)
    return {"documents": int(trained_on.sum()), "of": len(hashes), "files": files}


def _score_validation(
    model: TrainedModel, run: Run | None, workspace: Workspace, max_tokens: int | None
) -> dict[str, float]:
    """Return the metrics on the validation split of the run that made the model."""
    if run is None:
        raise InputError(f"the run that made this model is not in {workspace.location}; give text to score with --data")
    dataset = run.dataset()
    restore_shards(run, workspace)
    metrics = model.evaluate(dataset.validation(), workspace.store, max_tokens or run.recipe().eval.max_tokens)
    if not metrics:
        raise InputError(f"{run.name} held out no text; give some to score with --data")
    return metrics


def _score_files(
    model: TrainedModel, paths: Sequence[str], max_tokens: int | None, run: Run | None
) -> tuple[dict[str, float], Overlap | None]:
    """Score files, and compare them with the run's. They go through the data stage, in a temporary workspace."""
    task = model.metadata.task
    split = "validation" if TASKS[task].reads_pairs else "train"  # only held-out pairs keep their reference text
    with tempfile.TemporaryDirectory() as temporary_dir:
        workspace = Workspace(temporary_dir)
        sources = []
        for found in detect(paths, workspace, task):
            if "files" in found.entry and found.entry.keys() & {"text", "prompt", "source"}:  # which were a guess
                log.warning("%s: scoring %s", found.entry["files"], found.summary)
            for note in (note for note in found.notes if not note.endswith("is trained on")):
                log.warning("%s", note)
            sources.append(found.entry | {"split": split})
        starts_with_bos = bool(model.objective.export_settings().prefix_ids)
        tree = {
            "name": "eval",
            "task": task,
            "data": {"sources": sources, "validation": 0, "dedup": "none", "bos": starts_with_bos},
            "tokenizer": {"kind": "pretrained", "path": str(model.tokenizer_dir.resolve())},
            "model": {"context": model.config.context},
        }
        dataset = prepare(Recipe.checked(tree, origin="--data"), workspace).dataset
        assert dataset is not None
        splits = {name: source.splits[split] for name, source in dataset.sources.items()}
        overlap = _find_overlap(run, dataset, workspace) if run else None
        return model.evaluate(splits, workspace.store, max_tokens or EvalConfig().max_tokens), overlap
