"""`lmkiln.prepare` and `lmkiln.run`: the flows, with a server to report to. What can fail fast does so first."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from ..recipes.schema import Recipe
from ..storage.workspace import Workspace
from ..tasks import pinning, status, tracking
from ..tasks.data.prepare import check_sources
from ..tasks.packages import check_packages
from .connection import connected

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def prepare(
    recipe: PathLike | Recipe,
    workspace: PathLike | None = None,
    overrides: Sequence[str] = (),
    *,
    rebuild: bool = False,
) -> dict[str, Any]:
    """Run the data stage alone. Returns what `lmkiln prepare --json` prints."""
    settings, home = Recipe.given(recipe, overrides), Workspace(workspace)
    check_packages(settings)
    check_sources(settings, home)
    with connected(home):
        from . import pipeline

        return pipeline.prepare(settings, str(home.root), rebuild=rebuild)


def run(recipe: PathLike | Recipe, workspace: PathLike | None = None, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Prepare, train, export and register, or resume doing so. Returns what `lmkiln run --json` prints."""
    settings, home = Recipe.given(recipe, overrides), Workspace(workspace)
    found = home.run(settings.name)
    check_packages(settings)
    if found.exists():
        pinned = pinning.resumed(found, settings)
        if found.is_finished():
            log.info("%s has finished; there is nothing to do", found.name)
            pinning.tell_of_changed_inputs(found, pinned, home)
            if not tracking.is_sent(found):
                tracking.Tracker(found, home).try_to_send()
            return status.describe(found)
        found.lease.require_free()
    else:
        check_sources(settings, home)
        pinning.origin(settings, home)
    if settings.compute.device == "cuda":
        from ..modeling import hardware

        hardware.devices(settings.compute)
    with connected(home):
        from . import pipeline

        return pipeline.pipeline(settings, str(home.root))
