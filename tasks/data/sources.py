"""From a recipe's sources to their clean outputs, and the checks of sources that need no preparing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice

from ...errors import InputError
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage.cache import CLEAN_STAGES, Job, RunJobs, job_of_existing_output
from ...storage.formats.dataset import InputFile, PreparedSource, Refinement
from ...storage.workspace import Workspace
from . import clean
from .clean_output import CleanCounts, CleanOutput
from .filters import language
from .filters.registry import load_user_filter
from .read.listing import Listing, list_source
from .read.rows import missing_column_error
from .read.work_units import WorkUnit, work_units
from .refine.examples import check_like
from .refine.stage import Refiner
from .sample import first_rows
from .task_formats.base import why_bad
from .task_formats.registry import TASK_FORMATS
from .workers import worker_count


@dataclass(frozen=True)
class FileSubset:
    """Some of a source's files, by name; for a Hub dataset, at this commit."""

    names: frozenset[str]
    commit: str | None
    preceded_by: PreparedSource | None = None
    """What a run made of this source. Its clean outputs come before these files, and its held-out text stays so."""
    refinement: Refinement | None = None
    """What a run learnt of this source's boilerplate and quality, by which these files are judged too."""


SourceSelection = FileSubset | PreparedSource
"""What to take of a source in place of all its files. A PreparedSource stands for its existing clean outputs."""


@dataclass(frozen=True)
class CleanedSource:
    """The clean stage's result for one source."""

    commit: str | None
    files: list[InputFile]
    """In reading order."""
    outputs: list[CleanOutput]
    file_indexes: list[list[int]]
    """For each output, the indexes into `files` of those that it was read from."""
    earlier: PreparedSource | None = None
    """What a run made of this source, if it is taken over from one."""
    notes: list[str] = field(default_factory=list)
    """The listing's."""
    refinement: Refinement = field(default_factory=Refinement)
    unrefined: list[CleanOutput] = field(default_factory=list)
    """The outputs as they were read, before `boilerplate` and `classifier`."""

    def appended_to(self, earlier: "CleanedSource") -> "CleanedSource":
        shifted = [[index + len(earlier.files) for index in indexes] for indexes in self.file_indexes]
        files = earlier.files + self.files
        outputs = earlier.outputs + self.outputs
        return replace(
            self,
            files=files,
            outputs=outputs,
            file_indexes=earlier.file_indexes + shifted,
            earlier=earlier.earlier,
            unrefined=earlier.unrefined + self.unrefined,
        )


@dataclass(frozen=True)
class _InProgress:
    """A source that is being read: the units so far, and the output of each."""

    listing: Listing
    units: list[WorkUnit] = field(default_factory=list)
    outputs: list[CleanOutput] = field(default_factory=list)

    def jobs(self, units: list[WorkUnit], recipe: Recipe) -> list[Job[CleanCounts]]:
        settings = clean.cache_settings(self.listing.source, recipe)
        return [clean.job(self.listing.source, unit, settings, recipe) for unit in units]

    def result(self, refiner: Refiner) -> CleanedSource:
        contents = {file.name: file.content for unit in self.units for file in unit.slices}
        indexes = {name: index for index, name in enumerate(sorted(contents))}
        files = [InputFile(name=name, content=contents[name]) for name in indexes]
        file_indexes = [[indexes[file.name] for file in unit.slices] for unit in self.units]
        outputs = refiner.refined(self.outputs)
        listing = self.listing
        return CleanedSource(
            listing.commit, files, outputs, file_indexes, None, listing.notes, refiner.record, self.outputs
        )


def check_sources(recipe: Recipe, workspace: Workspace) -> None:
    """Raise for the faults that show without reading or fetching anything: missing local files and broken filters."""
    if not recipe.data.training_sources:
        raise InputError("data.sources: every source has a `split` of validation or test, so none is left to train on")
    for source in recipe.data.sources:
        for name in source.filters:
            load_user_filter(name, recipe.code_folder)
        if source.source and source.source.lower() == str(source.target).lower() and not source.is_aligned_files:
            raise InputError(f"source {source.name!r}: `source` and `target` are the same column")
        for config in filter(None, (source, source.like_source())):
            if _is_local(config):
                list_source(config, recipe.folder, workspace)


def check_first_rows(source: SourceConfig, recipe: Recipe, workspace: Workspace) -> None:
    """Raise if a source's first rows all lack the task's columns, its only file has no rows, or its `like` is unfit."""
    if source.classifier and (like := source.like_source()):
        check_like(list_source(like, recipe.folder, workspace).all_files(workspace), like, source.classifier.label)
    task_format = TASK_FORMATS[recipe.task]
    listing = list_source(source, recipe.folder, workspace)
    file = next(listing.files(workspace))
    text_column = task_format.input_columns(source)[:1]

    first = first_rows(file, listing.source, text_column, [])
    if not first and len(listing.urls) == 1:
        raise InputError(f"source {source.name!r} gives no documents from {file.name}: there are none")
    if len(listing.urls) == 1 and source.max_bad_share < 1 and all(row.is_bad for _, row in first):
        raise InputError(f"{first[0][0]}, line {first[0][1].line}: {first[0][1].problem}")
    if not (rows := [row for _, row in first if not row.problem]):
        return
    if text_column:
        if not any(row.has(text_column[0]) for row in rows):
            raise missing_column_error(file, text_column[0], list(rows[0].flat_cells()))
    elif all(problems := [why_bad(partial(list, task_format.parse(row, source))) for row in rows]):
        raise InputError(f"{file.name}: {problems[0]}")


