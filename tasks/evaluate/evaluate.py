"""`lmkiln eval`: a model's metrics, on its run's validation split, on the user's files, or on benchmarks."""

import logging
import lzma
import math
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from ...errors import InputError
from ...modeling.data.batch import Array
from ...modeling.inference import TrainedModel
from ...recipes.training import EvalConfig
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..runs import held_out
from ..runs.restore import restore_shards
from . import text_scores
from .benchmarks import BenchmarkOptions, answer_all, find_benchmarks, overlap_warnings, write_answers
from .given_text import GivenSource, read_given_text
from .models import run_of
from .text_scores import ScoredText

log = logging.getLogger(__name__)

_XZ_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 6}]


class Overlap(BaseModel):
    """How much of the given text the model was trained on. A long document counts as its chunks."""

    documents: int
    of: int
    files: list[str]
    """The given files that are, byte for byte, among the run's inputs."""


class Baselines(BaseModel):
    """The bits per byte of two models that have learnt nothing beforehand."""

    xz: float
    unigram: float


class EvalReport(BaseModel):
    """The `val/` and `bench/` metrics of a run's weights at `step`, or of the average of the steps in `averaged`."""

    name: str
    step: int
    averaged: list[int] | None
    metrics: dict[str, float] = {}
    overlap: Overlap | None = None
    """For given files, if the model's run is in the workspace."""
    baselines: dict[str, Baselines] = {}
    """For each metric of bits per byte on text."""
    benchmarks: dict[str, int]
    """How many questions each benchmark has in all."""


def evaluate(
    model: TrainedModel,
    workspace: Workspace,
    paths: Sequence[str] = (),
    max_tokens: int | None = None,
    options: BenchmarkOptions | None = None,
    answers_file: Path | None = None,
) -> EvalReport:
    """Evaluate the model on the files and the benchmarks; given neither, on its run's validation split."""
    options = options or BenchmarkOptions()
    weights = model.metadata.run
    run = run_of(weights.uid, workspace)
    benchmarks = find_benchmarks(options, [run] if run else [], workspace)
    if answers_file and (not benchmarks or answers_file.exists()):
        raise InputError("--answers goes with --benchmark, and names a file that is not there yet")
    sizes = {benchmark.name: len(benchmark.questions) for benchmark in benchmarks}
    report = EvalReport(name=weights.name, step=weights.step, averaged=weights.averaged, benchmarks=sizes)
    if paths:
        _add_given_text(report, model, run, paths, max_tokens or EvalConfig().max_tokens)
    elif not benchmarks:
        _add_validation(report, model, run, workspace, max_tokens)
    answers = answer_all(model, benchmarks, options.limit)
    for name, answered in answers.items():
        report.metrics |= answered.metrics(name)
    if answers_file:
        write_answers(answers_file, answers)
    if run:
        for warning in overlap_warnings(answers, run):
            log.warning("%s", warning)
    return report


def _add_validation(
    report: EvalReport, model: TrainedModel, run: Run | None, workspace: Workspace, max_tokens: int | None
) -> None:
    """Score the validation split of the run that made the model."""
    if run is None and not model.metadata.run.uid:
        raise InputError(f"{report.name} has no validation text here; give --data or --benchmark")
    if run is None:
        raise InputError(f"the run that made this model is not in {workspace.location}; give text to score with --data")
    max_tokens = max_tokens or run.recipe().eval.max_tokens
    if held_out.has_lost_its_shards(run):
        text = ScoredText.of(held_out.fair_sample([held_out.kept_by(run)], max_tokens), model.metadata.task)
        scores = text_scores.score(model, text, reverse=run.recipe().data.reverse, keep_cut=True)
        report.metrics |= scores.metrics("val", scores.bytes > 0)
        return
    restore_shards(run, workspace)
    sets = model.objective.eval_sets(run.dataset().validation(), run.store, max_tokens)
    if not sets:
        raise InputError(f"{run.name} held out no text; give some to score with --data")
    report.metrics |= model.objective.evaluate(model.scorer, sets)
    groups = {"val": list(sets.values())} | {f"val/{name}": [eval_set] for name, eval_set in sets.items()}
    for prefix, group in groups.items():
        targets = np.concatenate([eval_set.target_tokens() for eval_set in group])
        size = sum(eval_set.bytes for eval_set in group)
        report.baselines[f"{prefix}/bits_per_byte"] = baselines(targets, size, model.tokenizer)


