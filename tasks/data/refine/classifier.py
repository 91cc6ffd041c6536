"""The learnt filter's jobs: train a model, score each unit, find the cut, and write each unit's best documents."""

import heapq
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from ....recipes.fields import JsonDict
from ....recipes.source import ClassifierConfig, SourceConfig
from ....storage import files
from ....storage.cache import Job, Output, keys_of, labelled_inputs
from ....storage.workspace import Workspace
from .. import clean_output
from ..clean_output import CleanCounts, CleanOutput, DocumentWriter
from ..read.listing import list_source
from ..read.retries import with_retries
from ..read.streams import FileSlice, is_remote
from ..task_formats.base import EXAMPLE_CHARS, EXAMPLES_PER_REASON, Place
from . import examples, linear_model, rewrite
from .linear_model import LinearModel

VERSION = 1
REASON = "classifier"
HISTOGRAM_BINS = 20

_SCORES_FILE = "scores.npy"
_SAMPLED_UNITS = 32
_CUT_BINS = 2**20


def training_job(source: SourceConfig, outputs: list[CleanOutput], folder: Path, workspace: Workspace) -> Job[JsonDict]:
    """Return the job that trains the model, and whose counts are fields of the source's Classifier record.

    Without labels, the model learns against a sample of a few of the outputs, so most new files leave it as it is.
    """
    config = source.classifier
    like = source.like_source()
    assert config and like
    like_files = list_source(like, folder, workspace).all_files(workspace)
    with_text = (output for output in outputs if not output.cached or output.counts["kept"])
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


def scoring_job(cleaned: CleanOutput, model: Output[JsonDict]) -> Job[JsonDict]:
    """Return the job that scores a unit's rows, and counts them in a histogram from 0 to 1."""
    inputs = {"its text": cleaned.job.key, "the model": model.job.key}
    make = partial(_score, cleaned, model.fetcher(linear_model.FILE))
    return Job("score", VERSION, cleaned.job.source, cleaned.job.label, inputs, {}, make, rewrite.text_bytes(cleaned))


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


def cutting_job(source: str, scored: list[Output[JsonDict]], keep: float) -> Job[JsonDict]:
    """Return the job that finds the threshold: the lowest score among the `keep` share of the best."""
    make = partial(_cut, scored, keep)
    return Job("select", VERSION, source, f"{source}: the cut", keys_of(scored), {"keep": keep}, make)


def _cut(scored: list[Output[JsonDict]], keep: float, out: Path) -> JsonDict:
    """Find the quantile to a millionth, by counting. At least one document is kept."""
    counts = np.zeros(_CUT_BINS + 1, np.int64)
    for output in scored:
        np.add.at(counts, (np.load(output.file(_SCORES_FILE)) * _CUT_BINS).astype(np.int32), 1)
    bins_kept = np.searchsorted(counts[::-1].cumsum(), max(1, round(keep * counts.sum())))
    return {"threshold": max(0, _CUT_BINS - int(bins_kept)) / _CUT_BINS}


def cache_settings(config: ClassifierConfig) -> JsonDict:
    return {"classifier": config.model_dump(mode="json", exclude_defaults=True)}


def selecting_job(
    cleaned: CleanOutput, scored: Output[Any], threshold: float | None, config: ClassifierConfig
) -> Job[CleanCounts]:
    """Return the job that keeps a unit's best rows. `threshold` is None in a dry run that cannot know it."""
    inputs = {"its scores": scored.job.key, "the cut": str(threshold)}
    make = partial(_select, cleaned, scored, threshold or 0)
    return rewrite.job("select", cleaned, inputs, cache_settings(config), make)


def _select(cleaned: CleanOutput, scored: Output[Any], threshold: float, out: Path) -> CleanCounts:
    scores = np.load(scored.file(_SCORES_FILE))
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

    return {**rewrite.rewrite(cleaned, revise, out), "near_the_cut": sorted(shown, key=itemgetter(0))}
