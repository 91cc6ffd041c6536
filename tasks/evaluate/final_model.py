"""A run's final model: choosing its weights, judging them if the run is a refresh, and exporting them."""

import logging

import torch

from ...modeling.inference import TrainedModel, default_device
from ...modeling.objectives.benchmark import RunBenchmarks
from ...modeling.objectives.scorer import ALL_TOKENS
from ...modeling.objectives.translation import TranslationObjective
from ...modeling.train.evaluation_schedule import CLEARLY_WORSE
from ...storage.formats.export import WeightsRef
from ...storage.run.folder import Run
from ...storage.run.translations import ScoredTranslations, write_translations
from ..export.huggingface import export
from ..runs import held_out
from ..runs.exported import Exported
from .exam import Exam, compare
from .judge import judge

log = logging.getLogger(__name__)


def export_final_model(run: Run) -> None:
    """Write the run's export, which makes the run finished; or decline a refresh. It runs as a job."""
    weights, reason, validation = _choose_weights(run)
    log.info("taking %s%s", weights.describe(), f": {reason}" if reason else "")
    if run.manifest.champion and run.verdict.read() is None:
        judge(run, lambda device: _load(run, weights, device)).write(run)
    if run.is_declined():
        return
    _score_final_model(run, weights, validation)
    Exported.of(run, weights, reason).write(run)
    log.info("writing the model, and checking that it loads")
    export(_load(run, weights, "cpu"), run.fetch_export())


def _load(run: Run, weights: WeightsRef, device: str) -> TrainedModel:
    return average_checkpoints(run, weights.averaged or [weights.step], device)


def _choose_weights(run: Run) -> tuple[WeightsRef, str, ScoredTranslations | None]:
    """Return the weights to export, why they are not simply the last, and any translations that the choice has made."""
    recipe = run.recipe()
    checkpoints = run.checkpoints
    last = WeightsRef(name=run.name, uid=run.manifest.uid, step=run.saved_step())
    scores = checkpoints.scores() if recipe.checkpoint.export == "best" else {}
    ranked = sorted(scores, key=scores.__getitem__)
    if recipe.task != "translation" and ranked[:1] == [last.step]:  # as in most runs; loading it will hash it
        return last, "", None
    best_step = next((step for step in ranked if checkpoints.is_usable(step)), None)
    if best_step is None:
        return last, "", None
    best = last.model_copy(update={"step": best_step})
    if recipe.task == "translation":
        return _best_or_average(run, best, scores)
    if best_step == last.step:
        return last, "", None

    exam = Exam(run, {"all": held_out.kept_by(run)})
    comparison = compare(*(exam.losses(_load(run, weights, exam.device), "all") for weights in (last, best)))
    if comparison is None:
        return best, "it has the best validation score", None
    losses = f"a validation loss of {comparison.first:.3f}, against {comparison.second:.3f} at step {best_step:,}"
    # A few documents can prove nothing, so a large difference counts without proof.
    if comparison.difference.sign() > 0 or comparison.first > (1 + CLEARLY_WORSE) * comparison.second:
        return best, f"the last step is worse, with {losses}", None
    return last, f"it is as good as the best within the noise, with {losses}", None


def _score_final_model(run: Run, weights: WeightsRef, validation: ScoredTranslations | None) -> None:
    """Log what is measured once, on the weights that leave: a translator's splits, and the benchmarks in full."""
    recipe = run.recipe()
    lacks_benchmarks = run.benchmarks() and weights.step != run.total_steps  # the trainer scores that step in full
    if recipe.task != "translation" and not lacks_benchmarks:
        return
    model = _load(run, weights, default_device(recipe.compute))
    attempt = run.attempts()[-1].number
    if lacks_benchmarks:
        scores = RunBenchmarks(run, recipe, model.objective, 1).evaluate(model.scorer, in_full=True)
        run.metrics.append(run.last_step, attempt, {f"final/{name}": value for name, value in scores.items()})
        return
    by_split = {
        "validation": validation or _translate(model, run, "validation"),
        "test": _translate(model, run, "test"),
    }
    translated = {split: scored for split, scored in by_split.items() if scored}
    write_translations(run, translated)
    for split, scored in translated.items():
        run.metrics.append(run.last_step, attempt, scored.metrics("test" if split == "test" else "final/val"))
        log.info("%s: BLEU %.2f, chrF %.2f (%s)", split, *scored.scores.values(), scored.signatures["bleu"])


def _best_or_average(
    run: Run, best: WeightsRef, scores: dict[int, float]
) -> tuple[WeightsRef, str, ScoredTranslations | None]:
    """Choose between a translator's best checkpoint and the mean of its last ones, by their validation BLEU."""
    recipe = run.recipe()
    as_best = (best, "it has the best validation BLEU", None)
    intact = [step for step in sorted(scores) if run.checkpoints.is_usable(step)]
    last_steps = intact[-recipe.checkpoint.average :]
    if len(last_steps) < 2:
        return as_best

    average = average_checkpoints(run, last_steps, default_device(recipe.compute))
    objective = average.objective
    assert isinstance(objective, TranslationObjective)
    sets = objective.eval_sets(run.dataset().validation(), run.store, recipe.eval.max_tokens)
    validation = objective.translate_and_score(average.scorer, sets)
    metrics = objective.evaluate_loss(average.scorer, sets) | validation.metrics("val")
    log.info("%s has a validation BLEU of %.2f", average.metadata.run.describe(), metrics["val/bleu"])
    if (objective.checkpoint_score(metrics) or 0) < scores[best.step]:
        return average.metadata.run, "its validation BLEU is above that of any one step", validation
    return as_best


@torch.no_grad()
def average_checkpoints(run: Run, steps: list[int], device: str) -> TrainedModel:
    """Return a model with the mean of these checkpoints' weights. It is a running mean, so two models are in memory."""
    average = TrainedModel.from_run(run, str(steps[-1]), device)
    for count, step in enumerate(steps[:-1], 2):
        for name, weights in TrainedModel.from_run(run, str(step), device).parallel.parameters.items():
            average.parallel.parameters[name].lerp_(weights, 1 / count)
    if len(steps) > 1:
        average.metadata.run.averaged = steps
    return average


def _translate(model: TrainedModel, run: Run, split: str) -> ScoredTranslations | None:
    """Translate and score a split, if the run has it. `eval.max_tokens` limits validation, but never the test."""
    assert isinstance(model.objective, TranslationObjective)
    splits = {name: source.splits[split] for name, source in run.dataset().sources.items()}
    sets = model.objective.eval_sets(splits, run.store, ALL_TOKENS if split == "test" else run.recipe().eval.max_tokens)
    return model.objective.translate_and_score(model.scorer, sets) if sets else None
