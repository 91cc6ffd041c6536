"""What `auto` becomes in the `train` and `model` sections. Importing this does not import torch."""

import math

from ...recipes.model import GPTConfig, PretrainedConfig
from ...recipes.schema import Recipe
from ...recipes.syntax import flatten

VERSION = 2
"""To be raised when an `auto` changes, so that no study ranks its new runs against those of other defaults.

A study counts the values of `regularisation` themselves, since few runs have any.
"""
_NOAM_WARMUP = 400
_LONG_RUN_STEPS = 1200  # a shorter run gains from a higher rate
_MAX_BOOST = 2
_PATIENCE = 3
_BASE_PARAMETERS = (10e6, 80e6)  # in its blocks: a base is small up to the first, and large from the second on
_MOST_PLAIN_EPOCHS = 2  # up to here, regularising gains nothing
_MIN_DECAY_STEPS = 12
"""With a shorter time, one step would decay the embedding, whose rate is up to ten times Muon's, past zero."""


def muon_lr(width: int) -> float:
    """Return Muon's learning rate in a long run. One rate suits any width, but narrow models gain from more."""
    return 0.02 * math.sqrt(256 / min(256, max(64, width)))


def _pretrains_under_muon(recipe: Recipe) -> bool:
    is_new_gpt = isinstance(recipe.model, GPTConfig) and not recipe.model.init_from
    return is_new_gpt and recipe.optimizer_kind == "muon" and recipe.task == "lm"


def peak_lr(recipe: Recipe, steps: int | None = None) -> float:
    """Return `train.optimizer.lr`, with `auto` resolved for a run of so many steps, or else for a long one."""
    if (lr := recipe.train.optimizer.lr) != "auto":
        return lr
    lr = recipe.task_spec.defaults.lr_share * _model_lr(recipe)
    if steps and _pretrains_under_muon(recipe):
        lr *= min(_MAX_BOOST, math.sqrt(max(1, _LONG_RUN_STEPS / steps)))
    return lr


def lr_for_small_base(recipe: Recipe, width: int, layers: int) -> float | None:
    """Return what `lr: auto` is for a pretrained base of this size; None if it is large, and so takes `peak_lr`.

    A small base would hardly move at a large one's rate. It gets the rate of a model of lmkiln's own, and between the
    two sizes the rate falls evenly on logarithmic scales.
    """
    small, large = _BASE_PARAMETERS
    smallness = min(1, math.log(large / (12 * layers * width**2)) / math.log(large / small))
    if recipe.train.optimizer.lr != "auto" or smallness <= 0:
        return None
    has_adapters = isinstance(recipe.model, PretrainedConfig) and recipe.model.lora is not None
    small_lr = _adamw_lr(width) * (3 if has_adapters else 1)
    boost = (small_lr / _large_base_lr(has_adapters)) ** smallness
    return float(f"{peak_lr(recipe) * boost:.2g}")


def _large_base_lr(has_adapters: bool) -> float:
    return 2e-4 if has_adapters else 2e-5


def _adamw_lr(width: int) -> float:
    return min(3e-3, 0.5 / width)


def _model_lr(recipe: Recipe) -> float:
    config = recipe.model
    if isinstance(config, PretrainedConfig):
        adamw_lr = _large_base_lr(config.lora is not None)
        # Muon's update of a matrix D wide has an RMS of 1 / √D, and AdamW's one of about 0.3.
        return 10 * adamw_lr if recipe.optimizer_kind == "muon" else adamw_lr
    if recipe.optimizer_kind == "muon":  # a translation model sees its pairs many times, so it gets smaller steps
        return muon_lr(config.width) / (2 if config.kind == "seq2seq" else 1)
    if recipe.train.schedule.kind == "noam":
        warmup = recipe.train.schedule.warmup
        return 1 / math.sqrt(config.width * (_NOAM_WARMUP if warmup == "auto" else max(1, warmup)))
    return _adamw_lr(config.width)


def regularisation(recipe: Recipe, steps: int, epochs: float) -> dict[str, object]:
    """Return the decay and the dropout for pretraining that repeats its text, by dotted key.

    Decay makes the weights an average over the last 1 / (lr * decay) steps. Holding that time to an epoch or two
    keeps the model from learning the text by heart, whatever the batch size. Dropout helps only past 8 epochs.
    """
    epochs = round(epochs, 1)
    if epochs <= _MOST_PLAIN_EPOCHS or not _pretrains_under_muon(recipe):
        return {}
    decay_steps = max(_MIN_DECAY_STEPS, steps / epochs * 4 / math.sqrt(epochs))
    decay = round(1 / (peak_lr(recipe, steps) * decay_steps), 4)
    return {
        "train.optimizer.weight_decay": max(decay, recipe.task_spec.defaults.muon_weight_decay),
        "train.optimizer.embedding_decay": decay,
        "model.dropout": round(min(0.2, max(0.0, 0.05 * math.log2(epochs / 8))), 2),
    }


def resolve_auto(recipe: Recipe, steps: int, epochs: float = 1) -> Recipe:
    """Return the recipe with its steps and each `auto` written out, so that later defaults cannot change the run.

    With 0 steps, as under `train.minutes`, those are left for when the steps are known.
    """
    settings = auto_settings(recipe, steps, epochs) if steps else {}
    return recipe.with_values({"tokenizer": recipe.tokenizer_in_use, **settings})


def auto_settings(recipe: Recipe, steps: int, epochs: float) -> dict[str, object]:
    """Return the steps, and what each `auto` becomes in a run of that length and so many epochs, by dotted key."""
    train = recipe.train
    task = recipe.task_spec
    muon = recipe.optimizer_kind == "muon"
    usual_warmup = min(2000, steps // 20)
    choices: dict[str, object] = {
        "train.optimizer.kind": recipe.optimizer_kind,
        "train.optimizer.lr": peak_lr(recipe, steps),
        "train.optimizer.betas": [0.6, 0.99] if _pretrains_under_muon(recipe) else [0.9, 0.95],
        "train.optimizer.weight_decay": task.defaults.muon_weight_decay if muon else 0.1,
        "train.optimizer.embedding_decay": task.defaults.muon_embedding_decay if muon else 0,
        "train.optimizer.momentum": 0.9 if steps < 1000 else 0.95,
        "train.schedule.warmup": _NOAM_WARMUP if train.schedule.kind == "noam" else usual_warmup // (10 if muon else 1),
        "train.schedule.decay": 0.65 if muon else 0.4,
        "train.patience": _PATIENCE,
        # A translation step comes from one source, so a step from a small source could pass for a spike.
        "train.guard.enabled": recipe.task != "translation" or len(recipe.data.training_sources) == 1,
    }
    if isinstance(recipe.model, GPTConfig):
        choices |= {"model.init": "zero_out" if muon else "normal", "model.dropout": 0.0}
    choices |= regularisation(recipe, steps, epochs)
    given = flatten(recipe.model_dump(include={"train", "model"}))
    settings = {"train.steps": steps} | {key: value for key, value in choices.items() if given[key] == "auto"}
    if train.length_warmup and not train.length_warmup.steps:
        warmup = usual_warmup if train.schedule.warmup == "auto" else train.schedule.warmup
        settings["train.length_warmup.steps"] = max(1, warmup)
    return settings
