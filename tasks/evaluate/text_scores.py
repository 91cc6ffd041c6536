"""Scoring documents, whatever the model's tokenizer: for `eval --data`, `compare`, a sweep and the judge."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ...errors import InputError
from ...modeling.data.batch import Array
from ...modeling.inference import TrainedModel
from ...modeling.objectives.dpo import score_pairs
from ...modeling.objectives.scorer import ALL_TOKENS, loss_metrics
from ...modeling.objectives.translation import bleu_chrf
from ...storage.formats import shards
from ...storage.run.documents import Document
from ...storage.run.study import TrialScores
from ...storage.run.translations import ScoredTranslations
from ..data import clean_output
from ..data.read.formats.plain_text import last_boundary
from ..data.task_formats import TASK_FORMATS
from ..data.task_formats.base import AssignedBatch, EncodeStats
from ..data.task_formats.batch_encoder import BatchEncoder
from ..runs import held_out
from . import intervals

_STRETCH_CHARS = 1000


class TextScores(NamedTuple):
    """A model's scores of some documents. A conversation that it could not read whole has 0 nats and 0 bytes."""

    nats: Array
    """For each document."""
    bytes: Array
    """For each document, the size of the text that was predicted."""
    targets: Array
    """The predicted tokens of all documents, (N,)."""
    target_documents: Array
    """The index of each one's document, (N,)."""
    correct: int = 0
    unknown_tokens: int = 0

    @property
    def bits(self) -> Array:
        return self.nats / math.log(2)

    def metrics(self, prefix: str, is_counted: Array) -> dict[str, float]:
        """Return the loss, perplexity and bits per byte of the documents that the mask selects."""
        targets = int(is_counted[self.target_documents].sum())
        return loss_metrics(prefix, float(self.nats[is_counted].sum()), targets, int(self.bytes[is_counted].sum()))


class AlignedScores(NamedTuple):
    """Several models' scores of the documents that all of them scored. The chunks of a long document count as one."""

    is_scored: Array
    """For each of the text's documents or chunks, whether all the models scored it."""
    bits: Array
    """(models, documents)"""
    bytes: Array
    """(documents,)"""
    notes: list[str]


class ScoredText(NamedTuple):
    """The text that models are scored on: whole documents or, if those are too few to pair, stretches of them."""

    documents: list[Document]
    are_whole: bool
    notes: list[str]

    @classmethod
    def of(cls, documents: list[Document], task: str) -> "ScoredText":
        numbers = held_out.numbered(documents)
        if task != "lm" or not intervals.too_few_documents(numbers):
            return cls(documents, True, [])
        stretches = _in_stretches(documents)
        note = (
            f"The text has only {numbers.max() + 1} document(s), so {len(stretches):,} stretches of it are paired. "
            "The interval does not cover other documents."
        )
        return cls(stretches, False, [note])

    def align(self, scores: Sequence[TextScores | TrialScores]) -> AlignedScores:
        sizes = np.array([scored.bytes for scored in scores]).min(axis=0)
        is_scored = sizes > 0
        if not is_scored.any():
            raise InputError("no conversation fits all of the models' contexts and chat templates")
        numbers = held_out.numbered(list(compress(self.documents, is_scored)))
        bits = np.array([np.bincount(numbers, np.array(scored.bits)[is_scored]) for scored in scores])
        note = f"{(~is_scored).sum():,} conversations are left out, since a model's context or template cuts them."
        return AlignedScores(is_scored, bits, np.bincount(numbers, sizes[is_scored]), [] if is_scored.all() else [note])


