"""The learning rate as a pure function of the step."""

import math
from collections.abc import Callable

from ..recipes.schema import Recipe
from ..recipes.training import Schedule


def _cosine(schedule: Schedule, done: int, warmup: int, steps: int) -> float:
    return (1 + math.cos(math.pi * (done - warmup) / (steps - warmup))) / 2


def _wsd(schedule: Schedule, done: int, warmup: int, steps: int) -> float:
    return min(1.0, (steps - done) / max(1.0, min(schedule.decay * steps, steps - warmup)))


_SHAPES: dict[str, Callable[[Schedule, int, int, int], float]] = {"cosine": _cosine, "wsd": _wsd}


def warmup_steps(schedule: Schedule, steps: int) -> int:
    return min(2000, steps // 20) if schedule.warmup == "auto" else schedule.warmup


def peak_rate(recipe: Recipe) -> float:
    lr = recipe.train.optimizer.lr
    return min(3e-3, 0.5 / recipe.model.width) if lr == "auto" else lr


def factor(schedule: Schedule, step: int, steps: int) -> float:
    """The share of the peak rate at a step from 1 to `steps`. No step has a rate of zero."""
    warmup = warmup_steps(schedule, steps)
    if step <= warmup:
        return step / warmup
    return schedule.floor + (1 - schedule.floor) * _SHAPES[schedule.kind](schedule, step - 1, warmup, steps)
