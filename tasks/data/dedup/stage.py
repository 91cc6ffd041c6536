"""The dedup stage's job. There is one for all sources, which hands the search for copies to the workers.

It works on the hash of each row: a document, or a chunk of a long one. Duplicates are found chunk by chunk, so if you
append to a file, only the added text is new.
"""

import shutil
from functools import partial
from pathlib import Path
from typing import TypedDict

from ....recipes.fields import JsonDict
from ....recipes.schema import Recipe
from ....storage import files
from ....storage.cache import Job, Output, keys_of
from ....storage.formats.dataset import PreparedSource
from ..ancestry import Ancestry
from ..task_formats.base import TaskFormat
from ..workers import Workers
from . import results
from .assigner import Assigner
from .inherited import InheritedSplits
from .table import Table
from .units import ASSIGNMENTS_FILE, VALIDATION, DedupedUnit, DedupInput, UnitCounts

VERSION = 2

ORDER_INPUT = "the order of the files"
"""The label of the job's one input that is not a clean output's cache key."""
FOR_REFRESH = "being for a refresh"
"""The setting that marks the job of a refresh."""


class DedupCounts(TypedDict):
    """What the stage reports of its one job."""

    validation_share: float
    overlap: dict[str, int]
    """For each held-out split, how many of its pairs share a sentence with a training pair."""
    closing_stretches: list[int]
    """The indexes of the sources whose end is held out."""
    units: list[UnitCounts]


def job(
    recipe: Recipe,
    task_format: TaskFormat,
    units: list[DedupInput],
    earlier: dict[str, PreparedSource],
    ancestry: Ancestry,
    benchmarks: list[list[str]],
    workers: Workers,
) -> Job[DedupCounts]:
    """Return the stage's one job. Its key covers every clean output, and the order of their files.

    `earlier` has the sources that are taken over from a run, of which the same text must be held out again.
    `benchmarks` has the name and the cache key of each benchmark in `data.decontaminate`.
    """
    data = recipe.data
    inputs = keys_of(unit.cleaned for unit in units)
    source_numbers = {source.name: number for number, source in enumerate(data.sources)}
    order = [[source_numbers[unit.cleaned.job.source], *unit.file_order.values()] for unit in units]
    inputs[ORDER_INPUT] = files.digest(order)
    settings: JsonDict = {
        "dedup": data.dedup,
        "validation": data.validation,
        "max_documents": [source.max_documents for source in data.sources],
        **task_format.cache_settings("dedup", data.sources[0], recipe),
    }
    if task_format.splits_by_prompt:
        settings["the split by prompt"] = True
    if benchmarks:
        search_version = max((unit.search.job.version for unit in units if unit.search), default=1)
        settings["decontaminate"] = [f"{name} ({key}, search {search_version})" for name, key in benchmarks]
    if earlier:
        held_out = [
            [source_numbers[name], None if source.dedup_version == 1 else source.held_out_chunks]
            for name, source in earlier.items()
        ]
        settings["the text that an earlier run held out"] = files.digest(held_out)[:12]
    if ancestry.runs:
        settings["the splits of the runs that it descends from"] = ancestry.digest()
    if ancestry.is_refresh:
        settings[FOR_REFRESH] = True
    make = partial(_make, recipe, task_format, units, earlier, ancestry, workers)
    return Job("dedup", VERSION, recipe.name, "all sources", inputs, settings, make)


def deduped_units(output: Output[DedupCounts], units: list[DedupInput]) -> list[DedupedUnit]:
    """Pair each input of a finished job with its part of the result."""
    per_unit = zip(units, output.counts["units"], strict=True)
    return [DedupedUnit(unit.cleaned, output.fetcher(ASSIGNMENTS_FILE), counts) for unit, counts in per_unit]


def _make(
    recipe: Recipe,
    task_format: TaskFormat,
    units: list[DedupInput],
    earlier: dict[str, PreparedSource],
    ancestry: Ancestry,
    workers: Workers,
    out: Path,
) -> DedupCounts:
    """Assign every row: apply `max_documents`, drop copies, hold some out, then drop near copies and overlap.

    Benchmarks come last, so that `data.decontaminate` does not change the held-out text.
    """
    data = recipe.data
    scratch_dir = out / "scratch"
    scratch_dir.mkdir()
    names = [source.name for source in data.sources]
    table = Table(units, names, scratch_dir)
    assigner = Assigner(recipe, task_format, table, earlier, workers)
    inherited = InheritedSplits(recipe, task_format, table, ancestry) if ancestry.runs else None
    if inherited:
        inherited.separate_new_from_old()
    if recipe.task != "translation":
        assigner.drop_copies_of_given()
    if data.dedup != "none":
        assigner.drop_duplicates()
    shares = assigner.hold_out()
    if inherited:
        inherited.keep_splits(shares)
    if data.dedup == "near":
        assigner.drop_near_duplicates()
    overlap = assigner.find_overlap() if recipe.task == "translation" else {}
    assigner.drop_contaminated()
    counts = results.write(table, recipe, out)
    shutil.rmtree(scratch_dir)
    stretches = [names.index(name) for name in assigner.closing_stretches]
    return {"validation_share": shares[VALIDATION], "overlap": overlap, "closing_stretches": stretches, "units": counts}
