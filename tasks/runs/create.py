"""Creating a run. It stores its recipe, its data and its mixture, so that nothing can change them later."""

import logging

from ...errors import InputError
from ...modeling.data.budget import Budget
from ...modeling.optim import defaults
from ...recipes.model import GPTConfig, ModelConfig
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage.formats import manifest
from ...storage.formats.dataset import Dataset, MixturePhase
from ...storage.formats.export import ExportManifest
from ...storage.run.folder import Provenance, Run, RunManifest
from . import comparability
from .init_model import check_init_model, copy_init_model, find_init_model
from .resume import require_same_experiment
from .spec import RunSpec

log = logging.getLogger(__name__)


def create_run(spec: RunSpec, dataset: Dataset, mixture: list[MixturePhase] | None = None) -> Run:
    """Create the spec's run on a prepared dataset. Only a fork has a `mixture` that is not the recipe's.

    Call it inside the `using_cache` block that prepared the dataset, or `gc` may delete shards that no run needs yet.
    """
    if spec.problem:
        raise spec.problem
    run = spec.run
    budget = Budget(spec.recipe, dataset, spec.workspace, mixture or [])
    with run.lease.hold():
        if not run.exists():
            _write_run(spec, dataset, budget.steps, mixture or [budget.phase])
        elif spec.origin.parent or run.manifest.after != spec.origin.after:
            raise InputError(f"there is already a run called {run.name!r}")
        else:  # another process was quicker, and may have made the very same run
            require_same_experiment(run, spec.given)
    origin = spec.origin
    if not (origin.parent or origin.trial):  # a fork's parent has had these warnings, and a study gives each once
        for warning in data_warnings(spec.recipe, dataset, budget) + comparability.warnings(spec, dataset):
            log.warning("%s", warning)
    return run


def _write_run(spec: RunSpec, dataset: Dataset, steps: int, mixture: list[MixturePhase]) -> None:
    """Write a new run's files, with a copy of the checkpoint or the model that it starts from.

    The stored recipe has every default and `auto` written out, so that a later version of lmkiln cannot change the run.
    """
    run = spec.run
    workspace = spec.workspace
    origin = spec.origin.model_dump(exclude_unset=True)
    model = resolve_model(spec.recipe, dataset.vocab_size)
    if spec.origin.parent:
        tokenizer_dir = _copy_from_parent(spec, spec.origin).fetch_tokenizer()
    else:
        tokenizer_dir = workspace.store.fetch(dataset.tokenizer)
        if init_dir := find_init_model(spec.recipe, workspace):
            check_init_model(init_dir, model, tokenizer_dir)
            if base := copy_init_model(init_dir, run, model):
                origin["base"] = base
            if isinstance(model, GPTConfig):  # Muon's learning rates depend on how the weights were first initialised
                model = model.replace(init=manifest.require(init_dir, ExportManifest).model["init"])
    folder = spec.given.folder
    run_manifest = RunManifest(
        steps=steps,
        given=spec.given.experiment(),
        written=list(spec.given.experiment(only_written=True)),
        folder=str(folder.relative_to(workspace.root) if folder.is_relative_to(workspace.root) else folder),
        **origin,
    )
    recipe = defaults.resolve_auto(spec.recipe.with_values({"model": model}), steps)
    run.create(recipe, dataset, mixture, run_manifest, tokenizer_dir)


def _copy_from_parent(spec: RunSpec, origin: Provenance) -> Run:
    """Give a fork its parent's checkpoint, and any frozen model that training reads. Return the parent."""
    assert origin.parent is not None
    parent = spec.workspace.run(origin.parent.name)
    step = origin.parent.step
    # After a change of mixture, the checkpoint's score is on other validation text than the fork's.
    spec.run.checkpoints.start_from(parent.checkpoints.choose(str(step)), step, keep_score=origin.remixed_at is None)
    if origin.base or spec.recipe.task == "dpo":
        spec.run.copy_init_model(list(parent.fetch_init_model().iterdir()))
    return parent


def resolve_model(recipe: Recipe, vocab_size: int) -> ModelConfig:
    """Return the `model` section with every size filled in, for a tokenizer of `vocab_size` tokens."""
    config = recipe.model.resolved(vocab_size)
    if config.vocab_size is not None and config.vocab_size < vocab_size:
        raise InputError(f"model.vocab_size: {config.vocab_size:,} is less than the tokenizer's {vocab_size:,}")
    return config


def with_data_of(run: Run, recipe: Recipe, sources: list[SourceConfig]) -> Recipe:
    """Return the recipe with these sources, and with the run's tokenizer, validation share and start token."""
    values = {
        "data.sources": sources,
        "data.validation": run.dataset().validation_share,
        "data.bos": run.recipe().data.bos if recipe.data.bos == "auto" else recipe.data.bos,
        "tokenizer": {"kind": "pretrained", "path": run.name},
        "then": [],
    }
    return recipe.with_values(values)


def data_warnings(recipe: Recipe, dataset: Dataset, budget: Budget) -> list[str]:
    """Return the warnings that need the prepared data: on repeated or unused sources, the rate and validation."""
    messages = []
    for name, epochs in budget.source_epochs.items():
        if epochs >= 1.05 * budget.epochs:
            messages.append(f"source {name!r} will be read {epochs:.1f} times")
        elif not epochs:
            messages.append(f"source {name!r} will never be drawn: its weight is too small")
    if recipe.train.optimizer.kind == "auto" and recipe.optimizer_kind == "muon" and defaults.peak_lr(recipe) < 2e-3:
        messages.append("Muon's usual rate is 0.02; for so low a one, set train.optimizer.kind: adamw")
    holds_out_a_share = recipe.data.validation and all(source.split != "validation" for source in recipe.data.sources)
    for config in recipe.data.sources:
        source = dataset.sources[config.name]
        if holds_out_a_share and config.split == "train" and not source.validation.tokens:
            messages.append(f"source {config.name!r} is too small for any of it to be held out")
        blank_rows = source.dropped.get("empty", 0)
        if recipe.task == "lm" and config.eos and blank_rows > max(20, source.read / 5):
            messages.append(
                f"source {config.name!r}: {blank_rows / source.read:.0%} of its rows are blank, so they may be "
                "lines of running text, and each has become a document. If so, set `eos: false` on it"
            )
    return messages
