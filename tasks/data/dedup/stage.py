"""The dedup stage's job. It is one over all sources, and hands the search for copies to the workers, in parts.

It works on hashes alone, of each row: a document, or a chunk of a long one. Duplicates are found chunk by chunk, so a
file that was appended to adds only its new text.
"""

import shutil
from functools import partial
from pathlib import Path
from typing import TypedDict

from ....recipes.fields import JsonDict
from ....recipes.schema import Recipe
from ....storage import files
from ....storage.cache import Job, Output, labelled_inputs
from ....storage.formats.dataset import PreparedSource
from ..benchmarks import search
from ..task_formats import TASK_FORMATS
from ..workers import Workers
from . import results
from .assigner import Assigner
from .table import Table
from .units import ASSIGNMENTS_FILE, DedupedUnit, DedupInput, UnitCounts

VERSION = 2

ORDER_INPUT = "the order of the files"
"""The label of the job's one input that is not a clean output's cache key."""


class DedupCounts(TypedDict):
    """`overlap` counts the held-out pairs that share a sentence with a training pair, by split."""

    validation_share: float
    overlap: dict[str, int]
    closing_stretches: list[int]
    """The indexes of the sources whose end is held out."""
    units: list[UnitCounts]


def job(
    recipe: Recipe,
    units: list[DedupInput],
    earlier: dict[str, PreparedSource],
    benchmarks: list[list[str]],
    workers: Workers,
) -> Job[DedupCounts]:
    """Return the stage's one job. Its key covers every clean output, and the order of their files.

    `earlier` has, by source, what a run made of it, where the same text must be held out again. `benchmarks` has
    the name and the cache key of each in `data.decontaminate`.
    """
    data = recipe.data
    task_format = TASK_FORMATS[recipe.task]
    inputs = labelled_inputs((unit.cleaned.job.label, unit.cleaned.job.key) for unit in units)
    source_numbers = {source.name: number for number, source in enumerate(data.sources)}
    order = [[source_numbers[unit.cleaned.job.source], *unit.file_order.values()] for unit in units]
    inputs[ORDER_INPUT] = files.digest(order)
    settings: JsonDict = {
        "dedup": data.dedup,
        "validation": data.validation,
        "max_documents": [source.max_documents for source in data.sources],
        **task_format.cache_settings("dedup", data.sources[0], recipe),
    }
    if benchmarks:
        settings["decontaminate"] = [f"{name} ({key}, search {search.VERSION})" for name, key in benchmarks]
    if earlier:
        held_out = [
            [source_numbers[name], None if source.dedup_version == 1 else source.held_out_chunks]
            for name, source in earlier.items()
        ]
        settings["the text that an earlier run held out"] = files.digest(held_out)[:12]
    make = partial(_make, recipe, units, earlier, workers)
    return Job("dedup", VERSION, recipe.name, "all sources", inputs, settings, make)


def deduped_units(output: Output[DedupCounts], units: list[DedupInput]) -> list[DedupedUnit]:
    """Pair each input of a finished job with its part of the result."""
    per_unit = zip(units, output.counts["units"], strict=True)
    fetch_assignments = partial(output.store.fetch, f"{output.location}/{ASSIGNMENTS_FILE}")
    return [DedupedUnit(unit.cleaned, fetch_assignments, counts) for unit, counts in per_unit]


def _make(
    recipe: Recipe, units: list[DedupInput], earlier: dict[str, PreparedSource], workers: Workers, out: Path
) -> DedupCounts:
    """Assign every row: apply `max_documents`, drop copies, hold some out, then drop near copies and overlap.

    Benchmarks come last, so that `data.decontaminate` does not change the held-out text.
    """
    data = recipe.data
    task_format = TASK_FORMATS[recipe.task]
    scratch_dir = out / "scratch"
    scratch_dir.mkdir()
    table = Table(units, [source.name for source in data.sources], scratch_dir)
    assigner = Assigner(data, units, table, earlier, workers)
    if recipe.task != "translation":
        assigner.drop_copies_of_given()
    if data.dedup != "none":
        assigner.drop_duplicates()
    share = assigner.hold_out(recipe.task_spec, task_format)
    if data.dedup == "near":
        assigner.drop_near_duplicates()
    overlap = {}
    if recipe.task == "translation":
        overlap = assigner.find_overlap(task_format, remove=data.overlap == "remove")
    assigner.drop_contaminated()
    counts = results.write(units, table, task_format, [config.name for config in data.decontaminate], out)
    shutil.rmtree(scratch_dir)
    return {"validation_share": share, "overlap": overlap, "closing_stretches": assigner.stretches, "units": counts}
