"""What a refresh deletes, so that the disk stays bounded with nobody running `gc`.

A retired run keeps its records and any export. It loses its checkpoints, and no longer keeps its data in the cache.
"""

from contextlib import suppress

from ...storage import upgrade
from ...storage.cache import Cache
from ...storage.lease import LeaseHeld
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..runs.needs import needed_outputs, outputs_of
from .pool import Pool


def thin_checkpoints(run: Run) -> None:
    """Under `checkpoint.keep: auto`, leave finished adapters only the checkpoint that they exported."""
    if run.is_finished() and run.has_adapters() and run.recipe().checkpoint.keep == "auto":
        with suppress(LeaseHeld):
            run.delete_parts(run.checkpoints.keys_besides([run.as_parent().step]))


def _retire(run: Run) -> None:
    """Delete what only further training would need, and mark the run as retired."""
    keys = [*run.checkpoints.keys_besides([]), f"{run.key}/origin", run.new_text.key]
    if run.is_declined():
        keys.append(run.held_out.key)
    run.delete_parts(keys)
    run.retirement.write(True)


def clear_away(model_name: str, keep: int, pool: Pool, workspace: Workspace) -> None:
    """Retire the declined runs and all but the last `keep` champions, and delete the cached outputs that this frees."""
    runs = [run for run in workspace.runs_of(model_name) if run.has_ended()]
    champion = workspace.champion(model_name)
    champions = [run for run in runs if not run.is_declined()]
    champions.sort(key=lambda run: champion is not None and run.name == champion.name)
    kept = {run.name for run in champions[-keep:]}
    for run in runs:
        if run.name not in kept and run.manifest.may_retire and run.retirement.read() is None:
            pool.update(superseded_outputs=sorted({*pool.record.superseded_outputs, *outputs_of(run, workspace)}))
            with suppress(LeaseHeld):  # the next night tries again
                _retire(run)
    if pool.record.superseded_outputs:
        _delete_unused(pool, workspace)


def _delete_unused(pool: Pool, workspace: Workspace) -> None:
    """Delete the superseded outputs that nothing needs, unless another process is preparing data."""
    cache = Cache(workspace)
    with workspace.excluding_cache_users() as cache_is_idle:
        if not cache_is_idle:
            return
        for location in set(pool.record.superseded_outputs) - needed_outputs(workspace, cache):
            made = cache.manifest(location)
            if (
                made and made.format_version == upgrade.FORMAT_VERSION
            ):  # what an earlier release stored goes only by `gc`
                workspace.store.delete(location)
        workspace.stat_cache.forget_deleted_files()
        workspace.stat_cache.save()
    pool.update(superseded_outputs=[])
