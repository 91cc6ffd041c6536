"""Held-out documents as text: reading those of a run, sampling them, and finding out whether a run has learnt them."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from xxhash import xxh3_64_intdigest

from ...errors import Damaged
from ...modeling.common import BYTES_PER_TOKEN
from ...modeling.data.batch import Array
from ...recipes.fields import JsonDict
from ...storage.damage import warn_of_derived
from ...storage.formats import shards
from ...storage.formats.dataset import Dataset, InputFile, PreparedSource, Split
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.run.documents import Document
from ...storage.run.folder import Run
from ...storage.store import Store
from ...storage.workspace import Workspace
from ..data import clean_output
from ..data.clean_output import CleanOutput
from ..data.jobs import JobRunner
from ..data.read.streams import describe_ending
from ..data.sources import existing_outputs

log = logging.getLogger(__name__)


def plain_text_files(files: Sequence[InputFile]) -> set[int]:
    """Return the ids of the files in which each chunk of a long document has a line of its own."""
    return {file.id for file in files if describe_ending(file.name).format in ("text", None)}


def document_lines(rows: pa.Table, source: PreparedSource) -> Array:
    """Return a line for each of a source's held-out rows, which is the same for all chunks of one document."""
    plain = plain_text_files(source.files)
    chunks = set(source.held_out_chunks)
    lines = []
    for row in rows.select(["hash", "file", "line"]).to_pylist():
        is_chunk = row["hash"] in chunks and row["file"] in plain
        lines.append(clean_output.start_of_member(row["line"]) if is_chunk else row["line"])
    return np.array(lines, np.uint64)


def read_clean(outputs: Sequence[CleanOutput], hashes: Array) -> Iterator[Document]:
    for output in outputs:
        for batch in clean_output.read_batches(output, *Document._fields):
            yield from (Document(**row) for row in batch.filter(np.isin(batch["hash"].to_numpy(), hashes)).to_pylist())


def _decoded(row: JsonDict, tokenizer: TextTokenizer) -> Document | None:
    """Decode a shard's row, or return None if the tokenizer lost something. This spares reading the whole corpus."""
    text = tokenizer.backend.decode(row["tokens"]).encode()[: row["bytes"]]  # without any separator
    if xxh3_64_intdigest(text) != row["hash"]:
        return None
    return Document(text.decode(), row["hash"], row["file"], row["line"])


def sample_of(
    splits: Mapping[str, Split], dataset: Dataset, tokenizer: TextTokenizer, workspace: Workspace, max_tokens: int
) -> Iterator[Document]:
    """Yield a sample of each of these held-out splits, which are given by their sources' names."""
    for name, split in splits.items():
        if not split.tokens:
            continue
        source = dataset.sources[name]
        rows = shards.select_rows(split, workspace.store, max_tokens)
        lines = dict(zip(rows["hash"].to_pylist(), document_lines(rows, source).tolist(), strict=True))
        documents = [document for row in rows.to_pylist() if (document := _decoded(row, tokenizer))]
        lacking = np.array(list(lines.keys() - {document.hash for document in documents}), np.uint64)
        if len(lacking) and not workspace.are_intact([unit.folder for unit in source.units]):
            log.warning("the cleaned text of %s is gone, and with it %d of its held-out documents", name, len(lacking))
        elif len(lacking):
            documents += read_clean(existing_outputs(source, name, JobRunner(workspace, None)), lacking)
        yield from (document._replace(line=lines[document.hash]) for document in documents)


def has_lost_its_shards(run: Run) -> bool:
    """Whether a run is retired, and some of its data has left the cache since."""
    return run.retirement.read() is not None and not Workspace(run.store).are_intact(run.dataset().shard_folders())


def held_out_by(run: Run, max_tokens: int) -> Iterator[Document]:
    """Yield a sample of what a run holds out: its test split or, lacking one, its validation split."""
    if has_lost_its_shards(run):
        return iter(fair_sample([kept_by(run)], max_tokens))
    dataset = run.dataset()
    which = "test" if any(source.test.tokens for source in dataset.sources.values()) else "validation"
    splits = {name: source.splits[which] for name, source in dataset.sources.items()}
    return sample_of(splits, dataset, TextTokenizer(run.fetch_tokenizer()), Workspace(run.store), max_tokens)


