"""The text on which models are compared: held out by a run or given as files, and learnt by none of them."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from ...modeling.common import BYTES_PER_TOKEN
from ...modeling.data.batch import Array
from ...modeling.objectives.base import select_rows
from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...recipes.tasks import TASKS
from ...storage.bucket.shards import among_hashes
from ...storage.cache import Cache, Job, Output
from ...storage.formats import manifest, shards
from ...storage.formats.dataset import Dataset, InputFile, PreparedSource, Split
from ...storage.formats.export import ExportManifest
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.run.folder import Run
from ...storage.store import Store
from ...storage.workspace import Workspace
from ..data import clean_output
from ..data.clean_output import CleanCounts, CleanOutput
from ..data.read.endings import describe_ending
from ..data.sources import clean_sources, existing_outputs, require_documents
from . import intervals
from .given_text import given_sources
from .models import run_of

log = logging.getLogger(__name__)


class Document(NamedTuple):
    """A document or a chunk of one, a conversation or a pair, as the clean stage stores it."""

    text: str
    hash: int
    file: int
    line: int
    """Where its document starts, so that all chunks of one share it."""


@dataclass(frozen=True)
class History:
    """The runs whose text a model has learnt: its own, and those that it started from."""

    runs: list[Run]
    is_whole: bool
    """Whether it has learnt nothing else."""


def _plain_text_files(files: Sequence[InputFile]) -> set[int]:
    """Return the ids of those in which each chunk of a long document has a line of its own."""
    return {file.id for file in files if describe_ending(file.name).format in ("text", None)}


def document_lines(rows: pa.Table, source: PreparedSource) -> Array:
    """Return, for held-out rows of a source's shards, a line that those of one document share."""
    plain = _plain_text_files(source.files)
    chunks = set(source.held_out_chunks or ())
    places = zip(*(rows[column].to_pylist() for column in ("hash", "file", "line")), strict=True)
    lines = [
        clean_output.start_of_member(line) if row in chunks and file in plain else line for row, file, line in places
    ]
    return np.array(lines, np.uint64)


def history(uid: str, workspace: Workspace) -> History:
    """Follow the run with this id back to a start from scratch, as far as the workspace has runs and shards."""
    runs = []
    while run := run_of(uid, workspace):
        runs.append(run)
        trained = run.dataset().training_shards()
        if len(shards.existing(trained, run.store)) < len(trained) or run.manifest.base:
            break
        if run.manifest.parent and run.recipe().model.init_from:  # only the parent has a copy of that model
            uid = run.manifest.parent.uid
        elif run.has_init_model():
            uid = manifest.require(run.init_model_path, ExportManifest).run.uid
        else:
            return History(runs, True)
    return History(runs, False)


def _lookup(workspace: Workspace, jobs: list[Job[CleanCounts]], *, build: bool) -> list[Output[CleanCounts]]:
    cache = Cache(workspace)
    outputs = [cache.lookup(job) for job in jobs]
    for output in outputs if build else ():
        output.build()
    return cache.built(outputs)


def _read_clean(outputs: Sequence[CleanOutput], hashes: Array) -> Iterator[Document]:
    for output in outputs:
        for batch in clean_output.read_batches(output, *Document._fields):
            yield from (Document(**row) for row in batch.filter(np.isin(batch["hash"].to_numpy(), hashes)).to_pylist())


def _decoded(row: JsonDict, tokenizer: TextTokenizer) -> Document | None:
    """Return a shard row's document, if its tokens give that back. This spares reading through the whole corpus."""
    text = tokenizer.backend.decode(row["tokens"]).encode()[: row["bytes"]]  # without any separator
    return (
        Document(text.decode(), row["hash"], row["file"], row["line"])
        if xxh3_64_intdigest(text) == row["hash"]
        else None
    )


def _documents_of(
    split: Split, name: str, source: PreparedSource, tokenizer: TextTokenizer, workspace: Workspace, max_tokens: int
) -> list[Document]:
    """Return a sample of one source's held-out split."""
    rows = select_rows(split, workspace.store, max_tokens)
    lines = dict(zip(rows["hash"].to_pylist(), document_lines(rows, source).tolist(), strict=True))
    documents = [document for row in rows.to_pylist() if (document := _decoded(row, tokenizer))]
    lacking = np.array(list(lines.keys() - {document.hash for document in documents}), np.uint64)
    if len(lacking) and any(workspace.find_corruption(unit.folder) for unit in source.units):
        log.warning("the cleaned text of %s is gone, and with it %d of its held-out documents", name, len(lacking))
    elif len(lacking):
        outputs = existing_outputs(source, name, workspace, lambda jobs: _lookup(workspace, jobs, build=False))
        documents += _read_clean(outputs, lacking)
    return [document._replace(line=lines[document.hash]) for document in documents]


