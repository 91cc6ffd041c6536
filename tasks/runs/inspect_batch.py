"""`lmkiln batch`: the rows of one step's batch, traced back to the files and lines that they came from."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from pydantic import BaseModel

from ...errors import InputError
from ...modeling.data.batch import TracedPiece
from ...modeling.objectives.registry import build_objective
from ...storage.formats import shards
from ...storage.formats.dataset import InputFile, PreparedSource
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.run.folder import Run
from ...storage.store import Store
from ..data import clean_output
from .held_out import has_lost_its_shards


class SpanReport(BaseModel):
    """A stretch of text whose tokens are all targets of the loss (`learnt`), or all masked."""

    learnt: bool
    text: str


class PieceReport(BaseModel):
    """The tokens that one document gave to a row."""

    source: str
    file: str
    line: int
    address: str | None
    """A web page's URL."""
    text: str
    tokens: list[int]
    loss_mask: list[int]
    """1 for each token that is a target, and 0 for the others."""
    spans: list[SpanReport]


class RowReport(BaseModel):
    """One row of the batch. A packed row has a piece for each of its documents."""

    pieces: list[PieceReport]


class BatchReport(BaseModel):
    """The result of `lmkiln batch`."""

    name: str
    step: int
    rows: list[RowReport]


def describe_spans(tokens: list[int], loss_mask: Sequence[bool], tokenizer: TextTokenizer) -> list[SpanReport]:
    """Decode the tokens in stretches that are learnt or masked."""
    spans = groupby(zip(tokens, loss_mask, strict=True), key=itemgetter(1))
    return [SpanReport(learnt=learnt, text=tokenizer.decode([token for token, _ in span])) for learnt, span in spans]


def _file_and_folders(source: PreparedSource, file_id: int) -> tuple[InputFile, list[str]]:
    """Return the first input file with this id, and the folders of the clean outputs that were read from it."""
    index = next(index for index, file in enumerate(source.files) if file.id == file_id)
    return source.files[index], [unit.folder for unit in source.units if index in unit.files]


def _find_address(source: PreparedSource, piece: TracedPiece, store: Store) -> str | None:
    """Return the URL of a piece that came from a web page, if its clean output is still in the cache."""
    if not source.hosts:
        return None
    _, folders = _file_and_folders(source, piece.file)
    for folder in folders:
        path = store.fetch(f"{folder}/{clean_output.FILE}")
        if path.exists() and (address := clean_output.find_address(path, piece.file, piece.line)):
            return address
    return None


def locate(source: PreparedSource, file_id: int, line: int, store: Store) -> tuple[str, int]:
    """Return the file and the line that a shard's row came from."""
    file, folders = _file_and_folders(source, file_id)
    return clean_output.locate(file, line, (store.fetch(f"{folder}/{clean_output.MEMBERS_FILE}") for folder in folders))


def inspect_batch(run: Run, step: int) -> BatchReport:
    """Rebuild a step's global batch from the run's shards. The step need not have been trained yet."""
    if not 1 <= step <= run.total_steps:
        raise InputError(f"{run.name} has the steps 1 to {run.total_steps:,}")
    if has_lost_its_shards(run):
        raise InputError(
            f"{run.name} was {'declined' if run.is_declined() else 'replaced'}, and its data is cleared away"
        )
    recipe = run.recipe()
    tokenizer = TextTokenizer(run.fetch_tokenizer())
    dataset = run.dataset()
    present = {shard.path for shard in shards.existing(dataset.shards(), run.store)}
    if missing := [shard.path for shard in dataset.shards() if shard.path not in present]:
        raise InputError(f"{missing[0]} is missing: `lmkiln prepare` the run's recipe again")

    def describe(piece: TracedPiece) -> PieceReport:
        source = dataset.sources[piece.source]
        file, line = locate(source, piece.file, piece.line, run.store)
        return PieceReport(
            source=piece.source,
            file=file,
            line=line,
            address=_find_address(source, piece, run.store),
            text=tokenizer.decode(piece.tokens),
            tokens=piece.tokens,
            loss_mask=list(map(int, piece.loss_mask)),
            spans=describe_spans(piece.tokens, piece.loss_mask, tokenizer),
        )

    rows = build_objective(recipe, tokenizer).dataset(run.mixture(), run.store, recipe).trace(step)
    return BatchReport(name=run.name, step=step, rows=[RowReport(pieces=list(map(describe, row))) for row in rows])
