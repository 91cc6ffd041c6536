"""A model's sources today, against what its champion has seen: each is split into its old text and its new.

The old part takes over the champion's cached outputs, so a night prepares only the files that are new or have changed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage.cache import StageManifest
from ...storage.formats import manifest
from ...storage.formats.dataset import NEW_SUFFIX, CleanUnit, InputFile, PreparedSource, Refinement
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..data import clean
from ..data.read.listing import list_source
from ..data.refine import stage as refine
from ..data.sources import FileSubset, SourceSelection
from ..runs.create import with_data_of


@dataclass
class NewFiles:
    """The files that a refresh would read."""

    champion: Run
    given: Recipe
    sources: list[SourceConfig] = field(default_factory=list)
    """The old and the new part of each training source."""
    selections: dict[str, SourceSelection] = field(default_factory=dict)
    """What to read of each of those parts."""
    whole_sources: dict[str, SourceSelection] = field(default_factory=dict)
    """What to read of each training source that has any files, to train anew."""
    contents: dict[str, str] = field(default_factory=dict)
    """The content hash of each new file, by name."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The same for the new files that are set aside."""
    names: set[str] = field(default_factory=set)
    """The names of all files that were listed."""

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe of the parts. All old ones come before the new, so that dedup keeps the earlier copy of a text."""
        parts = sorted(self.sources, key=lambda source: source.name.endswith(NEW_SUFFIX))
        held_out = [source for source in self.given.data.sources if source.split != "train"]  # read as they are today
        return with_data_of(self.champion, self.given, parts + held_out)


def _trained_parts(champion: Run, source_name: str) -> list[PreparedSource]:
    """Return the champion's data from one source: its old part and, if it was a refresh itself, its new part."""
    sources = champion.dataset().sources
    return [sources[name] for name in (source_name, source_name + NEW_SUFFIX) if name in sources]


def _comparable_settings(settings: JsonDict, source: SourceConfig) -> JsonDict:
    """Return the clean stage's settings without those that differ from unit to unit, or are not the recipe's."""
    ignored = ("max_documents", "format", "documents") if source.hub else ("max_documents", "format")
    return {key: value for key, value in settings.items() if key not in (*ignored, clean.RULES_SETTING)}


def _reusable_outputs(
    parts: list[PreparedSource], present: set[str] | None, source: SourceConfig, recipe: Recipe, workspace: Workspace
) -> PreparedSource:
    """Merge the champion's clean outputs, less those that are damaged, were filtered otherwise, or hold a lost file.

    `present` has the content hashes of the source's files. If it is None, the source was not listed, and none is gone.
    """
    settings = _comparable_settings(clean.cache_settings(source, recipe) | refine.cache_settings(source), source)

    def is_valid(location: str) -> bool:
        if workspace.find_corruption(location):
            return False
        stored_settings = manifest.require(manifest.fetch(workspace.store, location), StageManifest).settings
        return _comparable_settings(stored_settings, source) == settings

    files: list[InputFile] = []
    units: list[CleanUnit] = []
    for number, part in enumerate(parts, 1):
        # A file that had changed is in both parts, and is taken over once.
        in_later_parts = {file.content for later in parts[number:] for file in later.files}
        is_kept = [
            (present is None or file.content in present) and file.content not in in_later_parts for file in part.files
        ]
        kept_units = [
            unit for unit in part.units if all(is_kept[index] for index in unit.files) and is_valid(unit.folder)
        ]
        kept_indexes = sorted({index for unit in kept_units for index in unit.files})
        new_index = {index: position for position, index in enumerate(kept_indexes, len(files))}
        files += [part.files[index] for index in kept_indexes]
        units += [
            CleanUnit(folder=unit.folder, files=[new_index[index] for index in unit.files]) for unit in kept_units
        ]
    held_out = [chunk for part in parts for chunk in part.held_out_chunks]
    refinement = parts[-1].refinement if units else Refinement()  # which may have had other settings
    update = {"files": files, "units": units, "held_out_chunks": held_out, "refinement": refinement}
    return parts[-1].model_copy(update=update)


def _documents_left(source: SourceConfig, parts: list[PreparedSource]) -> int | None:
    """Return how many more documents `max_documents` allows, or None if there is no limit."""
    duplicates = sum(part.dropped.get(reason, 0) for part in parts for reason in ("duplicate", "near duplicate"))
    refined_away = sum(n for part in parts for reason, n in part.dropped.items() if refine.is_own_reason(reason))
    used = duplicates + refined_away + sum(part.train.documents + part.validation.documents for part in parts)
    return source.max_documents and max(0, source.max_documents - used)


def _add_source(
    found: NewFiles, source: SourceConfig, is_left_out: Callable[[str, str], bool], workspace: Workspace
) -> None:
    """Split one source into its old text and its unseen files."""
    recipe = found.given
    parts = _trained_parts(found.champion, source.name)
    documents_left = _documents_left(source, parts)
    trained_hashes = {file.content for part in parts for file in part.files}
    trained_names = {file.name for part in parts for file in part.files}

    # A source that has reached `max_documents` is listed only if some of its old text must be read again.
    if documents_left == 0:
        reusable = _reusable_outputs(parts, None, source, recipe, workspace)
        if trained_hashes == {file.content for file in reusable.files}:
            found.sources.append(source)
            found.selections[source.name] = found.whole_sources[source.name] = reusable
            return
    listing = list_source(
        source, recipe.folder, workspace, may_be_empty=bool(found.champion.manifest.champion or parts)
    )
    contents = {file.name: file.content for file in listing.files(workspace)}
    found.names |= contents.keys()
    found.left_out |= {name: content for name, content in contents.items() if is_left_out(name, content)}
    contents = {name: content for name, content in contents.items() if name not in found.left_out}
    unseen = {
        name: content for name, content in contents.items() if content not in trained_hashes and documents_left != 0
    }
    if contents:
        found.whole_sources[source.name] = FileSubset(frozenset(contents), listing.commit)

    refinement = None
    if parts:
        reusable = _reusable_outputs(parts, set(contents.values()), source, recipe, workspace)
        refinement = reusable.refinement
        lost_hashes = trained_hashes - {file.content for file in reusable.files}
        # Of a file that has changed, dedup gives this part the rows that the champion has seen.
        to_read = {name for name, content in contents.items() if content in lost_hashes} | (
            unseen.keys() & trained_names
        )
        if to_read or reusable.units:
            order = tuple(file.content for part in parts for file in part.files)
            found.sources.append(source)
            found.selections[source.name] = (
                FileSubset(frozenset(to_read), listing.commit, reusable, refinement, order) if to_read else reusable
            )
    if unseen:
        new_part = source.replace(name=source.name + NEW_SUFFIX, max_documents=documents_left)
        found.sources.append(new_part)
        found.selections[new_part.name] = FileSubset(frozenset(unseen), listing.commit, None, refinement)
        found.contents |= unseen


def find_new_files(
    recipe: Recipe, champion: Run, is_left_out: Callable[[str, str], bool], workspace: Workspace
) -> NewFiles:
    """List and hash a model's files, and prepare nothing. `is_left_out` takes a file's name and content hash."""
    trained_sources = champion.dataset().sources.values()
    workspace.store.prefetch_manifests(unit.folder for source in trained_sources for unit in source.units)
    found = NewFiles(champion, recipe)
    for source in recipe.data.training_sources:
        _add_source(found, source, is_left_out, workspace)
    workspace.stat_cache.save()
    return found
