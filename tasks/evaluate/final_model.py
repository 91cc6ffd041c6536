"""A run's final model: choosing its weights, scoring them once on the test split, and exporting them."""

import logging

import torch

from ...modeling.inference import TrainedModel, default_device
from ...modeling.objectives.base import EvalSet, never_stop
from ...modeling.objectives.translation import ScoredTranslations, TranslationObjective
from ...recipes.tasks import TASKS
from ...storage import files
from ...storage.run.folder import Run
from ..export.huggingface import export

log = logging.getLogger(__name__)

_ALL_TOKENS = 2**62  # a limit that no split reaches


def export_final_model(run: Run) -> None:
    """Write the run's export, which makes the run finished. It runs as a job."""
    model = final_model(run)
    log.info("writing the model, and checking that it loads")
    if model.metadata.has_adapters:  # for the registry, whose models must load without a base
        export(model, run.fetch_merged(), merge=True)
    export(model, run.fetch_export())


def final_model(run: Run) -> TrainedModel:
    """Return the model to export: the last checkpoint, unless the task averages checkpoints.

    Then it is the best checkpoint or the average of the last ones, whichever scores better on validation. Its
    translations of the validation and test splits are stored in the run, with their scores.
    """
    task = TASKS[run.recipe().task]
    if not task.averages_checkpoints:
        return TrainedModel.from_run(run)
    model, validation = _choose_best_or_average(run)
    weights = model.metadata.run
    log.info("taking %s", "that mean" if weights.averaged else f"step {weights.step:,}")

    run.write_translations({})  # the folder exists even if nothing was held out
    if validation := validation or _translate(model, _eval_sets(run, model, "validation")):
        _record_translations(run, "validation", "final/val", validation)
    if task.has_test_split and (test := _translate(model, _eval_sets(run, model, "test"))):
        _record_translations(run, "test", "test", test)
    return model


@torch.no_grad()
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
    sets = _eval_sets(run, average, "validation")
    validation = _translate(average, sets)
    assert validation is not None  # the checkpoints have scores, so there is a validation split
    metrics = average.objective.evaluate_loss(average.parallel, sets, average.eval_batch_size, never_stop)
    metrics |= validation.metrics("val")
    log.info("the mean of steps %s has a validation BLEU of %.2f", ", ".join(map(str, last_steps)), metrics["val/bleu"])
    if (average.objective.score(metrics) or 0) < scores[best.metadata.run.step]:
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


def _eval_sets(run: Run, model: TrainedModel, split: str) -> dict[str, EvalSet]:
    """Return each source's EvalSet of a split. `eval.max_tokens` limits validation, but never the test."""
    splits = {name: source.splits[split] for name, source in run.dataset().sources.items()}
    max_tokens = _ALL_TOKENS if split == "test" else run.recipe().eval.max_tokens
    return model.objective.eval_sets(splits, run.store, max_tokens)


@torch.no_grad()
def _translate(model: TrainedModel, sets: dict[str, EvalSet]) -> ScoredTranslations | None:
    """Translate and score the sets. Return None if there are none."""
    assert isinstance(model.objective, TranslationObjective)
    return model.objective.translate_and_score(model.parallel, sets, never_stop) if sets else None


def _encode_lines(lines: list[str]) -> bytes:
    return "".join(line.replace("\n", " ") + "\n" for line in lines).encode()


def _record_translations(run: Run, split: str, metric_prefix: str, scored: ScoredTranslations) -> None:
    """Store a split's translations, references and scores in the run, and add the scores to its metrics."""
    run.write_translations(
        {
            f"{split}.txt": _encode_lines(scored.translations),
            f"{split}-references.txt": _encode_lines(scored.references),
            f"{split}.json": files.encode_json({"scores": scored.scores, "signatures": scored.signatures}),
        }
    )
    run.metrics.append(run.total_steps, run.attempts()[-1].number, scored.metrics(metric_prefix))
    log.info(
        "%s: BLEU %.2f, chrF %.2f (%s)", split, scored.scores["bleu"], scored.scores["chrf"], scored.signatures["bleu"]
    )
