"""Forks: new runs that continue from another run's checkpoint, with its optimizer state and its place in the data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import InputError
from ...modeling.data.budget import Budget
from ...modeling.data.sampler import phase_at, source_positions
from ...recipes.model import REGULARISATION_KEYS
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage.formats.dataset import Dataset, MixturePhase, Split
from ...storage.run.folder import Run
from ...storage.run.provenance import Provenance, Trial
from ...storage.workspace import Workspace
from .create import create_run, with_data_of
from .spec import resolve_new

log = logging.getLogger(__name__)

_FIXED_PREFIXES = ("task", "seed", "data.", "tokenizer.", "model.", "train.optimizer.kind", "train.batch_tokens")
"""The recipe keys that a fork may not change, apart from those below."""
_FREE_PREFIXES = ("data.sources.", *(f"model.{key}" for key in REGULARISATION_KEYS))
_MIXTURE_KEYS = {"weight", "repeat"}
"""What a fork may change of a source that its parent has."""


@dataclass(frozen=True)
class ForkPlan:
    """A fork that has been checked, and not yet created."""

    parent: Run
    step: int
    """The parent's checkpoint that it starts from."""
    recipe: Recipe
    skip: tuple[int, int] | None
    """The first and the last step whose batches it leaves out."""
    checkpoint_holder: Run | None = None
    """The run that has that checkpoint, if the parent is a fork itself, and has pruned it."""

    @property
    def new_sources(self) -> list[SourceConfig]:
        """The sources that the parent does not have, which must be prepared."""
        parent_sources = self.parent.dataset().sources
        return [source for source in self.recipe.data.sources if source.name not in parent_sources]

    def data_recipe(self) -> Recipe:
        """Return the recipe that prepares the new sources.

        The parent's sources come first, and keep their tokenizer and validation share, so that their shards stay valid.
        """
        sources = [*self.parent.recipe().data.sources, *self.new_sources]
        unweighted = [source.replace(weight=None) for source in sources]
        return with_data_of(self.parent, self.recipe, unweighted)


def plan_fork(
    parent: Run, name: str, step: int | None, overrides: Sequence[str], skip: tuple[int, int] | None
) -> ForkPlan:
    """Apply the overrides to the parent's recipe, and check all that can be checked before any data is prepared."""
    kept_steps = parent.checkpoints.steps()
    if step is None or step not in kept_steps:
        kept = ", ".join(map(str, kept_steps)) or "none"
        raise InputError(f"--step must be a checkpoint that {parent.name} has kept: {kept}")
    recipe = parent.located_recipe().with_overrides(overrides).with_values({"name": name})
    if Workspace(parent.store).run(name).exists():
        raise InputError(f"there is already a run called {name!r}")
    return _checked(ForkPlan(parent, step, recipe, skip))


def plan_sibling(fork: Run, recipe: Recipe) -> ForkPlan:
    """Return the plan of a variant of a fork: it has the fork's batches, and branches where that did."""
    branch = fork.manifest.parent
    assert branch is not None
    holders = (
        run for run in (fork, Workspace(fork.store).find(branch)) if run and branch.step in run.checkpoints.steps()
    )
    if (holder := next(holders, None)) is None:
        raise InputError(
            f"{fork.name} branches from step {branch.step:,} of {branch.name}, and that checkpoint is gone"
        )
    plan = _checked(ForkPlan(fork, branch.step, recipe, None, holder))
    if plan.new_sources:
        raise InputError(f"data.sources: {fork.name} has no source {plan.new_sources[0].name!r}; fork with it first")
    return plan


def _checked(plan: ForkPlan) -> ForkPlan:
    """Return the plan, unless it changes what a fork cannot."""
    parent, step, recipe, skip = plan.parent, plan.step, plan.recipe, plan.skip
    parent_recipe = parent.recipe()
    if forbidden := _forbidden_changes(parent_recipe, recipe):
        raise InputError(
            f"a fork goes on from its parent's weights, optimizer and shards, so it cannot change {forbidden[0]}"
        )
    if recipe.train.minutes:
        raise InputError("train.minutes is for a new run; give a fork's length as train.steps")
    dropped_names = parent.dataset().sources.keys() - {source.name for source in parent_recipe.data.sources}
    if reused := dropped_names & {source.name for source in recipe.data.sources}:
        raise InputError(f"data.sources: an earlier fork dropped a source called {min(reused)!r}; use another name")
    added = (source for source in recipe.data.sources if source.name not in parent.dataset().sources)
    if recipe.task != "translation" and any(source.split != "train" for source in added):
        raise InputError(
            "a fork keeps its parent's shards, which may have copies of a new source with `split: validation`. "
            "Score that text with `lmkiln eval --data`"
        )
    if skip and not step < skip[0] <= skip[1]:
        raise InputError(f"--skip A:B needs {step} < A <= B")
    return plan


