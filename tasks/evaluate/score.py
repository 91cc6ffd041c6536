"""`lmkiln eval`: a model's metrics, on its run's validation split, on the user's files, or on benchmarks."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from ...errors import InputError
from ...modeling.inference import TrainedModel
from ...recipes.schema import Recipe
from ...recipes.tasks import TASKS
from ...recipes.training import EvalConfig
from ...storage.bucket.shards import among_hashes
from ...storage.formats import shards
from ...storage.formats.dataset import Dataset, Split
from ...storage.run.folder import Run
from ...storage.store import Store
from ...storage.workspace import Workspace
from ..data.prepare import prepare
from ..runs.restore import restore_shards
from .baselines import baselines
from .benchmarks import BenchmarkOptions, answer_all, find_benchmarks, overlap_warnings, write_answers
from .given_text import given_sources
from .models import run_of

log = logging.getLogger(__name__)


class Overlap(TypedDict):
    """How much of the scored text the model was trained on. A long document counts as its chunks."""

    documents: int
    of: int
    files: list[str]
    """The scored files that are, byte for byte, among the run's inputs."""


class ScoreReport(TypedDict):
    """The `val/` and `bench/` metrics of a run's weights at `step`, or of the average of the steps in `averaged`."""

    name: str
    step: int
    averaged: list[int] | None
    metrics: dict[str, float]
    overlap: Overlap | None
    """For given files, if the model's run is in the workspace."""
    baselines: dict[str, dict[str, float]]
    """For each metric of bits per byte on text: what `xz` and a `unigram` model give."""
    benchmarks: dict[str, int]
    """How many questions each has in all."""


class _TextScores(NamedTuple):
    """The fields of a ScoreReport that come from held-out text."""

    metrics: dict[str, float]
    baselines: dict[str, dict[str, float]]
    overlap: Overlap | None = None


def score(
    model: TrainedModel,
    workspace: Workspace,
    paths: Sequence[str],
    max_tokens: int | None,
    options: BenchmarkOptions | None = None,
    answers_file: Path | None = None,
) -> ScoreReport:
    """Evaluate the model on the files and the benchmarks; given neither, on its run's validation split."""
    options = options or BenchmarkOptions()
    weights = model.metadata.run
    run = run_of(weights.uid, workspace)
    benchmarks = find_benchmarks(options, [run] if run else [], workspace)
    if answers_file and (not benchmarks or answers_file.exists()):
        raise InputError("--answers goes with --benchmark, and names a file that is not there yet")
    if paths:
        text = _score_files(model, paths, max_tokens, run)
    else:
        text = _TextScores({}, {}) if benchmarks else _score_validation(model, run, workspace, max_tokens)
    answers = answer_all(model, benchmarks, options.limit)
    benchmark_metrics = {key: value for name in answers for key, value in answers[name].metrics(name).items()}
    if answers_file:
        write_answers(answers_file, answers)
    for warning in overlap_warnings(answers, run, workspace) if run else ():
        log.warning("%s", warning)
    return {
        "name": weights.name,
        "step": weights.step,
        "averaged": weights.averaged,
        "metrics": text.metrics | benchmark_metrics,
        "overlap": text.overlap,
        "baselines": text.baselines,
        "benchmarks": {benchmark.name: len(benchmark.questions) for benchmark in benchmarks},
    }


def _score_splits(model: TrainedModel, splits: dict[str, Split], store: Store, max_tokens: int) -> _TextScores:
    sets = model.objective.eval_sets(splits, store, max_tokens)
    groups = {"val": list(sets.values())} | {f"val/{name}": [eval_set] for name, eval_set in sets.items()}
    by_metric = {
        f"{prefix}/bits_per_byte": baselines(group, model.tokenizer) for prefix, group in groups.items() if group
    }
    return _TextScores(model.evaluate(splits, store, max_tokens), by_metric)


def _find_overlap(run: Run, scored: Dataset, workspace: Workspace) -> Overlap:
    """Count the scored documents, which are in `workspace`, that the run trained on. Warn if there are any."""
    dataset = run.dataset()
    hashes = np.concatenate(list(shards.hashes(scored.shards(), workspace.store)))
    trained_on = among_hashes(hashes, shards.existing(dataset.training_shards(), run.store), run.store)
    inputs = {file.content for source in dataset.sources.values() if source.train.shards for file in source.files}
    files = [file.name for source in scored.sources.values() for file in source.files if file.content in inputs]
    # Where no document matches, the run may have cut or normalised the same files in another way.
    unit = "chunks" if any(source.train.further_chunks for source in scored.sources.values()) else "documents"
    what = f"{trained_on.sum():,} of these {len(hashes):,} {unit}" if trained_on.any() else ", ".join(files[:3])
    if what:
        log.warning("%s was trained on %s, so this score flatters it", run.name, what)
    return {"documents": int(trained_on.sum()), "of": len(hashes), "files": files}


def _score_validation(
    model: TrainedModel, run: Run | None, workspace: Workspace, max_tokens: int | None
) -> _TextScores:
    """Score the validation split of the run that made the model."""
    if run is None and not model.metadata.run.uid:
        raise InputError(f"{model.metadata.run.name} has no validation text here; give --data or --benchmark")
    if run is None:
        raise InputError(f"the run that made this model is not in {workspace.location}; give text to score with --data")
    dataset = run.dataset()
    restore_shards(run, workspace)
    scores = _score_splits(model, dataset.validation(), workspace.store, max_tokens or run.recipe().eval.max_tokens)
    if not scores.metrics:
        raise InputError(f"{run.name} held out no text; give some to score with --data")
    return scores


def _score_files(model: TrainedModel, paths: Sequence[str], max_tokens: int | None, run: Run | None) -> _TextScores:
    """Score files, and compare them with the run's. They go through the data stage, in a temporary workspace."""
    with tempfile.TemporaryDirectory() as temporary_dir:
        workspace = Workspace(temporary_dir)
        task, entries = given_sources(paths, model.metadata.task, workspace)
        model = model.for_task(task)
        split = "validation" if TASKS[task].reads_pairs else "train"  # only held-out pairs keep their reference text
        sources = [entry | {"split": split} for entry in entries]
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
        scores = _score_splits(model, splits, workspace.store, max_tokens or EvalConfig().max_tokens)
        return scores._replace(overlap=overlap)