def _add_given_text(
    report: EvalReport, model: TrainedModel, run: Run | None, paths: Sequence[str], max_tokens: int
) -> None:
    """Score the files as `compare` does, but with any documents that the run trained on."""
    task, sources = read_given_text(paths, model.metadata.task, max_tokens)
    model = model.for_task(task)
    report.overlap = _find_overlap(run, sources.values()) if run else None
    text = ScoredText.of(held_out.fair_sample([source.documents for source in sources.values()], max_tokens), task)
    scores = text_scores.score(model, text)
    if not scores.bytes.any():
        log.warning("no conversation fits the context of %s, so only their beginnings are scored", report.name)
        scores = text_scores.score(model, text, keep_cut=True)
    aligned = text.align([scores])
    for note in (*aligned.notes, *text_scores.unknown_token_notes(report.name, scores)):
        log.warning("%s", note)

    groups = {"val": aligned.is_scored}
    for name, source in sources.items():
        file_ids = {file.id for file in source.files}
        groups[f"val/{name}"] = aligned.is_scored & [document.file in file_ids for document in text.documents]
    for prefix, is_counted in groups.items():
        if is_counted.any():
            report.metrics |= scores.metrics(prefix, is_counted)
            targets = scores.targets[is_counted[scores.target_documents]]
            size = scores.bytes[is_counted].sum()
            report.baselines[f"{prefix}/bits_per_byte"] = baselines(targets, size, model.tokenizer)
    if task == "translation":
        report.metrics["val/accuracy"] = scores.correct / len(scores.targets)
        report.metrics |= text_scores.translate(model, text.documents).metrics("val")


def _find_overlap(run: Run, sources: Collection[GivenSource]) -> Overlap:
    """Count the given documents that the run trained on, and warn if there are any."""
    dataset = run.dataset()
    hashes = np.concatenate([source.hashes for source in sources])
    count = int(held_out.is_trained_on(hashes, dataset, run.store).sum())
    inputs = held_out.training_files(dataset)
    files = [file.name for source in sources for file in source.files if file.id in inputs]
    unit = "chunks" if any(source.has_chunks for source in sources) else "documents"
    # Where no document matches, the run may have cut or normalised the same files in another way.
    learnt = f"{count:,} of these {len(hashes):,} {unit}" if count else ", ".join(files[:3])
    if learnt:
        log.warning("%s was trained on %s, so this score flatters it", run.name, learnt)
    return Overlap(documents=count, of=len(hashes), files=files)


def unigram_bits(tokens: Array, vocab_size: int) -> float:
    """Return the cost of the tokens to a model that predicts each by the counts of those before it, plus a half."""
    counts = np.unique(tokens, return_counts=True)[1].tolist()
    nats = math.lgamma(len(tokens) + vocab_size / 2) - math.lgamma(vocab_size / 2)
    nats -= sum(math.lgamma(count + 0.5) - math.lgamma(0.5) for count in counts)
    return nats / math.log(2)


def baselines(targets: Array, size: float, tokenizer: TextTokenizer) -> Baselines:
    """Score the target tokens of a text of `size` bytes."""
    text = tokenizer.backend.decode(targets.tolist()).encode()
    xz_bits = 8 * len(lzma.compress(text, lzma.FORMAT_RAW, filters=_XZ_FILTERS))
    return Baselines(xz=xz_bits / max(1, size), unigram=unigram_bits(targets, tokenizer.vocab_size) / max(1, size))
