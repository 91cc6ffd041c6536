"""How a recipe spends its data: the mix, the number of steps, and the passes over each source."""

import math

from ..recipes.schema import Recipe
from ..storage.dataset import Dataset, Ingredient, Segment
from .batches import apportion


class Budget:
    """It counts in draws: windows in `lm`, and conversations in `sft`."""

    def __init__(self, recipe: Recipe, dataset: Dataset) -> None:
        train, sources = recipe.train, recipe.data.sources
        splits = [dataset.sources[source.name].train for source in sources]
        sizes = [split.tokens / recipe.model.context if recipe.task == "lm" else split.documents for split in splits]
        mix = [
            Ingredient(name=source.name, weight=source.weight or size * source.repeat, shards=split.shards)
            for source, split, size in zip(sources, splits, sizes, strict=True)
        ]
        self.segment = Segment(first_step=1, batch_size=train.batch_size, sources=mix)

        epoch = sum(size * source.repeat for source, size in zip(sources, sizes, strict=True))
        tokens_in_a_draw = sum(split.tokens for split in splits) / sum(sizes)
        draws = train.tokens / tokens_in_a_draw if train.tokens else (train.epochs or 1) * epoch
        self.steps = train.steps or max(1, math.ceil(round(draws / self.segment.batch_size, 6)))
        counts = apportion(self.steps * self.segment.batch_size, [source.weight for source in mix])
        self.passes = {source.name: count / size for source, count, size in zip(mix, counts, sizes, strict=True)}
