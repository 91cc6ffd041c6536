"""A run's final model: choosing its weights, scoring them once on the test split, and exporting them."""

import logging

import torch

from ...modeling.inference import TrainedModel, default_device
from ...modeling.objectives.scorer import ALL_TOKENS
from ...modeling.objectives.translation import TranslationObjective
from ...storage.run.folder import Run
from ...storage.run.translations import ScoredTranslations, write_translations
from ..export.huggingface import export

log = logging.getLogger(__name__)


def export_final_model(run: Run) -> None:
    """Write the run's export, which makes the run finished. It runs as a job."""
    model = final_model(run)
    log.info("writing the model, and checking that it loads")
    if model.metadata.has_adapters:  # for the registry, whose models must load without a base
        export(model, run.fetch_merged(), merge=True)
    export(model, run.fetch_export())


def final_model(run: Run) -> TrainedModel:
    """Return the model to export: the last checkpoint, unless the task is translation.

    Then it is the best checkpoint or the average of the last ones, whichever scores better on validation. Its
    translations of the validation and test splits are stored in the run, and their scores are logged.
    """
    if run.recipe().task != "translation":
        return TrainedModel.from_run(run)
    model, validation = _choose_best_or_average(run)
    weights = model.metadata.run
    log.info("taking %s", "that mean" if weights.averaged else f"step {weights.step:,}")

    by_split = {
        "validation": validation or _translate(model, run, "validation"),
        "test": _translate(model, run, "test"),
    }
    translated = {split: scored for split, scored in by_split.items() if scored}
    write_translations(run, translated)
    for split, scored in translated.items():
        metrics = scored.metrics("test" if split == "test" else "final/val")
        run.metrics.append(run.total_steps, run.attempts()[-1].number, metrics)
        log.info("%s: BLEU %.2f, chrF %.2f (%s)", split, *scored.scores.values(), scored.signatures["bleu"])
    return model


def _choose_best_or_average(run: Run) -> tuple[TrainedModel, ScoredTranslations | None]:
    """Return the better model, and its translations of the validation split if the choice has already made them."""
    recipe = run.recipe()
    device = default_device(recipe.compute)
    checkpoints = run.checkpoints
    scores = {step: score for step, score in checkpoints.scores().items() if not checkpoints.find_corruption(step)}
    best_step = min(scores, key=scores.__getitem__, default=None)
    best = TrainedModel.from_run(run, str(best_step or "latest"), device)
    last_steps = sorted(scores)[-recipe.checkpoint.average :]
    if len(last_steps) < 2:
        return best, None

    average = average_checkpoints(run, last_steps, device)
    objective = average.objective
    assert isinstance(objective, TranslationObjective)
    sets = objective.eval_sets(run.dataset().validation(), run.store, recipe.eval.max_tokens)
    validation = objective.translate_and_score(average.scorer, sets)
    metrics = objective.evaluate_loss(average.scorer, sets) | validation.metrics("val")
    log.info("the mean of steps %s has a validation BLEU of %.2f", ", ".join(map(str, last_steps)), metrics["val/bleu"])
    if (objective.checkpoint_score(metrics) or 0) < scores[best.metadata.run.step]:
        return average, validation
    return best, None


@torch.no_grad()
def average_checkpoints(run: Run, steps: list[int], device: str) -> TrainedModel:
    """Return a model with the mean of these checkpoints' weights. It is a running mean, so two models are in memory."""
    average = TrainedModel.from_run(run, str(steps[-1]), device)
    for count, step in enumerate(steps[:-1], 2):
        for name, weights in TrainedModel.from_run(run, str(step), device).parallel.parameters.items():
            average.parallel.parameters[name].lerp_(weights, 1 / count)
    average.metadata.run.averaged = steps
    return average


def _translate(model: TrainedModel, run: Run, split: str) -> ScoredTranslations | None:
    """Translate and score a split, if the run has it. `eval.max_tokens` limits validation, but never the test."""
    assert isinstance(model.objective, TranslationObjective)
    splits = {name: source.splits[split] for name, source in run.dataset().sources.items()}
    sets = model.objective.eval_sets(splits, run.store, ALL_TOKENS if split == "test" else run.recipe().eval.max_tokens)
    return model.objective.translate_and_score(model.scorer, sets) if sets else None
