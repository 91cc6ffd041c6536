"""The files that `--data` names, as sources."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from ...errors import InputError
from ...recipes.fields import JsonDict
from ...recipes.tasks import TASKS
from ...storage.workspace import Workspace
from ..data.detect import Detected, detect
from .models import plain_text_task

log = logging.getLogger(__name__)


def _detect_for(task: str, paths: Sequence[str], workspace: Workspace) -> list[Detected]:
    """A chat model scores plain text too."""
    try:
        return detect(paths, workspace, task)
    except InputError:
        with suppress(InputError):
            if (
                TASKS[task].scores_benchmarks
                and (detected := detect(paths, workspace, None))[0].task == plain_text_task()
            ):
                return detected
        raise


def given_sources(paths: Sequence[str], task: str, workspace: Workspace) -> tuple[str, list[JsonDict]]:
    """Return the task under which a model of this one scores the files, and their entries of `data.sources`."""
    detected = _detect_for(task, paths, workspace)
    for source in detected:
        if "files" in source.entry and source.entry.keys() & {"text", "prompt", "source"}:  # which were a guess
            log.warning("%s: scoring %s", source.entry["files"], source.summary)
        for note in (note for note in source.notes if not note.endswith("is trained on")):
            log.warning("%s", note)
    return detected[0].task, [source.entry for source in detected]
