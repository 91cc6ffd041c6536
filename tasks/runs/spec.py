"""Resolving a recipe: from what the user wrote to the RunSpec that all later code reads.

A new run takes what its recipe leaves out from the model that it starts from. A run that exists takes the experiment
that it stored. What needs the data, such as the steps and the learning rate, is resolved by `create_run`.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

from ...errors import InputError, KilnError
from ...recipes.fields import JsonDict
from ...recipes.model import PretrainedConfig
from ...recipes.schema import EXPERIMENT, Recipe
from ...storage.run.folder import Run
from ...storage.run.provenance import Provenance
from ...storage.workspace import Workspace
from .init_model import find_init_model, inherited_values, on_shape_of
from .resume import require_intact, require_same_experiment


@dataclass(frozen=True)
class RunSpec:
    """A recipe, resolved in a workspace."""

    given: Recipe
    """As it was written. A run stores this too, to tell on a resume whether the user has changed it."""
    recipe: Recipe
    """With what it inherits, or with the run's stored experiment."""
    run: Run
    workspace: Workspace
    is_new: bool
    origin: Provenance = field(default_factory=Provenance)
    """What makes a new run a fork, a refresh, a stage or a trial."""
    init_dir: Path | None = None
    """The folder of the model that a new run starts from. Of a Hub model, it may lack the weights so far."""
    problem: KilnError | None = None
    """What kept the recipe from being resolved. It is kept, and not raised, so that `plan` can list the others too."""
    is_placeholder: bool = False
    """Whether this is a stage whose starting model is not trained yet, so that `recipe` has one like it instead."""

    @property
    def is_resumed(self) -> bool:
        """Whether the run exists, and `recipe` has its stored experiment."""
        return not self.is_new and self.problem is None


def load_recipe(recipe: str | PathLike[str] | Recipe | JsonDict, overrides: Sequence[str], ws: Workspace) -> Recipe:
    """Return the recipe that a user gave: as an object, as nested dicts, as a file, or as a run's name."""
    if isinstance(recipe, Recipe):
        return _fit_to_store(recipe.with_overrides(overrides), ws)
    if isinstance(recipe, dict):
        return _fit_to_store(Recipe.checked(deepcopy(recipe), overrides, origin="the recipe"), ws)
    path = Path(recipe)
    run = ws.run(path.resolve().parent.name if path.is_file() else str(recipe))
    if run.exists() and (not path.is_file() or path.resolve() == run.recipe_file.resolve()):
        require_intact(run)
        later = {} if path.is_file() else {"then": run.later_stages.read([])}  # a name stands for the whole chain
        return run.located_recipe().with_values(later).with_overrides(overrides)
    return _fit_to_store(Recipe.load(path, overrides), ws)


def _fit_to_store(recipe: Recipe, workspace: Workspace) -> Recipe:
    """Refuse a URL that may hold a secret, unless one of the recipe's runs has stored it already."""
    try:
        return recipe.fit_to_store()
    except InputError:
        runs = (workspace.run(stage.name) for stage in recipe.stages())
        return recipe.fit_to_store(*(run.recipe() for run in runs if run.exists()))


def resolve(recipe: Recipe, workspace: Workspace, origin: Provenance | None = None) -> RunSpec:
    """Return the spec of the run that has the recipe's name, whether that run is to be created or resumed."""
    run = workspace.run(recipe.name)
    if not run.exists():
        return resolve_new(recipe, workspace, origin)
    try:
        require_same_experiment(run, recipe)
        return replace(resolve_stored(run, recipe), origin=origin or Provenance())
    except KilnError as error:  # `plan` still shows what the recipe would do under another name
        return replace(resolve_new(recipe, workspace, origin), is_new=False, problem=error)


def resolve_new(recipe: Recipe, workspace: Workspace, origin: Provenance | None = None) -> RunSpec:
    """Return the spec of a new run of the recipe, whatever has its name now."""
    spec = RunSpec(recipe, recipe, workspace.run(recipe.name), workspace, is_new=True, origin=origin or Provenance())
    if spec.origin.parent or spec.origin.continues:  # its model is another run's stored one, which leaves nothing out
        return spec
    try:
        if init_dir := find_init_model(recipe, workspace, weights=False):
            return replace(spec, recipe=recipe.with_values(inherited_values(recipe, init_dir)), init_dir=init_dir)
    except InputError as error:
        return replace(spec, problem=error)
    return spec


