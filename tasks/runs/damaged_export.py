"""Taking away a run's damaged export, so that it is written again from its checkpoint."""

import logging
import time

from ...errors import KilnError
from ...recipes.schema import Recipe
from ...storage.formats import manifest
from ...storage.formats.export import CARD
from ...storage.run.folder import EXPORT_RECORD, Run
from ...storage.workspace import Workspace
from .resume import require_same_experiment

log = logging.getLogger(__name__)


def _discard_export(run: Run, corruption: str) -> None:
    """Take a damaged export away, so that it is written again. Raise if it could not be."""
    record = run.record(EXPORT_RECORD).read()
    steps = (record["averaged"] or [record["step"]]) if record else []
    if any(map(run.checkpoints.find_corruption, {run.last_step, *steps})):
        raise KilnError(f"{run.location}/export: {corruption}, and its checkpoint is lost too. {run.way_out}")
    log.warning("%s/export: %s; exporting it again", run.location, corruption)
    with run.lease.hold():
        if run.verdict.find_damage():  # the export is what tells that the run was promoted
            run.verdict.mend()
        if run.store.holds_whole_cache:  # in a folder, its user may have edited it or added to it
            aside = run.export_path.rename(run.folder / f"damaged-export-{time.strftime('%Y%m%d-%H%M%S')}")
            log.warning("the old one is now %s, and can be deleted", aside)
        run.store.delete(f"{run.key}/export")


def discard_damaged_exports(recipe: Recipe, workspace: Workspace) -> None:
    """Leave each of a recipe's runs whose export is damaged with the export still to do.

    Like the cache, an export is taken on trust while its timestamps show no change.
    """
    runs = [workspace.run(stage.name) for stage in recipe.stages()]
    for run in filter(Run.is_finished, runs):
        if corruption := manifest.check(run.store, f"{run.key}/export", workspace.stat_cache, editable=CARD):
            if runs[0].exists():
                require_same_experiment(runs[0], recipe)  # a command that is refused must change nothing
            _discard_export(run, corruption)