def sample_of(
    splits: Mapping[str, Split], dataset: Dataset, tokenizer: TextTokenizer, workspace: Workspace, max_tokens: int
) -> list[Document]:
    """Return a sample of each of these held-out splits, which are given by their sources' names."""
    return [
        document
        for name, split in splits.items()
        if split.tokens
        for document in _documents_of(split, name, dataset.sources[name], tokenizer, workspace, max_tokens)
    ]


def held_out_by(run: Run, max_tokens: int) -> list[Document]:
    """Return a sample of what a run holds out: its test split or, lacking one, its validation split."""
    dataset = run.dataset()
    which = "test" if any(source.test.tokens for source in dataset.sources.values()) else "validation"
    splits = {name: source.splits[which] for name, source in dataset.sources.items()}
    return sample_of(splits, dataset, TextTokenizer(run.fetch_tokenizer()), Workspace(run.store), max_tokens)


def from_files(paths: Sequence[str], task: str, max_tokens: int) -> tuple[str, list[Document]]:
    """Return the task under which models of this one score the files, and a sample with room to leave some out."""
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(folder)
        task, entries = given_sources(paths, task, workspace)
        sources = [entry | {"split": "validation"} for entry in entries]
        recipe = Recipe.checked({"name": "compare", "task": task, "data": {"sources": sources}}, origin="--data")
        cleaned = clean_sources(recipe, workspace, {}, lambda jobs: _lookup(workspace, jobs, build=True))
        for name, source in cleaned.items():
            require_documents(name, source)
        outputs = [output for source in cleaned.values() for output in source.outputs]
        table = pa.Table.from_batches(
            batch for output in outputs for batch in clean_output.read_batches(output, "bytes", "hash")
        )
        hashes = table["hash"].to_numpy()
        sample = hashes[lowest_hashes(hashes, table["bytes"].to_numpy(), 32 * max_tokens)]
        documents = list(_read_clean(outputs, sample))
    # These files are read with `documents: auto`, so each plain one is a document.
    plain = _plain_text_files(
        [file for source in cleaned.values() for file in source.files if "text" in TASKS[task].keys]
    )
    return task, [
        document._replace(line=clean_output.start_of_member(document.line)) if document.file in plain else document
        for document in documents
    ]


def lowest_hashes(hashes: Array, sizes: Array, max_tokens: int) -> Array:
    """Return the indexes of as many distinct documents as fit, and at least one. They make a fair sample."""
    order = np.unique(hashes, return_index=True)[1]
    return order[: max(1, int((sizes[order].cumsum() <= BYTES_PER_TOKEN * max_tokens).sum()))]


def fair_sample(documents: Sequence[Document], max_tokens: int) -> list[Document]:
    """Return the documents that `lowest_hashes` takes."""
    hashes = np.array([document.hash for document in documents], np.uint64)
    sizes = np.array([len(document.text.encode()) for document in documents], np.int64)
    return [documents[index] for index in lowest_hashes(hashes, sizes, max_tokens)]


def numbered(documents: Sequence[Document]) -> Array:
    """Number the documents. The chunks of a long one get the same number."""
    return intervals.document_numbers(
        *np.array([[document.file, document.line] for document in documents], np.uint64).T
    )


def is_unlearnt(documents: Sequence[Document], dataset: Dataset, store: Store) -> Array:
    """Return whether a run on this dataset surely did not train on each document.

    One from a file that the run has read counts only if the run held it out, since it may have cut or normalised the
    same text in another way.
    """
    hashes = np.array([document.hash for document in documents], np.uint64)
    sources = dataset.sources.values()
    read_files = {file.id for source in sources if source.train.shards for file in source.files}
    held_out = [shard for source in sources for split in (source.validation, source.test) for shard in split.shards]
    was_read = np.array([document.file in read_files for document in documents], bool)
    is_held_out, is_trained_on = (
        among_hashes(hashes, shards.existing(group, store), store) for group in (held_out, dataset.training_shards())
    )
    return np.asarray(~is_trained_on & (is_held_out | ~was_read))