def text_to_keep(
    dataset: Dataset, tokenizer_dir: Path, workspace: Workspace, max_tokens: int, champion: Run | None = None
) -> list[Document]:
    """Return a sample of a dataset's validation text, and of all that its champion has kept of earlier files."""
    own = sample_of(dataset.validation(), dataset, TextTokenizer(tokenizer_dir), workspace, max_tokens)
    return fair_sample([[*own, *(kept_by(champion) if champion else ())]], max_tokens)


def _kept_again(run: Run, damage: Damaged) -> list[Document]:
    """Take the sample that a run has lost once more, or raise if some of the text has left the workspace."""
    workspace = Workspace(run.store)
    dataset = run.dataset()
    champion = workspace.run(run.manifest.champion) if run.manifest.champion else None
    if not workspace.are_intact(dataset.shard_folders()) or (champion and not champion.exists()):
        raise Damaged(damage.path, damage.problem, run.way_out)
    warn_of_derived(damage)
    return text_to_keep(dataset, run.fetch_tokenizer(), workspace, run.recipe().eval.max_tokens, champion)


def kept_by(run: Run) -> list[Document]:
    """Return the text by which a run's model is judged. A run that has kept none takes what the cache has."""
    try:
        kept: list[Document] | None = run.held_out.read()
    except Damaged as damage:
        return _kept_again(run, damage)
    if kept is not None:
        return kept
    dataset = run.dataset()
    for source in dataset.sources.values():
        source.validation.shards = shards.existing(source.validation.shards, run.store)
    return text_to_keep(dataset, run.fetch_tokenizer(), Workspace(run.store), run.recipe().eval.max_tokens)


def distinct(documents: Iterable[Document]) -> list[Document]:
    return list({document.hash: document for document in documents}.values())


def _hashes(documents: Sequence[Document]) -> Array:
    return np.array([document.hash for document in documents], np.uint64)


def fair_sample(groups: Sequence[Sequence[Document]], max_tokens: int) -> list[Document]:
    """Return a sample in the order of its hashes. Each group of documents gets an equal share of `max_tokens`.

    A token counts as four bytes, so that the sample is the same for every tokenizer.
    """
    groups = [distinct(group) for group in groups if group]
    sample: list[Document] = []
    for group in groups:
        sizes = np.array([len(document.text.encode()) for document in group])
        lowest = shards.lowest_hashes(_hashes(group), sizes, BYTES_PER_TOKEN * max_tokens // len(groups))
        sample += (group[index] for index in lowest)
    return sorted(distinct(sample), key=lambda document: document.hash)


def document_numbers(files: ArrayLike, lines: ArrayLike) -> Array:
    """Number the documents that some rows belong to, given the file and the line where each row's document starts."""
    return np.unique(np.array([files, lines], np.uint64).T, axis=0, return_inverse=True)[1].ravel()


def numbered(documents: Sequence[Document]) -> Array:
    """Number the documents. The chunks of a long one get the same number."""
    return document_numbers([document.file for document in documents], [document.line for document in documents])


def training_files(dataset: Dataset) -> set[int]:
    """Return the ids of the files that the training text was read from."""
    return {file.id for source in dataset.sources.values() if source.train.shards for file in source.files}


def is_trained_on(hashes: Array, dataset: Dataset, store: Store) -> Array:
    """Return whether each hash is that of a training document."""
    return shards.among_hashes(hashes, shards.existing(dataset.training_shards(), store), store)


def unlearnt(documents: Sequence[Document], dataset: Dataset, store: Store) -> list[Document]:
    """Return the documents that a run on this dataset surely did not train on.

    One from a file that the run has read counts only if the run held it out, since the run may have cut or normalised
    the same text in another way.
    """
    hashes = _hashes(documents)
    splits = [split for source in dataset.sources.values() for split in (source.validation, source.test)]
    held_out = shards.existing([shard for split in splits for shard in split.shards], store)
    files = training_files(dataset)
    was_read = np.array([document.file in files for document in documents], bool)
    is_safe = ~is_trained_on(hashes, dataset, store) & (shards.among_hashes(hashes, held_out, store) | ~was_read)
    return list(compress(documents, is_safe))