def _in_stretches(documents: Sequence[Document]) -> list[Document]:
    """Cut plain texts into stretches of about a page, each of which then counts as a document."""
    stretches: list[Document] = []
    for document in documents:
        start = 0
        while start < len(document.text):
            stop = start + _STRETCH_CHARS
            if stop < len(document.text):
                stop = last_boundary(document.text, start + _STRETCH_CHARS // 2, stop)
            stretches.append(document._replace(text=document.text[start:stop], line=len(stretches)))
            start = stop
    return stretches


def _encode(model: TrainedModel, text: ScoredText, *, reverse: bool, keep_cut: bool) -> pa.Table | None:
    """Tokenize the documents as the pack stage does. A row's `line` is its document's index."""
    context = model.config.context
    has_bos = bool(model.interface.prefix_ids)
    settings = {"bos": has_bos, "eos": text.are_whole, "separator": ""}
    settings |= {"context": context, "loss_on": "replies", "reverse": reverse}
    cleaned = [
        document._asdict() | {"bytes": len(document.text.encode()), "line": index, "last": text.are_whole}
        for index, document in enumerate(text.documents)
    ]
    all_held_out = {"validation": np.ones(len(cleaned), bool)}
    batches = iter([AssignedBatch(pa.RecordBatch.from_pylist(cleaned, clean_output.SCHEMA), all_held_out)])
    stats = EncodeStats()
    encoder = BatchEncoder(model.tokenizer, fast=False)
    encoded = [batch.rows for batch in TASK_FORMATS[model.metadata.task].encode(batches, encoder, settings, stats)]
    if not encoded:
        return None
    rows = pa.Table.from_batches(encoded)
    return rows.filter(shards.lengths(rows) <= context) if stats.truncated and not keep_cut else rows


def score(model: TrainedModel, text: ScoredText, *, reverse: bool = False, keep_cut: bool = False) -> TextScores:
    """Return the nats and bytes of each document, as validation scores them.

    Of a sentence pair, the target side is scored or, with `reverse`, the source side. A conversation that is longer
    than the context is left out or, with `keep_cut`, scored as far as it fits.
    """
    sizes = np.zeros(len(text.documents), np.int64)
    rows = _encode(model, text, reverse=reverse, keep_cut=keep_cut)
    if not rows:
        return TextScores(np.zeros(len(sizes)), sizes, np.zeros(0, np.int64), np.zeros(0, np.int64))
    eval_set = model.objective.make_eval_set(rows, ALL_TOKENS)
    losses = model.scorer.losses(eval_set)
    indexes = rows["line"].to_numpy().astype(np.int64)
    sizes[indexes] = rows["bytes"].to_numpy()
    nats = np.bincount(indexes[eval_set.rows], losses.by_target, len(sizes))
    unknown_tokens = 0
    if model.tokenizer.unk is not None:
        unknown_tokens = int((rows["tokens"].chunk(0).flatten().to_numpy() == model.tokenizer.unk).sum())
    return TextScores(nats, sizes, eval_set.target_tokens(), indexes[eval_set.rows], losses.correct, unknown_tokens)


@torch.no_grad()
def preference_margins(model: TrainedModel, text: ScoredText, *, keep_cut: bool) -> Array:
    """Return by how many nats each pair's chosen reply is likelier than its rejected one; NaN if it is left out."""
    margins = np.full(len(text.documents), np.nan)
    if rows := _encode(model, text, reverse=False, keep_cut=keep_cut):
        chosen, rejected = score_pairs(model.scorer, rows).T
        margins[rows["line"].to_numpy()] = chosen - rejected
    return margins


def unknown_token_notes(name: str, scores: TextScores) -> list[str]:
    note = f"{name} has no token for {scores.unknown_tokens:,} characters of the text, which flatters it."
    return [note] if scores.unknown_tokens else []


def translate(model: TrainedModel, documents: Sequence[Document], *, reverse: bool = False) -> ScoredTranslations:
    """Translate the source side of each sentence pair or, with `reverse`, the target side."""
    pairs = [TASK_FORMATS["translation"].plain_texts(document.text) for document in documents]
    if reverse:
        pairs = [pair[::-1] for pair in pairs]
    return bleu_chrf(model.translate([source for source, _ in pairs]), [target for _, target in pairs])
