"""`lmkiln gc --verify`: checking every stored file against its hash or its checksum."""

from collections.abc import Iterator
from contextlib import suppress

from ...errors import Damaged
from ...storage.cache import STAGES, Cache
from ...storage.formats import manifest
from ...storage.json_record import JsonRecord
from ...storage.run.folder import Run
from ...storage.run.study import Study, text_records
from ...storage.store import Store
from ...storage.workspace import Workspace
from .. import progress


def all_records(workspace: Workspace) -> Iterator[JsonRecord]:
    """Yield the records of the workspace, its studies and its runs."""
    yield from workspace.records()
    yield from text_records(workspace.store)
    for study in Study.all(workspace.store):
        yield from study.records()
    for run in workspace.runs():
        yield from run.records()


def folders_of_runs(workspace: Workspace) -> list[str]:
    """Return the keys of the folders that have manifests, outside the cache."""
    store = workspace.store
    keys = list(store.list("bases", "[!.]*"))
    for run in workspace.all_runs():
        keys += [run.key, *store.list(run.key, "checkpoints/step-*")]
        keys += store.list(run.key, "export")
        with suppress(Damaged):  # the run's own folder is checked
            keys += filter(None, [run.sealed_init_model()])
    return list(dict.fromkeys(keys))


def damaged_folders(keys: list[str], store: Store) -> dict[str, str]:
    """Hash every file that a manifest lists, whatever its timestamps say. Return each bad folder's problem, by key."""
    problems = {}
    with progress.bar("verifying", len(keys), log_every_seconds=10) as update_bar:
        for count, key in enumerate(keys, 1):
            with suppress(FileNotFoundError):  # a live run prunes its checkpoints
                store.evict(key)  # it is the stored files that count, and not this machine's copies
                if (problem := manifest.find_corruption(store.fetch(key))) and store.exists(key):
                    problems[key] = problem
                store.evict(key)
            update_bar(count, f"{count}/{len(keys)}")
    return problems


def damage_beside_records(run: Run) -> Iterator[Damaged]:
    """Yield the damage to a run's manifest, its recipe and its logs, which are no JsonRecords; or a lost export."""
    try:
        run.require_whole_recipe()
        run.require_weights()
    except Damaged as damage:
        yield damage
    yield from (log.damage() for log in run.cut_logs())
    yield from (log.damage() for log in (run.metrics, run.samples) if log.has_damaged_line())


def find_damage(workspace: Workspace) -> dict[str, str]:
    """Return the problem of each damaged folder and record, by key."""
    found = [damage for record in all_records(workspace) if (damage := record.find_damage())]
    found += [damage for run in workspace.runs() for damage in damage_beside_records(run)]
    of_records = {damage.path.removeprefix(f"{workspace.location}/"): f"it is {damage.problem}" for damage in found}
    outputs = [location for stage in STAGES for location in Cache(workspace).locations(stage)]
    return damaged_folders([*outputs, *folders_of_runs(workspace)], workspace.store) | of_records
