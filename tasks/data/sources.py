"""From a recipe's sources to their clean outputs, and the checks of sources that need no preparing."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

from ...errors import InputError
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage.formats.dataset import InputFile, PreparedSource, Refinement
from ...storage.workspace import Workspace
from . import clean
from .clean_output import CleanOutput
from .filters import language
from .filters.registry import load_user_filter
from .jobs import JobRunner
from .read.listing import Listing, list_source
from .read.rows import missing_column_error
from .read.work_units import WorkUnit, work_units
from .refine.examples import LikeFiles
from .refine.stage import refine
from .sample import first_rows
from .task_formats import TASK_FORMATS
from .task_formats.base import TaskFormat, why_bad
from .workers import worker_count

_SHOWN_REASONS = 10


@dataclass(frozen=True)
class FileSubset:
    """Some of a source's files, by name; for a Hub dataset, at this commit."""

    names: frozenset[str]
    commit: str | None
    preceded_by: PreparedSource | None = None
    """What a run made of this source. Its clean outputs come before these files, and its held-out text stays so."""
    refinement: Refinement | None = None
    """What a run learnt of this source's boilerplate and quality, by which these files are judged too."""
    order: tuple[str, ...] = ()
    """The content hashes of a run's files as it read them. A file that is read again takes its old place."""


SourceSelection = FileSubset | PreparedSource
"""What to take of a source in place of all its files. A PreparedSource stands for its existing clean outputs."""


