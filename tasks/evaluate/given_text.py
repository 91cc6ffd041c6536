"""The files that `--data` names. `eval` and `compare` both read them here, so both score the same text."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...modeling.common import BYTES_PER_TOKEN
from ...modeling.data.batch import Array
from ...recipes.schema import Recipe
from ...storage.formats.dataset import InputFile
from ...storage.formats.shards import lowest_hashes
from ...storage.run.documents import Document
from ...storage.workspace import Workspace
from ..data import clean_output
from ..data.detect import Detected, detect
from ..data.jobs import JobRunner
from ..data.sources import CleanedSource, clean_sources, require_documents
from ..data.task_formats import TASK_FORMATS
from ..data.workers import Workers
from ..runs import held_out

log = logging.getLogger(__name__)

_SPARE_FACTOR = 32  # so much more is kept than will be scored, since `compare` may have to leave most of it out


class GivenSource(NamedTuple):
    """The text at one path."""

    files: list[InputFile]
    hashes: Array
    """Those of all its documents. A long document has one for each chunk."""
    has_chunks: bool
    documents: list[Document]
    """The candidates for scoring: those with the lowest hashes."""


def _detect(paths: Sequence[str], task: str, workspace: Workspace) -> list[Detected]:
    """Read the files as the task's kind of examples or, for a chat model, else as plain text."""
    try:
        return detect(paths, workspace, task)
    except InputError:
        with suppress(InputError):
            if task != "translation" and (detected := detect(paths, workspace, None))[0].task == "lm":
                return detected
        raise


def _sample(name: str, source: CleanedSource, task: str, max_tokens: int) -> GivenSource:
    require_documents(name, source)
    table = pa.Table.from_batches(
        batch for output in source.outputs for batch in clean_output.read_batches(output, "bytes", "hash", "last")
    )
    hashes, first_rows = np.unique(table["hash"].to_numpy(), return_index=True)
    sample = lowest_hashes(hashes, table["bytes"].to_numpy()[first_rows], _SPARE_FACTOR * BYTES_PER_TOKEN * max_tokens)
    # The source has `documents: auto`, so each file of plain text is one document.
    plain_files = held_out.plain_text_files(source.files) if task == "lm" else set()
    documents = [
        document._replace(line=clean_output.start_of_member(document.line))
        if document.file in plain_files
        else document
        for document in held_out.read_clean(source.outputs, hashes[sample])
    ]
    return GivenSource(source.files, table["hash"].to_numpy(), not table["last"].to_numpy().all(), documents)


def read_given_text(paths: Sequence[str], task: str, max_tokens: int) -> tuple[str, dict[str, GivenSource]]:
    """Clean the files in a temporary workspace. Return the task under which to score them, and their text by source.

    That task is the model's own `task`, unless a chat model is given plain text.
    """
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(folder)
        detected = _detect(paths, task, workspace)
        for source in detected:
            if "files" in source.entry and source.entry.keys() & {"text", "prompt", "source"}:  # guessed columns
                log.warning("%s: scoring %s", source.entry["files"], source.summary)
            for note in source.notes_for_scoring:
                log.warning("%s", note)
        task = detected[0].task
        sources = [source.entry | {"split": "validation"} for source in detected]
        recipe = Recipe.checked({"name": "given", "task": task, "data": {"sources": sources}}, origin="--data")
        cleaned = clean_sources(recipe, TASK_FORMATS[task], JobRunner(workspace, Workers()), {})
        return task, {name: _sample(name, source, task, max_tokens) for name, source in cleaned.items()}