def _is_local(source: SourceConfig) -> bool:
    return not source.hub and not any("://" in str(pattern) for pattern in (*source.files, source.source))


def existing_outputs(prepared: PreparedSource, name: str, workspace: Workspace, run_jobs: RunJobs) -> list[CleanOutput]:
    """Return the clean outputs that a source was made from, which must be intact."""
    workspace.survey(*CLEAN_STAGES)
    return run_jobs([job_of_existing_output(workspace.store, unit.folder, name) for unit in prepared.units])


def clean_sources(
    recipe: Recipe, workspace: Workspace, selections: dict[str, SourceSelection], run_jobs: RunJobs
) -> dict[str, CleanedSource]:
    """Run the clean stage over every source, or over its selection, and return the results in the recipe's order."""

    def existing(prepared: PreparedSource, name: str) -> CleanedSource:
        outputs = existing_outputs(prepared, name, workspace, run_jobs)
        indexes = [unit.files for unit in prepared.units]
        return CleanedSource(
            prepared.commit, prepared.files, outputs, indexes, prepared, [], prepared.refinement, outputs
        )

    results = {}
    in_progress = {}
    for source in recipe.data.sources:
        selection = selections.get(source.name)
        if isinstance(selection, PreparedSource):
            results[source.name] = existing(selection, source.name)
        else:
            in_progress[source.name] = _InProgress(_list_selection(source, selection, recipe, workspace))

    # The jobs of all sources without `max_documents` are submitted together, to keep the workers busy.
    unlimited = [reading for reading in in_progress.values() if not reading.listing.source.max_documents]
    for reading in unlimited:
        reading.units.extend(work_units(reading.listing, workspace))
    outputs = iter(run_jobs([job for reading in unlimited for job in reading.jobs(reading.units, recipe)]))
    for reading in unlimited:
        reading.outputs.extend(islice(outputs, len(reading.units)))

    for name, reading in in_progress.items():
        if limit := reading.listing.source.max_documents:
            _clean_until(limit, reading, work_units(reading.listing, workspace), recipe, run_jobs)
        subset = selection if isinstance(selection := selections.get(name), FileSubset) else None
        earlier = subset.refinement if subset else None
        results[name] = reading.result(Refiner(reading.listing.source, recipe, workspace, run_jobs, earlier))
        if subset and subset.preceded_by:
            results[name] = results[name].appended_to(existing(subset.preceded_by, name))
    return {source.name: results[source.name] for source in recipe.data.sources}


def _list_selection(source: SourceConfig, subset: FileSubset | None, recipe: Recipe, workspace: Workspace) -> Listing:
    """Check the source's languages, and list its files: all of them, or the subset."""
    for config in source.languages:
        language.require_detectable(config, source.name)
    if subset and source.hub:
        source = source.model_copy(update={"hub": source.hub.model_copy(update={"revision": subset.commit})})
    listing = list_source(source, recipe.folder, workspace)
    return listing.only(subset.names) if subset else listing


def _clean_until(
    limit: int, reading: _InProgress, units: Iterator[WorkUnit], recipe: Recipe, run_jobs: RunJobs
) -> None:
    """Clean units until they have kept `limit` documents.

    They run in waves no larger than is sure to be needed, judging by the most documents per byte so far. Past one for
    each worker, a wave at most doubles the units, in case later ones are denser. Groups of small files come first, and
    are all needed, since any may have the first file.
    """
    for unit in units:
        if not unit.grouped:
            units = chain([unit], units)
            break
        reading.units.append(unit)
    reading.outputs.extend(run_jobs(reading.jobs(reading.units, recipe)))
    kept = 0
    density = 0.0
    while kept < limit:
        most_units = max(worker_count(recipe.compute), len(reading.units)) if density else 1
        wave = []
        expected = 0.0
        for unit in islice(units, most_units):
            wave.append(unit)
            expected += density * unit.text_size
            if kept + expected >= limit:
                break
        if not wave:
            return
        for unit, output in zip(wave, run_jobs(reading.jobs(wave, recipe)), strict=True):
            if kept < limit:  # what a wave overshoots is left out, or the counts would depend on the workers
                reading.units.append(unit)
                reading.outputs.append(output)
                if not output.cached:  # a dry run, which cannot know how many more it would take
                    return
                density = max(density, output.counts["documents"] / max(1, unit.text_size))
                kept += output.counts["documents"]


def format_counts(counts: Counter[str]) -> str:
    """Return counts by reason as text, such as `12 too short, 3 empty`."""
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())


def require_documents(name: str, cleaned: CleanedSource) -> None:
    """Raise an InputError that says why, if the clean stage kept nothing of a source."""
    if any(output.counts["kept"] for output in cleaned.outputs):
        return
    dropped: Counter[str] = Counter()
    languages: Counter[str] = Counter()
    for output in cleaned.outputs:
        dropped.update(output.counts["dropped"])
        languages.update(output.counts["other_languages"])
    names = ", ".join(file.name for file in cleaned.files[:3]) + (", …" if len(cleaned.files) > 3 else "")
    why = f"all were dropped ({format_counts(dropped)})" if dropped else "there are none"
    hint = f". The languages there: {', '.join(code for code, _ in languages.most_common(30))}" if languages else ""
    raise InputError(f"source {name!r} gives no documents from {names}: {why}{hint}")