def fork_named_by(recipe: Recipe, workspace: Workspace) -> Run | None:
    """Return the fork that a study's recipe stands for, if it has a fork's name. A refresh's run is refused."""
    run = workspace.run(recipe.name)
    if run.exists() and run.manifest.continues and not run.manifest.parent:
        raise InputError(
            f"{run.name} is a refresh that went on from {run.manifest.continues.name}; give the recipe's file"
        )
    return run if run.exists() and run.manifest.parent else None


def resolve_stored(run: Run, recipe: Recipe) -> RunSpec:
    """Return the spec of a run that exists: its stored experiment, and the recipe's other sections."""
    stored = run.recipe()
    pinned = {section: getattr(stored, section) for section in ("name", *EXPERIMENT)}
    # Unless the user says otherwise, a run ends by the rules that it began under.
    if "promote" not in recipe.refresh.model_fields_set:
        pinned["refresh.promote"] = stored.refresh.promote
    pinned |= {
        f"checkpoint.{key}": getattr(stored.checkpoint, key)
        for key in {"export", "keep"} - recipe.checkpoint.model_fields_set
    }
    resolved = recipe.with_values(pinned | {"then": []})
    if recipe.folder == run.folder.resolve():  # `Recipe.load` of the run's own file, whose paths start at the user's
        resolved = resolved.moved_to(run.located_recipe().folder)
    return RunSpec(recipe, resolved, run, Workspace(run.store), is_new=False)


def store_later_stages(spec: RunSpec) -> None:
    """Keep the recipe's `then` with its first run, so that the run's name stands for the whole chain."""
    record = spec.run.later_stages
    then = spec.given.written().get("then") or []
    if not spec.is_new and (record.find_damage() or (then and then != record.read())):
        with spec.run.lease.hold():
            record.write(then)


def later_stages(first: RunSpec) -> Iterator[RunSpec]:
    """Yield the specs of the recipe's `then`.

    Each is resolved when it is asked for. A caller that trains one before it asks for the next gets no placeholder.
    """
    earlier = first
    for stage, recipe in zip(first.given.then, first.given.later_stages(), strict=True):
        earlier = _resolve_stage(recipe, Provenance(stage=stage.name, model_name=recipe.name), earlier)
        yield earlier


def _resolve_stage(recipe: Recipe, origin: Provenance, earlier: RunSpec) -> RunSpec:
    """Return the spec of the stage that follows `earlier`."""
    workspace = earlier.workspace
    run = workspace.run(recipe.name)
    if run.exists():
        spec = resolve(recipe, workspace, origin)
        after = run.manifest.after
        if after and earlier.run.exists() and after.uid == earlier.run.manifest.uid:
            return spec
        advice = f"`lmkiln delete` it, or use --set then.{origin.stage}.name=NEW"
        if workspace.last_refresh(recipe.name).read():
            advice = "`lmkiln refresh` goes on with this chain"
        problem = InputError(
            f"the run {run.name!r} did not start from the run that is now {earlier.run.name!r}. {advice}"
        )
        return replace(spec, problem=problem)
    if earlier.run.is_finished():
        origin.after = earlier.run.as_parent()
        return resolve_new(recipe, workspace, origin)
    spec = resolve_new(_placeholder(recipe, earlier), workspace, origin)
    return replace(spec, given=recipe, is_placeholder=True)


def _placeholder(stage: Recipe, earlier: RunSpec) -> Recipe:
    """Return a stage's recipe as if it began where `earlier` does: on a model and a tokenizer like its real ones."""
    start = earlier.recipe.model
    if isinstance(start, PretrainedConfig):
        model = stage.model.written() | {"path": start.path}
    else:
        model = on_shape_of(start.written(), stage.model.written()) | {"init_from": start.init_from}
        if earlier.is_resumed:  # its stored size is that of its own tokenizer, and the placeholder's may be larger
            model["vocab_size"] = earlier.given.model.vocab_size
    values = {"model": model, "tokenizer": earlier.recipe.tokenizer, "train.optimizer.kind": stage.optimizer_kind}
    return stage.with_values(values)
