"""The learnt filter: a classifier that keeps the share of a source that is most like some good examples."""

import heapq
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np

from ....recipes.fields import JsonDict
from ....recipes.source import ClassifierConfig, SourceConfig
from ....storage import files
from ....storage.cache import Job, Output, all_built, keys_of, labelled_inputs
from ....storage.formats.dataset import Classifier
from .. import clean_output
from ..clean_output import CleanCounts, CleanOutput, DocumentWriter, job_on
from ..read.listing import list_source
from ..read.retries import with_retries
from ..read.streams import FileSlice, is_remote
from ..task_formats.base import EXAMPLE_CHARS, EXAMPLES_PER_REASON, Place
from . import examples, linear_model
from .linear_model import LinearModel
from .refiner import Refiner, rewrite

VERSION = 1
REASON = "classifier"
HISTOGRAM_BINS = 20

_SCORES_FILE = "scores.npy"
_SAMPLED_UNITS = 32
_CUT_BINS = 2**20


def cache_settings(config: ClassifierConfig) -> JsonDict:
    return {"classifier": config.model_dump(mode="json", exclude_defaults=True)}


def keep_best(outputs: list[CleanOutput], config: ClassifierConfig, refiner: Refiner) -> list[CleanOutput]:
    """Train a model, score each unit, find the cut, and write each unit again with the documents above it."""
    name = refiner.source.name
    earlier = refiner.record.classifier
    threshold = None  # a dry run may never know it
    if earlier and (model := refiner.existing_step(earlier.model)):
        threshold = earlier.threshold
    else:
        (model,) = refiner.run_steps([_training_job(outputs, config, refiner)])

    def scoring_job(unit: CleanOutput) -> Job[JsonDict]:
        make = partial(_score, unit, model.fetcher(linear_model.FILE))
        return job_on(unit, "score", VERSION, {"the model": model.job.key}, {}, make)

    scored = refiner.run_steps([scoring_job(unit) for unit in outputs])
    if threshold is None:
        make = partial(_cut, scored, config.keep)
        job = Job("select", VERSION, name, f"{name}: the cut", keys_of(scored), {"keep": config.keep}, make)
        (cut,) = refiner.run_steps([job])
        threshold = cut.counts["threshold"] if cut.cached else None
    if threshold is not None and all_built([model, *scored]):
        histogram = np.sum([output.counts["histogram"] for output in scored], axis=0).tolist()
        learnt = Classifier(model=model.location, threshold=threshold, histogram=histogram, **model.counts)
        refiner.record.classifier = learnt

    def selecting_job(unit: CleanOutput, scores: Output[JsonDict]) -> Job[CleanCounts]:
        inputs = {"its scores": scores.job.key, "the cut": str(threshold)}
        settings = unit.job.settings | cache_settings(config)  # with the clean job's, for a refresh to compare
        return job_on(unit, "select", VERSION, inputs, settings, partial(_select, unit, scores, threshold or 0))

    return refiner.runner.run([selecting_job(unit, scores) for unit, scores in zip(outputs, scored, strict=True)])


def _training_job(outputs: list[CleanOutput], config: ClassifierConfig, refiner: Refiner) -> Job[JsonDict]:
    """Return the job that trains the model, and whose counts are fields of the source's Classifier record.

    Without labels, the model learns against a sample of a few of the outputs, so most new files leave it as it is.
    """
    source = refiner.source
    like = source.like_source()
    assert like
    workspace = refiner.runner.workspace
    like_files = list_source(like, refiner.recipe.folder, workspace).all_files(workspace)
    with_text = filter(clean_output.may_have_rows, outputs)
    sampled = [] if config.label else heapq.nsmallest(_SAMPLED_UNITS, with_text, key=lambda output: output.job.key)
    digests = [(file.name, files.digest([file.content, file.format, file.compression])) for file in like_files]
    inputs = labelled_inputs([*digests, *((output.job.label, output.job.key) for output in sampled)])
    settings = like.model_dump(mode="json", exclude={"name", "files"}, exclude_defaults=True) | {"label": config.label}
    make = partial(_train, like_files, like, config.label, sampled)
    is_local = not all(is_remote(file.url) for file in like_files)
    return Job("classifier", VERSION, source.name, f"{source.name}: the model", inputs, settings, make, 0, is_local)


def _train(
    like_files: list[FileSlice], like: SourceConfig, label: str | None, sampled: list[CleanOutput], out: Path
) -> JsonDict:
    good, bad, warnings = with_retries("classifier.like", partial(examples.of_like, like_files, like, label))
    others = bad or examples.of_source(sampled)
    LinearModel.fit(good, others).save(out)
    accuracy = linear_model.held_out_accuracy(good, others)
    return {"good": len(good), "others": len(others), "accuracy": accuracy, "warnings": dict(warnings)}


def _score(cleaned: CleanOutput, fetch_model: Callable[[], Path], out: Path) -> JsonDict:
    model = LinearModel.load(fetch_model())
    histogram = np.zeros(HISTOGRAM_BINS, np.int64)
    with (out / _SCORES_FILE).open("wb") as file:
        files.write_array_header(file, np.float32, (cleaned.counts["kept"],))
        for batch in clean_output.read_batches(cleaned, "text"):
            scores = model.scores(batch["text"].to_pylist())
            file.write(scores.data)
            histogram += np.histogram(scores, HISTOGRAM_BINS, (0, 1))[0]
    return {"histogram": histogram.tolist()}


def _cut(scored: list[Output[JsonDict]], keep: float, out: Path) -> JsonDict:
    """Find the lowest score of the best `keep` share, to a millionth, by counting. At least one document is kept."""
    counts = np.zeros(_CUT_BINS + 1, np.int64)
    for output in scored:
        np.add.at(counts, (np.load(output.fetch(_SCORES_FILE)) * _CUT_BINS).astype(np.int32), 1)
    bins_kept = np.searchsorted(counts[::-1].cumsum(), max(1, round(keep * counts.sum())))
    return {"threshold": max(0, _CUT_BINS - int(bins_kept)) / _CUT_BINS}


def _select(cleaned: CleanOutput, scored: Output[JsonDict], threshold: float, out: Path) -> CleanCounts:
    scores = np.load(scored.fetch(_SCORES_FILE))
    order = np.argsort(scores, kind="stable")
    cut = int((scores < threshold).sum())
    near_the_cut = set(order[max(0, cut - EXAMPLES_PER_REASON) : cut + EXAMPLES_PER_REASON].tolist())
    shown = []

    def revise(writer: DocumentWriter, index: int, text: str, place: Place) -> None:
        if scores[index] >= threshold:
            writer.keep(text.encode(), place)
        else:
            writer.drop(REASON, place, text[:EXAMPLE_CHARS])
        if index in near_the_cut:
            shown.append((float(scores[index]), place.example(text[: 2 * EXAMPLE_CHARS])))

    return {**rewrite(cleaned, revise, out), "near_the_cut": sorted(shown, key=itemgetter(0))}
