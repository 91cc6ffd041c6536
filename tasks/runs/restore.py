"""Making a run's shards and benchmarks again when some are missing or damaged."""

import logging
from posixpath import dirname

from ...errors import InputError
from ...recipes.schema import Recipe
from ...storage import files
from ...storage.formats import manifest
from ...storage.formats.dataset import Dataset, PreparedSource
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..data.ancestry import Ancestry
from ..data.benchmarks.report import overlap_sentence
from ..data.prepare import pack_benchmarks, prepare
from ..data.sources import FileSubset, SourceSelection
from ..data.workers import Workers
from .create import with_data_of

log = logging.getLogger(__name__)


def data_is_intact(dataset: Dataset, workspace: Workspace) -> bool:
    """Whether all of the dataset's shards are in the cache, and match their hashes."""
    intact = workspace.are_intact(dataset.shard_folders())
    workspace.stat_cache.save()
    return intact


def _reported_damage(run: Run) -> str | None:
    """Return the key of the pack output that the last attempt or job could not read, if that is how it ended."""
    last = run.last_launch()
    ending = last.read().ending if last else None
    return ending.damaged_output if ending else None


def _selection(source: PreparedSource, workspace: Workspace) -> SourceSelection:
    """Return a source's cleaned text or, if that is damaged too, its files."""
    if workspace.are_intact([unit.folder for unit in source.units]):
        return source
    nothing_cleaned = source.model_copy(update={"files": [], "units": []})
    names = frozenset(file.name for file in source.files)
    order = tuple(file.content for file in source.files)
    return FileSubset(names, source.commit, nothing_cleaned, source.refinement, order)


def _replacements(pinned: PreparedSource, remade: PreparedSource) -> dict[str, str]:
    """Map each pinned pack output to the new one, if the files and the counts of all shards are the same.

    Their keys may differ, since a cache key covers the version of lmkiln's stage.
    """
    old = [shard for split in pinned.splits.values() for shard in split.shards]
    new = [shard for split in remade.splits.values() for shard in split.shards]
    same_files = {file.content for file in pinned.files} == {file.content for file in remade.files}
    old_counts, new_counts = ([shard.model_dump(exclude={"path"}) for shard in shards] for shards in (old, new))
    if not same_files or old_counts != new_counts:
        return {}
    return {dirname(lost.path): dirname(made.path) for lost, made in zip(old, new, strict=True)}


def may_lack_shards(run: Run) -> bool:
    """Whether to check the shards. Downloading them is slow, so do that only after an attempt has reported damage."""
    return run.store.holds_whole_cache or _reported_damage(run) is not None


def restore_shards(run: Run, workspace: Workspace, workers: Workers | None = None) -> None:
    """Rebuild what is missing or damaged of a run's shards: from its cleaned text, or failing that from its files."""
    dataset = run.dataset()
    suspect = _reported_damage(run)
    if suspect and suspect in dataset.shard_folders() and manifest.verify(workspace.store, suspect):
        workspace.store.delete(suspect)  # its timestamps may not show the damage, and the check below trusts them
    if data_is_intact(dataset, workspace):
        return
    log.warning("some of the run's shards are missing or damaged; making them again")
    recipe = run.located_recipe()
    recipe = with_data_of(run, recipe, recipe.data.sources)
    recipe = recipe.with_values({"eval.benchmarks": []})
    packed = list(dataset.decontaminated.values())
    selections = {source.name: _selection(dataset.sources[source.name], workspace) for source in recipe.data.sources}
    with workspace.using_cache():
        remade = prepare(
            recipe,
            workspace,
            workers or Workers(),
            selections=selections,
            packed=packed,
            ancestry=Ancestry.pinned_by(run),
        )
        for name, source in remade.built_dataset.sources.items():
            for location, replacement in _replacements(dataset.sources[name], source).items():
                if workspace.find_corruption(location):
                    with workspace.store.publish(location) as staging_dir:
                        files.copy_contents(workspace.store.fetch(replacement), staging_dir)
    if not data_is_intact(dataset, workspace):
        raise InputError(
            f"the shards of {run.name} are gone, and its files have changed. Restore them, or use a new name. "
            "If they have not changed, this release reads them better than the one that made the run"
        )


def lacks_benchmarks(run: Run, recipe: Recipe, workspace: Workspace) -> bool:
    """Whether the recipe's benchmarks differ from the run's, or the cache has lost some of them."""
    packed = run.benchmarks().values()
    wanted = [config.model_dump(mode="json") for config in recipe.eval.benchmarks]
    has_changed = [record.config for record in packed] != wanted
    return has_changed or any(workspace.find_corruption(record.folder) for record in packed)


def update_benchmarks(run: Run, recipe: Recipe, workspace: Workspace, workers: Workers) -> None:
    """Give the run the recipe's benchmarks. A benchmark whose entry is unchanged keeps its questions."""
    restore_shards(run, workspace, workers)  # the search for overlap needs them
    earlier = run.benchmarks()
    with workspace.using_cache():
        packed = pack_benchmarks(recipe, run.dataset(), list(earlier.values()), workspace, workers)
        run.write_benchmarks(packed)
    for name, record in packed.items():
        if name in earlier and earlier[name].identity != record.identity:
            log.warning("the questions or the shots of %s have changed, so its scores from here on are others", name)
        log.info("%s", overlap_sentence(name, record))
