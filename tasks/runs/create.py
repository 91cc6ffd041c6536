"""Creating a run. It stores its recipe, its data and its mixture, so that nothing can change them later."""

import logging
from collections.abc import Sequence

from ...errors import InputError
from ...modeling.common import MAX_USEFUL_EPOCHS
from ...modeling.data.budget import Budget, mean_epochs
from ...modeling.optim import defaults
from ...recipes.model import GPTConfig, ModelConfig
from ...recipes.schema import Recipe
from ...recipes.source import SourceConfig
from ...storage.formats import manifest
from ...storage.formats.dataset import Dataset, MixturePhase
from ...storage.formats.export import ExportManifest
from ...storage.run.documents import Document
from ...storage.run.folder import Run
from ...storage.run.provenance import Parent, RunManifest
from ..data.ancestry import starting_run
from ..data.system_prompt import shared_system_prompt
from . import comparability, held_out
from .init_model import check_init_model, find_init_model, keep_init_model, share_init_model
from .resume import require_same_experiment
from .spec import RunSpec

log = logging.getLogger(__name__)

REPEATS_ADVICE = "Each repeat teaches less than new text would, and the model may come to learn it by heart"


def create_run(
    spec: RunSpec, dataset: Dataset, mixture: list[MixturePhase] | None = None, new_text: Sequence[Document] = ()
) -> Run:
    """Create the spec's run on a prepared dataset. Only a fork has its own `mixture`, and only a refresh `new_text`.

    Call it inside the `using_cache` block that prepared the dataset, or `gc` may delete shards that no run needs yet.
    """
    if spec.problem:
        raise spec.problem
    run = spec.run
    budget = Budget(spec.recipe, dataset, spec.workspace, mixture or [])
    with run.lease.hold():
        if not run.exists():
            _write_run(spec, dataset, budget.steps, mixture or [budget.phase], new_text)
        elif spec.origin.parent or run.manifest.after != spec.origin.after:
            raise InputError(f"there is already a run called {run.name!r}")
        else:  # another process was quicker, and may have made the very same run
            require_same_experiment(run, spec.given)
    origin = spec.origin
    if not (origin.parent or origin.champion or origin.trial):  # an earlier run, or the study, gives these warnings
        for warning in data_warnings(spec.recipe, dataset, budget) + comparability.warnings(spec, dataset):
            log.warning("%s", warning)
    return run


def _write_run(
    spec: RunSpec, dataset: Dataset, steps: int, mixture: list[MixturePhase], new_text: Sequence[Document]
) -> None:
    """Write a new run's files, with a copy of the checkpoint or the model that it starts from.

    The stored recipe has every default and `auto` written out, so that a later version of lmkiln cannot change the run.
    """
    run = spec.run
    workspace = spec.workspace
    origin = spec.origin.model_dump(exclude_unset=True)
    model = resolve_model(spec.recipe, dataset.vocab_size)
    if branch := spec.origin.parent or spec.origin.continues:
        earlier = _copy_checkpoint(spec, branch)
        origin |= earlier.manifest.model_dump(include={"base", "start", "system_prompt"}, exclude_unset=True)
        origin |= share_init_model(earlier, run)
        tokenizer_dir = earlier.fetch_tokenizer()
    else:
        tokenizer_dir = workspace.store.fetch(dataset.tokenizer)
        origin["system_prompt"] = shared_system_prompt(spec.recipe.task, dataset, workspace)
        if init_dir := find_init_model(spec.recipe, workspace):
            check_init_model(init_dir, model, tokenizer_dir)
            origin |= keep_init_model(init_dir, run, model)
            if isinstance(model, GPTConfig):  # Muon's learning rates depend on how the weights were first initialised
                model = model.replace(init=manifest.require(init_dir, ExportManifest).model["init"])
            if start := starting_run(spec.recipe, workspace):
                origin["start"] = start.as_parent(start.last_step)
    if not spec.origin.trial:
        champion = workspace.run(spec.origin.champion) if spec.origin.champion else None
        run.held_out.write(
            held_out.text_to_keep(dataset, tokenizer_dir, workspace, spec.recipe.eval.max_tokens, champion)
        )
    if spec.origin.champion:
        run.new_text.write(new_text)
    elif spec.given.then and not spec.origin.trial:
        run.later_stages.write(spec.given.written()["then"])
    folder = spec.given.folder
    run_manifest = RunManifest(
        steps=steps,
        given=spec.given.experiment(),
        written=list(spec.given.experiment(only_written=True)),
        folder=str(folder.relative_to(workspace.root) if folder.is_relative_to(workspace.root) else folder),
        may_retire=True,
        **origin,
    )
    epochs = mean_epochs(spec.recipe, dataset, steps)
    recipe = defaults.resolve_auto(spec.recipe.with_values({"model": model}), steps, epochs)
    run.create(recipe, dataset, mixture, run_manifest, tokenizer_dir)


def _copy_checkpoint(spec: RunSpec, branch: Parent) -> Run:
    """Give a fork, or a refresh as its step 0, the checkpoint that it goes on from. Return the run that had it."""
    earlier = spec.workspace.run(branch.name)
    folder = earlier.checkpoints.choose(str(branch.step))
    if not spec.origin.parent:
        spec.run.checkpoints.start_from(folder, 0, score=None, milestone=False)
    elif spec.origin.remixed_at is None:
        spec.run.checkpoints.start_from(folder, branch.step)
    else:  # the checkpoint's score is on other validation text than the fork's
        spec.run.checkpoints.start_from(folder, branch.step, score=None)
    return earlier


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


def is_repeated_often(recipe: Recipe, epochs: float) -> bool:
    """Whether so many epochs call for a warning. A task that takes many by default gets none for those."""
    return epochs >= 1.05 * max(MAX_USEFUL_EPOCHS, recipe.task_spec.defaults.epochs)


def data_warnings(recipe: Recipe, dataset: Dataset, budget: Budget) -> list[str]:
    """Return the warnings that need the prepared data: on repeated or unused sources, the rate and validation."""
    messages = []
    for name, epochs in budget.source_epochs.items():
        if is_repeated_often(recipe, epochs):
            messages.append(f"source {name!r} will be read {epochs:,.1f} times. {REPEATS_ADVICE}")
        elif epochs >= 1.05 * budget.epochs:
            messages.append(f"source {name!r} will be read {epochs:.1f} times")
        elif not epochs:
            messages.append(f"source {name!r} will never be drawn: its weight is too small")
    if recipe.train.optimizer.kind == "auto" and recipe.optimizer_kind == "muon" and defaults.peak_lr(recipe) < 2e-3:
        messages.append("Muon's usual rate is 0.02; for so low a one, set train.optimizer.kind: adamw")
    if scarcity := dataset.scarcity(recipe.task):
        messages.append(f"{scarcity}, so the validation scores are rough; raise data.validation")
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
