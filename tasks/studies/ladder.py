"""A forecast's ladder: small, short runs of the recipe's own kind of model, which share a part of its FLOPs."""

import math
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...modeling.models import build_model
from ...recipes.model import GPTConfig
from ...recipes.schema import Recipe

# Each rung's FLOPs over the top one's, and its model's size over that which keeps the recipe's tokens to a parameter.
_RUNGS = [(1, 1), (1 / 2, 1), (1 / 4, 1), (1 / 8, 1), (1 / 16, 1), (1 / 4, 2), (1 / 4, 1 / 2), (1 / 16, 2)]
_DEPTH_EXPONENT = 0.7  # of the width
_BATCH_EXPONENT = 0.5  # of the tokens
_MIN_WIDTH = 16
_MIN_LAYERS = 4  # among fewer, each one changes what a model can learn
_MAX_GROWTH = 3  # of the width
MIN_STEPS = 30


class Shape(NamedTuple):
    """A model like the recipe's, of another size."""

    config: GPTConfig
    parameters: int
    token_flops: float
    """Of training on one token. It is the model's size in the scaling law, so the head and attention count."""


class Rung(NamedTuple):
    """A run of some shape."""

    shape: Shape
    steps: int
    batch_size: int

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_size * self.shape.config.context

    @property
    def flops(self) -> float:
        return self.tokens * self.shape.token_flops


def check_forecastable(recipe: Recipe) -> None:
    if recipe.task != "lm" or not isinstance(recipe.model, GPTConfig) or recipe.model.init_from:
        raise InputError(
            "a forecast scales a new `gpt` of plain text up from smaller ones, so it cannot predict fine-tuning, "
            "translation or another family. `lmkiln sweep --over train.steps=…` compares shorter runs of any recipe"
        )
    if recipe.train.minutes:
        raise InputError("a forecast needs the run's length: give train.steps, tokens or epochs, and not train.minutes")


def shape_of(config: GPTConfig) -> Shape:
    """Measure a model whose sizes are resolved."""
    model = build_model(config, None)
    row_flops = model.flop_costs().of(np.array([config.context]), np.zeros(0))
    return Shape(config, model.parameter_counts().total, row_flops / config.context)


def _resized(config: GPTConfig, width: int) -> GPTConfig:
    """Return the model at another width. Its depth, heads and feed-forward layers follow."""
    scale = width / config.width
    heads = next(count for count in range(max(1, round(width / config.head_dim)), 0, -1) if not width % (2 * count))
    group = math.gcd(heads, config.n_heads // config.n_kv_heads)

    def scaled(hidden_width: int) -> int:
        return 8 * max(1, round(hidden_width * scale / 8))

    sizes = {"width": width, "heads": heads, "kv_heads": heads // group, "ffn_width": scaled(config.hidden_width)}
    moe = config.moe and config.moe.replace(expert_width=scaled(config.expert_width))
    layers = max(min(config.layers, _MIN_LAYERS), round(config.layers * scale**_DEPTH_EXPONENT))
    return config.replace(**sizes, layers=layers, moe=moe)


def family(config: GPTConfig) -> list[Shape]:
    """Return the model, and others from the narrowest to some times its width. Wide ones keep its size of head."""
    widest = _MAX_GROWTH * max(_MIN_WIDTH, config.width)
    fine = range(_MIN_WIDTH, min(widest, max(64, 3 * config.head_dim)), 8)
    coarse = range(fine.stop + -fine.stop % config.head_dim, widest + 1, config.head_dim)
    widths = sorted({*fine, *coarse} - {config.width})
    return [shape_of(config), *(shape_of(_resized(config, width)) for width in widths)]


def rung_for(shape: Shape, flops: float, target: Rung) -> Rung:
    """Return a shape's run of at most so many FLOPs. Fewer tokens than the target's go in smaller batches."""
    tokens = flops / shape.token_flops
    batch_size = max(1, round(target.batch_size * min(1, tokens / target.tokens) ** _BATCH_EXPONENT))
    return Rung(shape, int(tokens / (batch_size * shape.config.context)), batch_size)


def design(target: Rung, shapes: list[Shape], share: float) -> list[Rung]:
    """Return the rungs, the largest first. Refuse a share that leaves some of them too short to say anything."""
    top_flops = share * target.flops / sum(part for part, _ in _RUNGS)
    rungs: list[Rung] = []
    for part, factor in _RUNGS:
        flops = part * top_flops
        wanted = factor * target.shape.token_flops * math.sqrt(flops / target.flops)
        # Near the narrowest model, the one that is wanted may be taken.
        options = (rung_for(shape, flops, target) for shape in shapes)
        rungs.append(min(options, key=lambda rung: (rung in rungs, abs(math.log(rung.shape.token_flops / wanted)))))
    if (steps := min(rung.steps for rung in rungs)) < MIN_STEPS:
        raise InputError(
            f"a ladder for {100 * share:g}% of this run's FLOPs cannot support a forecast: its shortest run would have "
            f"{steps} steps, and needs {MIN_STEPS}. Give a larger --share, or simply train so small a run"
        )
    return rungs


def recipe_of(rung: Rung, recipe: Recipe, target: Rung) -> Recipe:
    """Return a rung's recipe. It is evaluated only at its end, and on one machine."""
    values: dict[str, object] = {
        "model": rung.shape.config.model_dump(),
        "train.steps": rung.steps,
        "train.batch_size": rung.batch_size,
        "train.length_warmup": None,
        "eval.every": rung.steps,
        "eval.benchmarks": [],
        "eval.prompts": [],
        "checkpoint.keep_every": None,
        "compute": recipe.compute.replace(nodes=1, devices="auto", strategy="auto", shards="auto"),
    }
    if (warmup := recipe.train.schedule.warmup) != "auto":
        values["train.schedule.warmup"] = round(warmup * rung.steps / target.steps)
    return recipe.with_values(values)
