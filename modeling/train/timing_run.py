"""`train.minutes`: a timing run measures some steps and a part of an evaluation, and the run pins the steps that fit.

The timed steps are then undone, so the run is bit for bit one that was given that number as `train.steps`.
"""

import time
from bisect import bisect_right
from typing import Any

import torch

from ...recipes.schema import Recipe
from ...storage.run.attempts import Attempt
from ...storage.run.folder import Run
from ..common import MAX_USEFUL_EPOCHS, ceil_div
from ..distributed.context import DistContext
from ..models.gpt import GPT
from ..optim import defaults
from .evaluation_schedule import eval_interval
from .heartbeat import Heartbeat
from .trainer import Trainer

_TIMING_SHARE = 0.05  # the share of the run's time that is spent on timing steps
_MAX_SECONDS = 60
_UNTIMED_STEPS = 3  # the first steps compile and allocate
_MIN_TIMED_STEPS = 3
_EVALUATION_SHARE = 0.1  # the share of the validation text that is timed
_PROVISIONAL_STEPS = 10_000  # decides only the learning rates of the timing run
_MAX_STEPS = 2**40


def build_trainer(run: Run, attempt: Attempt, recipe: Recipe, dist: DistContext, heartbeat: Heartbeat) -> Trainer:
    """Return the Trainer of an attempt. Under `train.minutes`, first measure how many steps fit, and pin them."""
    minutes = recipe.train.minutes
    if minutes is None:
        return Trainer(run, attempt, recipe, dist, heartbeat)
    provisional = defaults.resolve_auto(recipe.with_values({"train.length_warmup": None}), _PROVISIONAL_STEPS)
    trainer = Trainer(run, attempt, provisional, dist, heartbeat)
    weights = trainer.model.model_state()
    first_weights = {name: shard.tensor.to("cpu", copy=True) for name, shard in weights.items()}

    began = time.monotonic()
    timing_seconds = min(_MAX_SECONDS, _TIMING_SHARE * 60 * minutes)
    step_seconds = _time_steps(trainer, timing_seconds)
    evaluation_seconds = _time_evaluation(trainer)
    epochs_per_step = trainer.epochs / _PROVISIONAL_STEPS

    def settings_that_fit() -> dict[str, Any]:
        seconds_left = 60 * minutes - (time.monotonic() - began)
        steps = steps_that_fit(recipe, seconds_left, step_seconds, evaluation_seconds, epochs_per_step)
        return dist.from_rank_0(defaults.auto_settings(recipe, steps, steps * epochs_per_step))

    settings = settings_that_fit()
    if (dropout := settings.get("model.dropout")) and isinstance(model := trainer.model.model, GPT):
        model.set_dropout(dropout)  # which takes time too
        trainer.start_over(provisional)
        step_seconds = _time_steps(trainer, timing_seconds / 2)
        settings = settings_that_fit() | {"model.dropout": dropout}
    for name, shard in trainer.model.model_state().items():
        shard.tensor.copy_(first_weights[name])
    if trainer.stopping:
        trainer.start_over(provisional)
        return trainer

    steps = settings["train.steps"]
    if dist.rank == 0:
        run.length.write({"steps": steps, "settings": settings})
    trainer.start_over(recipe.with_values(settings))
    heartbeat.add_note(
        f"a step takes {step_seconds:.3g} s and an evaluation {evaluation_seconds:.3g} s, "
        f"so {minutes:g} minute(s) are {steps:,} steps{_remark_on_repeats(trainer)}"
    )
    if (warmup := int(trainer.recipe.train.schedule.warmup)) > steps / 2:
        heartbeat.add_note(f"train.schedule.warmup is {warmup:,} steps, which is too long for that; `auto` would fit")
    return trainer


def steps_that_fit(
    recipe: Recipe, seconds: float, step_seconds: float, evaluation_seconds: float, epochs_per_step: float = 0
) -> int:
    """Return the most steps that fit into `seconds` with their evaluations, and at least one."""

    def duration(steps: int) -> float:
        return (
            steps * step_seconds
            + ceil_div(steps, eval_interval(recipe, steps, steps * epochs_per_step)) * evaluation_seconds
        )

    return max(1, bisect_right(range(1, _MAX_STEPS), seconds, key=duration))


def _now(trainer: Trainer) -> float:
    """Return the time at which the device has done all that it was given."""
    if trainer.dist.device.type == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()


def _time_steps(trainer: Trainer, seconds: float) -> float:
    """Train for about `seconds`, and return the mean seconds of a step."""
    with trainer.step_batches() as loader:

        def step() -> None:
            trainer.step += 1
            trainer.train_step(*loader.get(trainer.step))
            trainer.pending.clear()

        while trainer.step < _UNTIMED_STEPS and trainer.should_continue():
            step()
        began = _now(trainer)
        count = 0
        while trainer.should_continue():
            if not trainer.dist.any_rank(count < _MIN_TIMED_STEPS or time.monotonic() - began < seconds):
                break
            step()
            count += 1
        return (_now(trainer) - began) / max(1, count)


def _time_evaluation(trainer: Trainer) -> float:
    """Estimate the seconds of an evaluation, by timing a part of the validation text and all the samples."""
    objective = trainer.objective
    all_targets = sum(eval_set.targets for eval_set in trainer.data.eval_sets.values())
    part_tokens = max(1, int(_EVALUATION_SHARE * all_targets))
    part = objective.eval_sets(trainer.run.dataset().validation(), trainer.run.store, part_tokens)
    scale = all_targets / max(1, sum(eval_set.targets for eval_set in part.values()))
    began = scored = _now(trainer)
    with trainer.evaluating() as scorer:  # a stop ends the block early
        objective.evaluate(scorer, part)
        scored = _now(trainer)
        objective.samples(scorer, trainer.recipe.eval)
    return scale * (scored - began) + _now(trainer) - scored


def _remark_on_repeats(trainer: Trainer) -> str:
    """Return a warning to append to the note if the steps repeat the text too often, and else nothing."""
    is_often = trainer.epochs > MAX_USEFUL_EPOCHS
    return f". They read the text {trainer.epochs:.1f} times, so watch the validation loss" if is_often else ""
