"""When a run is evaluated, and when its evaluations say that it should stop."""

import math

from ...recipes.schema import Recipe
from ...storage.run.checkpoints import TrainerState
from ..common import ceil_div

_USUAL_INTERVAL = 200
_MOST_EPOCH_EVALUATIONS = 20
CLEARLY_WORSE = 0.02  # of the best score; at a constant learning rate, scores wander by about half of that


def eval_interval(recipe: Recipe, total_steps: int, epochs: float) -> int:
    """Return `eval.every`, with `auto` resolved. A run that repeats its text may be at its best after any epoch."""
    if recipe.eval.every != "auto":
        return recipe.eval.every
    if evaluations := recipe.task_spec.defaults.evaluations:
        return ceil_div(total_steps, evaluations)
    if round(epochs) > 1 and recipe.checkpoint.export == "best":
        return min(_USUAL_INTERVAL, math.ceil(total_steps / min(round(epochs), _MOST_EPOCH_EVALUATIONS)))
    return _USUAL_INTERVAL


def count_evaluation(state: TrainerState, score: float, best_score: float) -> None:
    """Count an evaluation towards `train.patience`, if it is clearly worse than the best, and no step forward."""
    if score <= best_score + CLEARLY_WORSE * abs(best_score):
        state.worse_evaluations = 0
    elif state.last_score is None or score >= state.last_score:
        state.worse_evaluations += 1
    state.last_score = score


def has_run_out_of_patience(recipe: Recipe, state: TrainerState) -> bool:
    patience = recipe.train.patience
    return isinstance(patience, int) and state.worse_evaluations >= patience
