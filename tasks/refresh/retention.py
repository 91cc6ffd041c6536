"""What a refresh deletes, so that the disk stays bounded with nobody running `gc`.

A retired run keeps its records and any export. It loses its checkpoints, and no longer keeps its data in the cache.
"""

from contextlib import suppress

from ...storage import upgrade
from ...storage.cache import Cache
from ...storage.damage import skipping_damaged
from ...storage.formats import manifest
from ...storage.formats.manifest import Manifest
from ...storage.lease import LeaseHeld
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..runs.needs import needed_bases, needed_outputs, outputs_of
from .pool import Pool


def thin_checkpoints(run: Run) -> None:
    """Under `checkpoint.keep: auto`, leave finished adapters only the checkpoint that they exported."""
    if run.is_finished() and run.has_adapters() and run.recipe().checkpoint.keep == "auto":
        with suppress(LeaseHeld):
            run.delete_parts(run.checkpoints.keys_besides([run.as_parent().step]))


def _retire(run: Run) -> None:
    """Delete what only further training would need, and mark the run as retired."""
    checkpoints = run.checkpoints.keys_besides([])
    keys = [*checkpoints, run.new_text.key]
    if len(checkpoints) == len(run.checkpoints.steps()):  # or a fork of a milestone may need it
        keys.append(f"{run.key}/origin")
    if run.is_declined():
        keys.append(run.held_out.key)
    run.delete_parts(keys)
    run.retirement.write(True)


def clear_away(model_name: str, keep: int, pool: Pool, workspace: Workspace) -> None:
    """Retire the declined runs and all but the last `keep` champions, and delete the cached outputs that this frees."""
    runs = []
    for run in workspace.runs_of(model_name):
        with skipping_damaged():  # such a run keeps all that it has, and does not count
            if run.has_ended():
                run.require_whole()
                runs.append(run)
    champion = workspace.champion(model_name)
    champions = [run for run in runs if not run.is_declined()]
    champions.sort(key=lambda run: champion is not None and run.name == champion.name)
    kept = {run.name for run in champions[-keep:]}
    for run in runs:
        if run.name not in kept and run.manifest.may_retire and run.retirement.read() is None:
            released = outputs_of(run, workspace) | set(filter(None, [run.manifest.base_folder]))
            pool.update(superseded_outputs=sorted({*pool.record.superseded_outputs, *released}))
            with suppress(LeaseHeld):  # the next night tries again
                _retire(run)
    if pool.record.superseded_outputs:
        with skipping_damaged():
            _delete_unused(pool, workspace)


def _delete_unused(pool: Pool, workspace: Workspace) -> None:
    """Delete the superseded outputs that nothing needs, unless another process is preparing data."""
    with workspace.excluding_cache_users() as cache_is_idle:
        if not cache_is_idle:
            return
        needed = needed_outputs(workspace, Cache(workspace)) | needed_bases(workspace)
        for key in set(pool.record.superseded_outputs) - needed:
            made = manifest.read(manifest.fetch(workspace.store, key), Manifest)
            # What an earlier release stored goes only by `gc`.
            if made and made.format_version == upgrade.FORMAT_VERSION:
                workspace.store.delete(key)
        workspace.stat_cache.forget_deleted_files()
        workspace.stat_cache.save()
    pool.update(superseded_outputs=[])
