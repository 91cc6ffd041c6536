"""Which of the cache's outputs, and which bases, the runs still need. Both raise Damaged if that is not known."""

from pathlib import Path

from ...storage.cache import Cache, cache_key_of
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..data.dedup.stage import FOR_REFRESH, ORDER_INPUT


def outputs_of(run: Run, workspace: Workspace) -> set[str]:
    """Return the locations of a run's shards, and of the outputs that they were made from.

    Those outputs keep the data stage cached for forks, refreshes and reruns.
    """
    dataset = run.dataset()
    outputs = {dataset.tokenizer, *dataset.shard_folders()}
    outputs |= {unit.folder for source in dataset.sources.values() for unit in source.units}
    outputs |= {folder for source in dataset.sources.values() for folder in source.refinement.all_folders()}
    outputs |= {packed.folder for packed in (*run.benchmarks().values(), *dataset.decontaminated.values())}
    if tokenizer_path := run.manifest.given.get("tokenizer.path"):  # which may point into the cache
        path = (workspace.root / run.manifest.folder / Path(tokenizer_path).expanduser()).resolve()
        folder = path.parent if path.is_file() else path
        if folder.is_relative_to(workspace.root / "cache"):
            outputs.add(folder.relative_to(workspace.root).as_posix())
    return outputs


def needed_bases(workspace: Workspace) -> set[str]:
    """Return the keys of the bases of all runs that have weights, or may get some."""
    runs = (run for run in workspace.all_runs() if not run.is_declined() or run.checkpoints.steps())
    return {run.manifest.base_folder for run in runs if run.manifest.base_folder}


def needed_outputs(workspace: Workspace, cache: Cache) -> set[str]:
    """Return the locations of the outputs of all runs that are not retired, and of all waiting text."""
    needed: set[str] = set()
    names = workspace.refreshed_names()
    in_use = [run for run in workspace.all_runs() if run.retirement.read() is None]
    for run in (*in_use, *filter(None, map(workspace.champion, names))):  # a retired run may be promoted again
        needed |= outputs_of(run, workspace)
    for name in names:
        needed |= set((workspace.pool(name).read_stored() or {}).get("outputs", ()))
    # A dataset does not name these outputs, so keep each one whose inputs are all kept. No refresh is prepared twice.
    inputs = {
        location: {key for label, key in made.inputs.items() if label != ORDER_INPUT}
        for stage in ("dedup", "overlap", "reference")
        for location in cache.locations(stage)
        if (made := cache.manifest(location)) and not made.settings.get(FOR_REFRESH)
    }
    while True:  # some are the inputs of others
        cache_keys = set(map(cache_key_of, needed))
        derived = {location for location, keys in inputs.items() if keys <= cache_keys}
        if derived <= needed:
            return needed
        needed |= derived
