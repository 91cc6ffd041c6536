"""What one model makes of the documents that all are compared on: each one's bits, or its translation."""

from collections.abc import Sequence
from itertools import compress
from math import log
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ...errors import InputError
from ...modeling.data.batch import Array
from ...modeling.inference import TrainedModel
from ...modeling.objectives.base import never_stop
from ...recipes.tasks import TASKS
from ...storage.formats import shards
from ..data import clean_output
from ..data.read.chunking import last_boundary
from ..data.task_formats.base import AssignedBatch, EncodeStats
from ..data.task_formats.batch_encoder import BatchEncoder
from ..data.task_formats.registry import TASK_FORMATS
from . import held_out, intervals
from .held_out import Document

_STRETCH_CHARS = 1000
_ALL_TOKENS = 2**62


class DocumentBits(NamedTuple):
    """For each document: what it costs a model, and the size of what was predicted. That is 0 if it was not whole."""

    bits: Array
    bytes: Array
    unknown_tokens: int


class PairedText(NamedTuple):
    """What several models are scored on: whole documents or, if those are too few to pair, stretches of them."""

    documents: list[Document]
    are_whole: bool
    notes: list[str]

    @classmethod
    def of(cls, documents: list[Document], *, is_plain_text: bool) -> "PairedText":
        count = held_out.numbered(documents).max() + 1
        if count >= intervals.FEW_DOCUMENTS or not is_plain_text:
            return cls(documents, True, [])
        stretches = _in_stretches(documents)
        note = (
            f"The text has only {count} document(s), so {len(stretches):,} stretches of it are paired. "
            "The interval does not cover other documents."
        )
        return cls(stretches, False, [note])

    def align(self, scores: Sequence[DocumentBits]) -> tuple[list[DocumentBits], list[str]]:
        """Return the models' scores on what all of them scored, with a long document's chunks as one; and notes."""
        sizes = np.min([score.bytes for score in scores], axis=0)
        kept = sizes > 0
        if not kept.any():
            raise InputError("no conversation fits all of the models' contexts and chat templates")
        note = f"{(~kept).sum():,} conversations are left out, since a model's context or template cuts them."
        owners = held_out.numbered(list(compress(self.documents, kept)))
        sizes = np.bincount(owners, sizes[kept])
        aligned = [
            score._replace(bits=np.bincount(owners, np.array(score.bits)[kept]), bytes=sizes) for score in scores
        ]
        return aligned, [] if kept.all() else [note]


def _in_stretches(documents: Sequence[Document]) -> list[Document]:
    """Cut plain texts into stretches of about a page, each of which passes for a document."""
    stretches: list[Document] = []
    for document in documents:
        start = 0
        while start < len(document.text):
            stop = start + _STRETCH_CHARS
            stop = (
                last_boundary(document.text, start + _STRETCH_CHARS // 2, stop) if stop < len(document.text) else stop
            )
            stretches.append(document._replace(text=document.text[start:stop], line=len(stretches)))
            start = stop
    return stretches


@torch.no_grad()
def _pair_bits(model: TrainedModel, table: pa.Table) -> Array:
    """Return the bits of each pair's target side."""
    sets = {
        str(index): model.objective.make_eval_set(table.slice(index, 1), _ALL_TOKENS) for index in range(len(table))
    }
    metrics = model.objective.evaluate_loss(model.parallel, sets, model.eval_batch_size, never_stop)
    return np.array([metrics[f"val/{name}/loss"] * eval_set.targets / log(2) for name, eval_set in sets.items()])


def document_bits(
    model: TrainedModel, documents: Sequence[Document], *, are_whole: bool, reverse: bool = False
) -> DocumentBits:
    """Score them as validation does, packed end to end. Only documents that `are_whole` get an end token.

    Of a pair, the target side is scored or, with `reverse`, the source side.
    """
    context = model.config.context
    settings = {"eos": are_whole, "separator": "", "context": context, "loss_on": "replies", "reverse": reverse}
    rows = [  # `line` becomes the document's index
        document._asdict() | {"bytes": len(document.text.encode()), "line": index, "last": are_whole}
        for index, document in enumerate(documents)
    ]
    batch = AssignedBatch(
        pa.RecordBatch.from_pylist(rows, clean_output.SCHEMA), {"validation": np.ones(len(rows), bool)}
    )
    stats = EncodeStats()
    encoded = TASK_FORMATS[model.metadata.task].encode(
        iter([batch]),
        BatchEncoder(model.tokenizer, fast=False),
        settings | {"bos": bool(model.objective.export_settings().prefix_ids)},
        stats,
    )
    bits = np.zeros(len(documents))
    sizes = np.zeros(len(documents), np.int64)
    unknown_tokens = 0
    for _, encoded_rows in encoded:
        table = pa.Table.from_batches([encoded_rows])
        lengths = shards.lengths(table)
        if not model.objective.continues_prompt:  # conversations are batched by length, and may be cut
            order = lengths.argsort(kind="stable")
            table = table.take(order[lengths[order] <= context] if stats.truncated else order)
        if len(table):
            indexes = table["line"].to_numpy()
            if TASKS[model.metadata.task].reads_pairs:
                bits[indexes] = _pair_bits(model, table)
            else:
                eval_set = model.objective.make_eval_set(table, _ALL_TOKENS)
                bits[indexes] = intervals.sums_by_length(model.target_nats(eval_set), eval_set.row_targets) / log(2)
            sizes[indexes] = table["bytes"].to_numpy()
            if model.tokenizer.unk not in (None, model.tokenizer.eos):
                unknown_tokens += int((table["tokens"].chunk(0).flatten().to_numpy() == model.tokenizer.unk).sum())
    return DocumentBits(bits, sizes, unknown_tokens)
