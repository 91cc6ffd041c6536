"""What `boilerplate` and `classifier` share: running a source's jobs, and making a clean output from another."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from shutil import copyfile
from typing import Any

from ....recipes.schema import Recipe
from ....recipes.source import SourceConfig
from ....storage.cache import Job, Output
from ....storage.formats.dataset import Refinement
from .. import clean_output
from ..clean_output import ADDRESS, MEMBERS_FILE, CleanCounts, CleanOutput, DocumentWriter
from ..jobs import JobRunner
from ..task_formats.base import Place, add_up

Revise = Callable[[DocumentWriter, int, str, Place], None]
"""Takes a row's index, text and place, and tells the writer to keep or to drop the row."""


@dataclass(frozen=True)
class Refiner:
    """Runs one source's jobs, and fills its `record`, which starts with what an earlier run learnt of the source."""

    source: SourceConfig
    recipe: Recipe
    runner: JobRunner
    record: Refinement

    def keep(self, outputs: list[Output[Any]]) -> list[Output[Any]]:
        """Record outputs that are only steps on the way, so that `gc` keeps them."""
        self.record.folders += [output.location for output in outputs]
        return outputs

    def run_steps(self, jobs: list[Job[Any]]) -> list[Output[Any]]:
        return self.keep(self.runner.run(jobs))

    def existing_step(self, location: str | None) -> Output[Any] | None:
        """Return an earlier run's output, if the cache still has it."""
        if location is None or self.runner.workspace.find_corruption(location):
            return None
        return self.keep(self.runner.existing([location], self.source.name))[0]


def rewrite(cleaned: CleanOutput, revise: Revise, out: Path) -> CleanCounts:
    """Write the rows that `revise` keeps into `out`. The counts cover both outputs, so later stages need not know."""
    before = cleaned.counts
    batches = clean_output.read_batches(cleaned, "text", "file", "line", "last", ADDRESS)
    in_document = before["starts_in_document"]
    previous_file = None
    with clean_output.writing(out) as writer:
        for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            if not in_document or previous_file not in (None, row["file"]):
                writer.begin_document()
            revise(writer, index, row["text"], Place(row["file"], row["line"], row.get(ADDRESS)))
            in_document = not row["last"]
            previous_file = row["file"]
        writer.end_document(goes_on=in_document)
        after = writer.finish()
    if MEMBERS_FILE in cleaned.manifest.files:
        copyfile(cleaned.fetch(MEMBERS_FILE), out / MEMBERS_FILE)
    return {
        **before,
        **after,
        **add_up([before, after]),
        "edits": add_up([before["edits"], after["edits"]]),
        "dropped_chunks": dict(Counter(before["dropped_chunks"]) + Counter(after["dropped_chunks"])),
    }