@dataclass(frozen=True)
class CleanedSource:
    """The clean stage's result for one source."""

    commit: str | None
    files: list[InputFile]
    """In reading order."""
    outputs: list[CleanOutput]
    unrefined: list[CleanOutput]
    """The outputs as they were before `boilerplate` and `classifier`."""
    file_indexes: list[list[int]]
    """For each output, the indexes into `files` of the files that it was read from."""
    refinement: Refinement
    notes: list[str]
    """Sentences on the files that are left out of the source's folders."""
    earlier: PreparedSource | None = None
    """What a run made of this source, if its outputs are taken over."""

    def appended_to(self, first: "CleanedSource") -> "CleanedSource":
        shifted = [[index + len(first.files) for index in indexes] for indexes in self.file_indexes]
        return replace(
            self,
            files=first.files + self.files,
            outputs=first.outputs + self.outputs,
            unrefined=first.unrefined + self.unrefined,
            file_indexes=first.file_indexes + shifted,
            earlier=first.earlier,
        )

    def in_order(self, contents: tuple[str, ...]) -> "CleanedSource":
        """Return this with the files of these content hashes first, in that order, and the outputs likewise."""
        places = {content: place for place, content in enumerate(contents)}
        ranks = [places.get(file.content, len(contents)) for file in self.files]
        files = sorted(range(len(ranks)), key=ranks.__getitem__)
        new_index = {index: position for position, index in enumerate(files)}
        units = sorted(range(len(self.outputs)), key=lambda unit: min(ranks[own] for own in self.file_indexes[unit]))
        return replace(
            self,
            files=[self.files[index] for index in files],
            outputs=[self.outputs[unit] for unit in units],
            unrefined=[self.unrefined[unit] for unit in units],
            file_indexes=[[new_index[index] for index in self.file_indexes[unit]] for unit in units],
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
        for config in (source, source.like_source()):
            if config and _is_local(config):
                list_source(config, recipe.folder, workspace)


def _is_local(source: SourceConfig) -> bool:
    return not source.hub and not any("://" in location for location in source.locations)


def check_first_rows(source: SourceConfig, recipe: Recipe, workspace: Workspace) -> None:
    """Raise if a source's first rows all lack the task's columns, its only file has no rows, or its `like` is unfit."""
    if source.classifier:
        LikeFiles(source, recipe.folder, workspace).check()
    task_format = TASK_FORMATS[recipe.task]
    listing = list_source(source, recipe.folder, workspace)
    file = next(listing.files(workspace))
    text_columns = task_format.input_columns(source)[:1]

    first = first_rows(file, listing.source, text_columns, [])
    if len(listing.urls) == 1:
        if not first:
            raise InputError(f"source {source.name!r} gives no documents from {file.name}: there are none")
        if source.max_bad_share < 1 and all(row.is_bad for _, row in first):
            member_name, row = first[0]
            raise InputError(f"{member_name}, line {row.line}: {row.problem}")
    rows = [row for _, row in first if not row.problem]
    if not rows:
        return
    if text_columns:
        if not any(row.has(text_columns[0]) for row in rows):
            raise missing_column_error(file, text_columns[0], list(rows[0].flat_cells()))
    elif all(problems := [why_bad(partial(list, task_format.parse(row, source))) for row in rows]):
        raise InputError(f"{file.name}: {problems[0]}")


def clean_sources(
    recipe: Recipe, task_format: TaskFormat, runner: JobRunner, selections: dict[str, SourceSelection]
) -> dict[str, CleanedSource]:
    """Run the clean stage over every source, or over its selection, and return the results in the recipe's order."""
    listings = {}
    for source in recipe.data.sources:
        selection = selections.get(source.name)
        if not isinstance(selection, PreparedSource):
            listings[source.name] = _list_files(source, selection, recipe, runner.workspace)

    # The jobs of all sources without `max_documents` are submitted together, to keep the workers busy.
    unlimited = {name: listing for name, listing in listings.items() if not listing.source.max_documents}
    all_units = {name: list(work_units(listing, runner.workspace)) for name, listing in unlimited.items()}
    jobs = [
        job
        for name, units in all_units.items()
        for job in clean.jobs(listings[name].source, units, recipe, task_format)
    ]
    all_outputs = runner.run(jobs)

    results = {}
    for source in recipe.data.sources:
        name = source.name
        selection = selections.get(name)
        if isinstance(selection, PreparedSource):
            results[name] = _taken_over(selection, name, runner)
            continue
        if source.max_documents:
            units, outputs = _clean_until(source.max_documents, listings[name], recipe, task_format, runner)
        else:
            units, outputs = all_units[name], [output for output in all_outputs if output.job.source == name]
        listing = listings[name]
        learnt = selection.refinement if selection else None
        refined, refinement = refine(outputs, listing.source, recipe, runner, learnt)
        files, indexes = _files_of(units)
        results[name] = CleanedSource(listing.commit, files, refined, outputs, indexes, refinement, listing.notes)
        if selection and selection.preceded_by:
            taken_over = _taken_over(selection.preceded_by, name, runner)
            results[name] = results[name].appended_to(taken_over).in_order(selection.order)
    return results


def existing_outputs(prepared: PreparedSource, name: str, runner: JobRunner) -> list[CleanOutput]:
    """Return the clean outputs that a source was made from, which must be intact."""
    return runner.existing([unit.folder for unit in prepared.units], name)


def _taken_over(prepared: PreparedSource, name: str, runner: JobRunner) -> CleanedSource:
    outputs = existing_outputs(prepared, name, runner)
    indexes = [unit.files for unit in prepared.units]
    return CleanedSource(prepared.commit, prepared.files, outputs, outputs, indexes, prepared.refinement, [], prepared)


def _list_files(source: SourceConfig, subset: FileSubset | None, recipe: Recipe, workspace: Workspace) -> Listing:
    """Check the source's languages, and list its files: all of them, or the subset."""
    for config in source.languages:
        language.require_detectable(config, source.name)
    if subset and source.hub:
        source = source.replace(hub=source.hub.replace(revision=subset.commit))
    listing = list_source(source, recipe.folder, workspace, may_be_empty=subset is not None)
    return listing.only(subset.names) if subset else listing


def _files_of(units: list[WorkUnit]) -> tuple[list[InputFile], list[list[int]]]:
    """Return the units' files in reading order, and for each unit the indexes of its files."""
    contents = {file.name: file.content for unit in units for file in unit.slices}
    indexes = {name: index for index, name in enumerate(sorted(contents))}
    files = [InputFile(name=name, content=contents[name]) for name in indexes]
    return files, [[indexes[file.name] for file in unit.slices] for unit in units]


def _clean_until(
    limit: int, listing: Listing, recipe: Recipe, task_format: TaskFormat, runner: JobRunner
) -> tuple[list[WorkUnit], list[CleanOutput]]:
    """Clean a source's units until they have kept `limit` documents. Return those units, and their outputs.

    The units run in waves. A wave is no larger than is sure to be needed, judging by the most documents per byte so
    far. Past one unit for each worker, it at most doubles the units, in case later ones are denser.
    """
    remaining = work_units(listing, runner.workspace)
    units = []
    for unit in remaining:  # groups of small files come first, and are all needed, since any may have the first file
        if not unit.grouped:
            remaining = chain([unit], remaining)
            break
        units.append(unit)
    outputs = runner.run(clean.jobs(listing.source, units, recipe, task_format))
    kept = 0
    density = 0.0
    while kept < limit:
        most_units = max(worker_count(recipe.compute), len(units)) if density else 1
        wave = []
        expected = 0.0
        for unit in islice(remaining, most_units):
            wave.append(unit)
            expected += density * unit.text_size
            if kept + expected >= limit:
                break
        if not wave:
            break
        for unit, output in zip(wave, runner.run(clean.jobs(listing.source, wave, recipe, task_format)), strict=True):
            if kept >= limit:  # what a wave overshoots is left out, or the counts would depend on the workers
                break
            units.append(unit)
            outputs.append(output)
            if not output.cached:  # a dry run, which cannot know how many more it would take
                return units, outputs
            density = max(density, output.counts["documents"] / max(1, unit.text_size))
            kept += output.counts["documents"]
    return units, outputs


def format_counts(counts: Counter[str]) -> str:
    """Return counts by reason as text, such as `12 too short, 3 empty`. A user's filter may give thousands."""
    shown = dict(counts.most_common(_SHOWN_REASONS))
    parts = [f"{count:,} {reason}" for reason, count in shown.items()]
    if others := len(counts) - len(shown):
        parts.append(f"and {counts.total() - sum(shown.values()):,} for {others:,} other reasons")
    return ", ".join(parts)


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
