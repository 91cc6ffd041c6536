"""Resuming a run: checking today's recipe and input files against those that it was created with.

A run pins its input files and its experiment: the recipe's task, seed, data, tokenizer, model and train sections.
"""

import json
import logging
import shlex
from typing import Any

from ...errors import InputError, KilnError
from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...storage.damage import warn_once
from ...storage.formats import manifest
from ...storage.formats.dataset import NEW_SUFFIX
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..data.read.listing import list_source

log = logging.getLogger(__name__)

_FORKABLE_PREFIXES = ("train.steps", "train.tokens", "train.epochs", "train.optimizer.lr", "train.schedule.")


def require_intact(run: Run) -> None:
    """Refuse a run whose pinned files are damaged, or whose folder no longer has the name in its recipe."""
    run.require_whole()
    manifest.require_intact(run.folder, run.way_out)
    for cut in run.cut_logs():
        warn_once(str(cut.damage()))
    if (original := run.recipe().name) != run.name:
        raise InputError(
            f"{run.folder} holds the run that was created as {original!r}: the folder was renamed or copied. A run "
            "keeps its name, so give the folder that name again, or go on under a new one with `lmkiln fork`"
        )


def _advice(run: Run, changed: list[str], current: JsonDict) -> str:
    """Return the way out after a change of the experiment: a fork, where one can keep what has been trained."""
    if Workspace(run.store).last_refresh(run.model_name).read():
        return "`lmkiln refresh` trains this recipe anew, and keeps the better model. For a model of its own, rename it"
    if stage := run.manifest.stage:
        return f"Undo that, or use --set then.{stage}.name=NEW, or `lmkiln delete` that run. The stages before it stay"
    if not run.saved_step() or not all(key.startswith(_FORKABLE_PREFIXES) for key in changed):
        return "Undo that, or use --set name=NEW"
    settings = [f"--set={key}={json.dumps(current[key])}" for key in changed if current.get(key) is not None]
    command = shlex.join(["lmkiln", "fork", run.name, f"{run.name}-continued", f"--step={run.saved_step()}", *settings])
    return f"To go on from step {run.saved_step():,} with that: {command}\nTo start again: --set name=NEW"


def changed_keys(recipe: Recipe, given: JsonDict, written: list[str], resolved: JsonDict) -> dict[str, Any]:
    """Return the earlier value of each key in which the user has changed an experiment.

    `given` has the earlier experiment as the user gave it, `written` the keys that were written out, and `resolved`
    the value that each `auto` became.
    """
    original = resolved | given  # with any key that is newer than the run
    current = recipe.experiment()

    def has_changed(key: str) -> bool:
        """Writing out the value that an `auto` resolved to is no change. Adding or removing a key always is."""
        if current.get(key) == original.get(key):
            return False
        return current.get(key) != resolved.get(key, original.get(key)) or (key in original) != (key in current)

    # A key that neither recipe writes out has not changed, even if its default has.
    keys = dict.fromkeys([*written, *recipe.experiment(only_written=True)])
    return {key: original.get(key) for key in keys if has_changed(key)}


def require_same_experiment(run: Run, recipe: Recipe) -> None:
    """Refuse a run that is damaged or renamed, and a recipe in which the user has changed the run's experiment."""
    require_intact(run)
    if earlier := changed_keys(recipe, run.manifest.given, run.manifest.written, run.recipe().experiment()):
        current = recipe.experiment()
        changed = list(earlier)
        lines = "".join(f"\n  {key}: {earlier[key]!r} -> {current.get(key)!r}" for key in changed[:12])
        raise InputError(
            f"the run {run.name!r} was started with another recipe:{lines}\n{_advice(run, changed, current)}"
        )


def changed_inputs(run: Run, recipe: Recipe) -> list[str]:
    """Describe each way in which the sources' files differ from those that the run pinned."""
    changes = []
    workspace = Workspace(run.store)
    dataset = run.dataset()
    pinned_files: dict[str, dict[str, str]] = {}  # the old and the new part of a refresh's source are of one listing
    for name, part in dataset.sources.items():
        pinned_files.setdefault(name.removesuffix(NEW_SUFFIX), {}).update({own.name: own.content for own in part.files})
    for name, source in {source.name.removesuffix(NEW_SUFFIX): source for source in recipe.data.sources}.items():
        pinned = dataset.sources[source.name]
        try:
            listing = list_source(source, recipe.folder, workspace)
            if source.hub:
                if listing.commit != pinned.commit:
                    changes.append(f"{source.hub.path} has a new commit")
                continue
            if source.max_documents:  # files beyond the last one that was read play no part
                listing = listing.only({own for own in listing.urls if own <= pinned.files[-1].name})
            current_files = {file.name: file.content for file in listing.files(workspace)}
        except KilnError as error:
            changes.append(str(error))
            continue
        changes += _describe_file_changes(pinned_files[name], current_files)
    return changes


def _describe_file_changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """Compare two maps of file names to content hashes. A file that was only renamed has not changed."""
    hashes_before = set(before.values())
    hashes_after = set(after.values())
    new_or_changed = [name for name, content in after.items() if content not in hashes_before]
    gone = [name for name, content in before.items() if name not in after and content not in hashes_after]
    changes = [f"{name} {'changed' if name in before else 'is new'}" for name in new_or_changed]
    return changes + [f"{name} is gone" for name in gone]


def warn_of_changed_inputs(run: Run, recipe: Recipe) -> None:
    """Log one warning with the first three of `changed_inputs`, if there are any."""
    if changes := changed_inputs(run, recipe):
        more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
        log.warning(
            "the inputs have changed (%s%s). The run keeps to those that it started with", ", ".join(changes[:3]), more
        )
