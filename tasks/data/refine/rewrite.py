"""Making a clean output from another. The new one's counts cover both, so later stages need not know."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from shutil import copyfile

from ....recipes.fields import JsonDict
from ....storage.cache import Job
from .. import clean_output
from ..clean_output import ADDRESS, MEMBERS_FILE, CleanCounts, CleanOutput, DocumentWriter
from ..task_formats.base import Place, add_up

VERSION = 1

Revise = Callable[[DocumentWriter, int, str, Place], None]
"""Takes a row's index, text and place, and tells the writer to keep or to drop it."""


def job(
    stage: str, cleaned: CleanOutput, inputs: dict[str, str], settings: JsonDict, make: Callable[[Path], CleanCounts]
) -> Job[CleanCounts]:
    """Return the job that revises an output. It carries that output's settings too, for a refresh to compare."""
    first = cleaned.job
    inputs = {"its text": first.key} | inputs
    return Job(stage, VERSION, first.source, first.label, inputs, first.settings | settings, make, text_bytes(cleaned))


def text_bytes(cleaned: CleanOutput) -> int:
    return cleaned.counts["bytes"] if cleaned.cached else cleaned.job.size


def rewrite(cleaned: CleanOutput, revise: Revise, out: Path) -> CleanCounts:
    """Write the rows that `revise` keeps into `out`, and return the counts of both outputs together."""
    before = cleaned.counts
    index = 0
    is_last = not before["starts_in_document"]
    previous_file = None
    with clean_output.writing(out) as writer:
        for batch in clean_output.read_batches(cleaned, "text", "file", "line", "last", ADDRESS):
            for row in batch.to_pylist():
                if is_last or previous_file not in (None, row["file"]):
                    writer.begin_document()
                revise(writer, index, row["text"], Place(row["file"], row["line"], row.get(ADDRESS)))
                index += 1
                is_last = row["last"]
                previous_file = row["file"]
        writer.end_document(goes_on=not is_last)
        after = writer.finish()
    if MEMBERS_FILE in cleaned.manifest.files:
        copyfile(cleaned.file(MEMBERS_FILE), out / MEMBERS_FILE)
    return {
        **before,
        **add_up([before, after]),
        "kept": after["kept"],
        "bytes": after["bytes"],
        "documents": after["documents"],
        "starts_in_document": after["starts_in_document"],
        "hosts": after["hosts"],
        "edits": add_up([before["edits"], after["edits"]]),
        "dropped_chunks": dict(Counter(before["dropped_chunks"]) + Counter(after["dropped_chunks"])),
    }
