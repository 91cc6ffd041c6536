"""The learnt filter: a classifier that keeps the share of a source that is most like some good examples.

The model is a logistic regression on which hashed runs of four bytes a text has. Runs of bytes need no notion of a
word, so they suit any script.
"""

import heapq
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....recipes.fields import JsonDict
from ....recipes.source import ClassifierConfig
from ....storage import files
from ....storage.cache import Job, Output, all_built, keys_of, labelled_inputs
from ....storage.formats.dataset import Classifier
from .. import clean_output
from ..clean_output import CleanCounts, CleanOutput, DocumentWriter, job_on
from ..read.retries import with_retries
from ..read.streams import is_remote
from ..task_formats.base import EXAMPLE_CHARS, EXAMPLES_PER_REASON, Place
from . import examples
from .refiner import Refiner, rewrite

VERSION = 1
REASON = "classifier"
HISTOGRAM_BINS = 20

_MODEL_FILE = "weights.npy"
_SCORES_FILE = "scores.npy"
_FEATURE_BITS = 20
_GOLDEN_RATIO = np.uint32(0x9E3779B1)  # Knuth's multiplicative hash
_HELD_OUT_EVERY = 5
_SAMPLED_UNITS = 32
_CUT_BINS = 2**20


def _features(text: str) -> NDArray[np.uint32]:
    """Return the indexes of the text's features, sorted. They share one value, which gives a vector of length 1."""
    data = text.encode().ljust(4)
    runs = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))
    hashes = runs * _GOLDEN_RATIO >> np.uint32(32 - _FEATURE_BITS)
    hashes.sort()
    distinct: NDArray[np.uint32] = hashes[np.append(True, hashes[1:] != hashes[:-1])]
    return distinct


class LinearModel(NamedTuple):
    """A weight for each feature, and then the bias."""

    weights: NDArray[np.float32]  # (2**_FEATURE_BITS + 1,)

    @classmethod
    def fit(cls, good: Sequence[str], others: Sequence[str]) -> "LinearModel":
        """Train a model in which both classes weigh the same, however many texts each has."""
        from scipy.sparse import csr_matrix
        from sklearn.linear_model import LogisticRegression

        rows = [_features(text) for text in (*good, *others)]
        lengths = np.array([len(row) for row in rows])
        used, columns = np.unique(np.concatenate(rows), return_inverse=True)
        matrix = csr_matrix((np.repeat(lengths**-0.5, lengths), columns, np.append(0, lengths.cumsum())))
        regression = LogisticRegression(class_weight="balanced", solver="liblinear", dual=True, random_state=0)
        regression.fit(matrix, np.arange(len(rows)) < len(good))
        weights = np.zeros(2**_FEATURE_BITS + 1, np.float32)
        weights[used] = regression.coef_[0]
        weights[-1] = regression.intercept_[0]
        return cls(weights)

    def scores(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return each text's probability of being good."""
        sums = [self.weights.take(row).sum(dtype=np.float64) / len(row) ** 0.5 for row in map(_features, texts)]
        logits = np.array(sums, np.float64) + self.weights[-1]
        return np.array((1 + np.tanh(logits / 2)) / 2, np.float32)


def _held_out_accuracy(good: list[str], others: list[str]) -> float | None:
    """Return the balanced accuracy on every fifth text, of a model of the rest. None if a class has under five."""
    if min(len(good), len(others)) < _HELD_OUT_EVERY:
        return None
    trained_on = ([text for index, text in enumerate(texts) if index % _HELD_OUT_EVERY] for texts in (good, others))
    model = LinearModel.fit(*trained_on)
    good_recall = np.mean(model.scores(good[::_HELD_OUT_EVERY]) >= 0.5)
    other_recall = np.mean(model.scores(others[::_HELD_OUT_EVERY]) < 0.5)
    return float(good_recall + other_recall) / 2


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
        (model,) = refiner.run_steps([_training_job(outputs, refiner)])

    def scoring_job(unit: CleanOutput) -> Job[JsonDict]:
        make = partial(_score, unit, model.fetcher(_MODEL_FILE))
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


def _training_job(outputs: list[CleanOutput], refiner: Refiner) -> Job[JsonDict]:
    """Return the job that trains the model, and whose counts are fields of the source's Classifier record.

    Without labels, the model learns against a sample of a few of the outputs, so most new files leave it as it is.
    """
    name = refiner.source.name
    like = examples.LikeFiles(refiner.source, refiner.recipe.folder, refiner.runner.workspace)
    with_text = filter(clean_output.may_have_rows, outputs)
    sampled = [] if like.column else heapq.nsmallest(_SAMPLED_UNITS, with_text, key=lambda output: output.job.key)
    digests = [(file.name, files.digest([file.content, file.format, file.compression])) for file in like.files]
    inputs = labelled_inputs([*digests, *((output.job.label, output.job.key) for output in sampled)])
    settings = like.source.model_dump(mode="json", exclude={"name", "files"}, exclude_defaults=True)
    settings["label"] = like.column
    make = partial(_train, like, sampled)
    is_local = not all(is_remote(file.url) for file in like.files)
    return Job("classifier", VERSION, name, f"{name}: the model", inputs, settings, make, reads_local_files=is_local)


def _train(like: examples.LikeFiles, sampled: list[CleanOutput], out: Path) -> JsonDict:
    good, bad, warnings = with_retries("classifier.like", like.sample)
    others = bad or examples.of_source(sampled)
    files.write_array(out / _MODEL_FILE, LinearModel.fit(good, others).weights)
    accuracy = _held_out_accuracy(good, others)
    return {"good": len(good), "others": len(others), "accuracy": accuracy, "warnings": dict(warnings)}


def _score(cleaned: CleanOutput, fetch_model: Callable[[], Path], out: Path) -> JsonDict:
    model = LinearModel(np.load(fetch_model(), allow_pickle=False))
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
