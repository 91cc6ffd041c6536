"""What `auto` means in the sections that define the experiment."""

import math
from typing import Any

from ..recipes.schema import Recipe

MUON_RATE = 0.02


def optimizer_kind(recipe: Recipe) -> str:
    kind = recipe.train.optimizer.kind
    return kind if kind != "auto" else "adamw" if recipe.model.init_from else "muon"


def peak_rate(recipe: Recipe) -> float:
    if (lr := recipe.train.optimizer.lr) != "auto":
        return lr
    return MUON_RATE if optimizer_kind(recipe) == "muon" else min(3e-3, 0.5 / recipe.model.width)


def beside_muon(role: str, width: int) -> float:
    """AdamW's rate, as a multiple of Muon's. Muon's steps suit any width as they are; the head's must shrink."""
    return {"embedding": 0.2, "head": 0.008 * math.sqrt(128 / width), "other": 0.008}[role] / MUON_RATE


def tuned(recipe: Recipe, steps: int) -> Recipe:
    """The recipe with each choice written out, so that a later version's defaults cannot move a run."""
    muon, train = optimizer_kind(recipe) == "muon", recipe.train
    warmup = train.schedule.warmup
    choices: dict[str, tuple[Any, Any]] = {
        "model.init": (recipe.model.init, "zero_out" if muon and not recipe.model.init_from else "normal"),
        "train.optimizer.kind": (train.optimizer.kind, optimizer_kind(recipe)),
        "train.optimizer.lr": (train.optimizer.lr, peak_rate(recipe)),
        "train.optimizer.weight_decay": (train.optimizer.weight_decay, 0.01 if muon else 0.1),
        "train.schedule.warmup": (warmup, min(2000, steps // 20) // (10 if muon else 1)),
        "train.schedule.decay": (train.schedule.decay, 0.65 if muon else 0.4),
    }
    if train.length_warmup:
        usual = min(2000, steps // 20) if warmup == "auto" else warmup
        choices["train.length_warmup.steps"] = train.length_warmup.steps or "auto", max(1, usual)
    chosen = [f"{key}={choice}" for key, (given, choice) in choices.items() if given == "auto"]
    return recipe.with_overrides([f"train.steps={steps}", *chosen])