def _forbidden_changes(parent_recipe: Recipe, recipe: Recipe) -> list[str]:
    """Return the changed keys that the parent's weights, optimizer state or shards depend on."""
    before = parent_recipe.experiment()
    after = recipe.experiment()
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    forbidden = [key for key in changed if key.startswith(_FIXED_PREFIXES) and not key.startswith(_FREE_PREFIXES)]
    parent_sources = {source.name: source.model_dump(exclude=_MIXTURE_KEYS) for source in parent_recipe.data.sources}
    for source in recipe.data.sources:
        if parent_settings := parent_sources.get(source.name):
            settings = source.model_dump(exclude=_MIXTURE_KEYS)
            forbidden += [
                f"data.sources.{source.name}.{key}" for key in settings if settings[key] != parent_settings[key]
            ]
    return forbidden


def _positions_before(mixture: list[MixturePhase], step: int) -> dict[str, int]:
    """Return how many samples were drawn before this step, from each source that was ever in the mixture."""
    begun = [phase for phase in mixture if phase.first_step <= step]
    end_steps = [*(phase.first_step for phase in begun[1:]), step]
    return {
        source.name: position
        for phase, end_step in zip(begun, end_steps, strict=True)
        for source, position in zip(phase.sources, source_positions(phase, end_step), strict=True)
    }


def continue_mixture(
    mixture: list[MixturePhase], step: int, phase: MixturePhase, position_step: int
) -> list[MixturePhase]:
    """Return the mixture with the weights and batch size of `phase` from `step` on.

    Each source is read on from where `mixture` has it before `position_step`. A later one than `step` skips batches.
    """
    positions = _positions_before(mixture, position_step)
    sources = [source.model_copy(update={"position": positions.get(source.name, 0)}) for source in phase.sources]
    earlier_phases = [earlier for earlier in mixture if earlier.first_step < step]
    return [*earlier_phases, MixturePhase(first_step=step, batch_size=phase.batch_size, sources=sources)]


def _weights(phase: MixturePhase) -> list[tuple[str, float]]:
    return [(source.name, source.weight) for source in phase.sources]


def _fork_mixture(fork: ForkPlan, requested: MixturePhase) -> tuple[list[MixturePhase], bool]:
    """Return the fork's mixture, and whether the `requested` weights or batch size differ from the parent's."""
    parent_mixture = fork.parent.mixture()
    mixture = parent_mixture
    first_step = fork.step + 1
    inherited = phase_at(mixture, first_step)
    remixed = _weights(requested) != _weights(inherited) or requested.batch_size != inherited.batch_size
    if remixed:
        mixture = continue_mixture(mixture, first_step, requested, first_step)
        if lost := [str(phase.first_step) for phase in parent_mixture if phase.first_step > first_step]:
            log.warning("the new mixture replaces how the parent changes the batches at step %s", ", ".join(lost))
    if fork.skip:
        first_skipped, last_skipped = fork.skip
        skipped = last_skipped + 1 - first_skipped
        later = [phase for phase in mixture if phase.first_step > last_skipped + 1]
        mixture = continue_mixture(mixture, first_skipped, phase_at(mixture, last_skipped + 1), last_skipped + 1)
        mixture += [phase.model_copy(update={"first_step": phase.first_step - skipped}) for phase in later]
    return mixture, remixed


def create_fork(fork: ForkPlan, prepared: Dataset | None, workspace: Workspace, trial: Trial | None = None) -> Run:
    """Create the fork's run. `prepared` is the dataset of `fork.data_recipe()`, or None if there are no new sources."""
    parent = fork.parent
    recipe = fork.recipe
    dataset = parent.dataset()
    for name in dataset.sources.keys() - {source.name for source in recipe.data.sources}:
        # A dropped source is no longer evaluated. Its training shards stay listed, for `lmkiln batch`.
        dataset.sources[name].validation = Split()
        dataset.sources[name].test = Split()
    if prepared:
        dataset.sources |= {source.name: prepared.sources[source.name] for source in fork.new_sources}
        dataset.benchmarks = prepared.benchmarks
        recipe = with_data_of(parent, recipe, recipe.data.sources).with_values({"tokenizer.path": recipe.name})
    budget = Budget(recipe, dataset, workspace, parent.mixture())
    if budget.steps <= fork.step or (fork.skip and fork.skip[0] > budget.steps):
        raise InputError(f"the fork would end at step {budget.steps:,}; make it longer with --set train.steps=N")

    mixture, remixed = _fork_mixture(fork, budget.phase)
    origin = Provenance(
        parent=(fork.checkpoint_holder or parent).as_parent(fork.step),
        trial=trial,
        continues=parent.manifest.continues,
        remixed_at=fork.step if remixed or parent.manifest.remixed_at == fork.step else None,
    )
    return create_run(resolve_new(recipe, workspace, origin), dataset, mixture)
