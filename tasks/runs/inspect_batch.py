"""`lmkiln batch`: the rows of one step's batch, traced back to the files and lines that they came from."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TypedDict

from ...errors import InputError
from ...modeling.data.batch import TracedPiece
from ...modeling.objectives.registry import build_objective
from ...storage.formats import shards
from ...storage.formats.dataset import InputFile, PreparedSource
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.run.folder import Run
from ...storage.store import Store
from ..data import clean_output


class SpanReport(TypedDict):
    """A stretch of text whose tokens are all targets of the loss (`learnt`), or all masked."""

    learnt: bool
    text: str


class PieceReport(TypedDict):
    """The tokens that one document gave to a row. `loss_mask` is 1 for each that is a target."""

    source: str
    file: str
    line: int
    address: str | None
    """A web page's URL."""
    text: str
    tokens: list[int]
    loss_mask: list[int]
    spans: list[SpanReport]


class RowReport(TypedDict):
    """One row of the batch. A packed row has a piece for each of its documents."""

    pieces: list[PieceReport]


class BatchReport(TypedDict):
    """The result of `lmkiln batch --json`."""

    name: str
    step: int
    rows: list[RowReport]


def describe_spans(tokens: list[int], loss_mask: Sequence[bool], tokenizer: TextTokenizer) -> list[SpanReport]:
    spans = groupby(zip(tokens, loss_mask, strict=True), key=itemgetter(1))
    return [{"learnt": learnt, "text": tokenizer.decode([token for token, _ in span])} for learnt, span in spans]


def _file_and_folders(source: PreparedSource, file_id: int) -> tuple[InputFile, list[str]]:
    """Return a file, and the clean outputs that were read from it. Of files with the same content, it is the first."""
    index = next(index for index, file in enumerate(source.files) if file.id == file_id)
    return source.files[index], [unit.folder for unit in source.units if index in unit.files]


def _address(source: PreparedSource, piece: TracedPiece, store: Store) -> str | None:
    folders = _file_and_folders(source, piece.file)[1] if source.hosts else []
    paths = filter(Path.exists, (store.fetch(f"{folder}/{clean_output.FILE}") for folder in folders))
    return next(filter(None, (clean_output.find_address(path, piece.file, piece.line) for path in paths)), None)


def locate(source: PreparedSource, file_id: int, line: int, store: Store) -> tuple[str, int]:
    """Return the file and the line that a shard's row came from."""
    file, folders = _file_and_folders(source, file_id)
    return clean_output.locate(file, line, (store.fetch(f"{folder}/{clean_output.MEMBERS_FILE}") for folder in folders))


def inspect_batch(run: Run, step: int) -> BatchReport:
    """Rebuild a step's global batch from the run's shards. The step need not have been trained yet."""
    if not 1 <= step <= run.total_steps:
        raise InputError(f"{run.name} has the steps 1 to {run.total_steps:,}")
    recipe = run.recipe()
    tokenizer = TextTokenizer(run.fetch_tokenizer())
    dataset = run.dataset()
    present = {shard.path for shard in shards.existing(dataset.shards(), run.store)}
    if missing := [shard.path for shard in dataset.shards() if shard.path not in present]:
        raise InputError(f"{missing[0]} is missing: `lmkiln prepare` the run's recipe again")

    def describe(piece: TracedPiece) -> PieceReport:
        file, line = locate(dataset.sources[piece.source], piece.file, piece.line, run.store)
        return {
            "source": piece.source,
            "file": file,
            "line": line,
            "address": _address(dataset.sources[piece.source], piece, run.store),
            "text": tokenizer.decode(piece.tokens),
            "tokens": piece.tokens,
            "loss_mask": list(map(int, piece.loss_mask)),
            "spans": describe_spans(piece.tokens, piece.loss_mask, tokenizer),
        }

    rows = build_objective(recipe, tokenizer).dataset(run.mixture(), run.store, recipe).trace(step)
    return {"name": run.name, "step": step, "rows": [{"pieces": list(map(describe, row))} for row in rows]}
