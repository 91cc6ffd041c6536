"""Learning-rate schedules, as pure functions of the step."""

import math

from ...recipes.training import ScheduleConfig


def lr_factor(config: ScheduleConfig, step: int, total_steps: int) -> float:
    """Return the share of the peak learning rate at a step from 1 to `total_steps`. It is never zero.

    The config's `auto` values must have been resolved.
    """
    warmup = int(config.warmup)
    if step <= warmup:
        return step / warmup
    done = step - 1
    match config.kind:
        case "cosine":
            decayed = (1 + math.cos(math.pi * (done - warmup) / (total_steps - warmup))) / 2
        case "wsd":
            decay_steps = max(1.0, min(float(config.decay) * total_steps, total_steps - warmup))
            decayed = min(1.0, (total_steps - done) / decay_steps)
        case "noam":
            decayed = math.sqrt(max(1, warmup) / step)
    return config.floor + (1 - config.floor) * decayed
