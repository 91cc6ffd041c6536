"""Creating a run: it pins its recipe, its data and its mixture, so that nothing can move them later."""

import logging
from pathlib import Path

from ...errors import InputError
from ...modeling.data.budget import Budget
from ...modeling.optim import defaults
from ...recipes.data import TokenizerConfig
from ...recipes.fields import JsonDict
from ...recipes.model import GPTConfig, ModelConfig
from ...recipes.schema import EXPERIMENT, Recipe
from ...recipes.source import SourceConfig
from ...recipes.syntax import flatten
from ...storage.formats import manifest
from ...storage.formats.dataset import Dataset, MixturePhase
from ...storage.formats.export import ExportManifest
from ...storage.run.folder import Provenance, Run, RunManifest
from ...storage.workspace import Workspace
from . import comparability
from .init_model import check_init_model, copy_init_model, find_init_model, require_reference, with_inherited

log = logging.getLogger(__name__)


def experiment_settings(recipe: Recipe, *, only_written: bool = False) -> JsonDict:
    """Return the sections that a run pins, by dotted key. `only_written` leaves out the keys that have defaulted."""
    return flatten(recipe.model_dump(mode="json", include=set(EXPERIMENT), exclude_unset=only_written))


def with_data_of(run: Run, recipe: Recipe, sources: list[SourceConfig]) -> Recipe:
    """Return the recipe with these sources, and with the run's tokenizer, validation share and start token."""
    bos = run.recipe().data.bos if recipe.data.bos == "auto" else recipe.data.bos
    data = recipe.data.model_copy(update={"sources": sources, "validation": run.dataset().validation_share, "bos": bos})
    tokenizer = TokenizerConfig(kind="pretrained", path=run.name)
    return recipe.model_copy(update={"data": data, "tokenizer": tokenizer, "then": []})


def resolve_model(recipe: Recipe, vocab_size: int) -> ModelConfig:
    """Return the `model` section with every size filled in, for a tokenizer of `vocab_size` tokens."""
    config = recipe.model.resolved(vocab_size)
    if config.vocab_size is not None and config.vocab_size < vocab_size:
        raise InputError(f"model.vocab_size: {config.vocab_size:,} is less than the tokenizer's {vocab_size:,}")
    return config


def create_run(
    run: Run, recipe: Recipe, dataset: Dataset, workspace: Workspace, provenance: Provenance | None = None
) -> None:
    """Create a run of the recipe on a prepared dataset, with a copy of any model that it starts from."""
    require_reference(recipe)
    given = recipe
    recipe = with_inherited(given, workspace)
    budget = Budget(recipe, dataset, workspace)
    config = resolve_model(recipe, dataset.vocab_size)
    tokenizer_dir = workspace.store.fetch(dataset.tokenizer)
    provenance = provenance or Provenance()
    if init_dir := find_init_model(recipe, workspace):
        check_init_model(init_dir, config, tokenizer_dir)
        if base := copy_init_model(init_dir, run, config):
            provenance = provenance.model_copy(update={"base": base})
        if isinstance(config, GPTConfig):  # Muon's learning rates depend on how the weights were first initialised
            config = config.model_copy(update={"init": manifest.require(init_dir, ExportManifest).model["init"]})
    messages = [] if provenance.trial else warnings(recipe, dataset, budget)  # a study gives each of them once
    if not (provenance.champion or provenance.trial or provenance.stage):
        messages += comparability.warnings(recipe, dataset, workspace)
    resolved = recipe.model_copy(update={"model": config})
    write_run(run, given, resolved, dataset, budget.steps, [budget.phase], provenance, tokenizer_dir)
    for warning in messages:
        log.warning("%s", warning)


def write_run(
    run: Run,
    recipe: Recipe,
    completed: Recipe,
    dataset: Dataset,
    steps: int,
    mixture: list[MixturePhase],
    provenance: Provenance,
    tokenizer_dir: Path,
) -> None:
    """Write a new run's files. `completed` is the recipe with what it inherits, and the model's sizes, filled in.

    The stored recipe has every default and `auto` written out, so that a later version of lmkiln cannot change the run.
    The manifest keeps the recipe as it was given, to compare with on a resume.
    """
    root = run.store.root
    recipe_folder = recipe.folder.relative_to(root) if recipe.folder.is_relative_to(root) else recipe.folder
    run_manifest = RunManifest(
        steps=steps,
        given=experiment_settings(recipe),
        written=list(experiment_settings(recipe, only_written=True)),
        folder=str(recipe_folder),
        **provenance.model_dump(exclude_unset=True),
    )
    run.create(defaults.resolve_auto(completed, steps), dataset, mixture, run_manifest, tokenizer_dir)


def warnings(recipe: Recipe, dataset: Dataset, budget: Budget) -> list[str]:
    """Return the warnings to show before training: on repeated or unused sources, the learning rate and validation."""
    source_epochs = budget.source_epochs
    messages = [
        f"source {name!r} will be read {epochs:.1f} times"
        for name, epochs in source_epochs.items()
        if epochs >= 1.05 * budget.epochs
    ]
    messages += [
        f"source {name!r} will never be drawn: its weight is too small"
        for name, epochs in source_epochs.items()
        if not epochs
    ]
    if recipe.train.optimizer.kind == "auto" and recipe.optimizer_kind == "muon" and defaults.peak_lr(recipe) < 2e-3:
        messages.append("Muon's usual rate is 0.02; for so low a one, set train.optimizer.kind: adamw")
    if recipe.data.validation and all(source.split != "validation" for source in recipe.data.sources):
        names = (source.name for source in budget.phase.sources)
        unscored = [name for name in names if not dataset.sources[name].validation.tokens]
        messages += [f"source {name!r} is too small for any of it to be held out" for name in unscored]
    for name, source in dataset.sources.items() if recipe.task_spec.sample_unit == "window" else ():
        ends_documents = any(config.name == name and config.eos for config in recipe.data.sources)
        if ends_documents and source.dropped.get("empty", 0) > max(20, source.read / 5):
            messages.append(
                f"source {name!r}: {source.dropped['empty'] / source.read:.0%} of its rows are blank, so they may be "
                "lines of running text, and each has become a document. If so, set `eos: false` on it"
            )
    return messages
