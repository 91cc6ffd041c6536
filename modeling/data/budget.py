"""How a recipe spends its data: the mixture, the number of steps, and the epochs over each source."""

import math
from collections.abc import Sequence

from ...recipes.schema import Recipe
from ...storage import files
from ...storage.formats.dataset import Dataset, MixturePhase, MixtureSource, Split
from ...storage.workspace import Workspace
from . import pools
from .sampler import apportion
from .translation import count_batches


def _samples_per_epoch(split: Split, recipe: Recipe) -> float:
    """Return the windows or the rows in a split, whichever the task counts."""
    return split.tokens / recipe.model.context if recipe.task_spec.sample_unit == "window" else split.documents


def _pool_batches(source: MixtureSource, max_tokens: int, workspace: Workspace) -> list[int]:
    """Return `count_batches`, which the workspace remembers, since it opens every shard."""
    key = f"batches of {files.digest([source.model_dump(include={'shards', 'pool_limits'}), max_tokens])}"
    counts: list[int] | None = workspace.stat_cache.recall(key)
    if counts is None:
        counts = count_batches(source.shards, source.pool_limits, workspace.store, max_tokens)
        workspace.stat_cache.remember(key, counts)
    return counts


class Budget:
    """Turns `train.steps`, `tokens` or `epochs` into steps. It counts in the task's samples: windows, rows or batches.

    `phase` is the mixture from step 1 on, `steps` the run's length, `epochs` the number of epochs that was asked
    for, and `source_epochs` how often each source will in fact be read. Under `train.minutes` there are 0 steps, and no
    such epochs. A source that is in the `earlier` mixture, of the same run or of its parent, keeps its order there.
    """

    def __init__(
        self, recipe: Recipe, dataset: Dataset, workspace: Workspace, earlier: Sequence[MixturePhase] = ()
    ) -> None:
        train = recipe.train
        task = recipe.task_spec
        sources = recipe.data.training_sources
        splits = [dataset.sources[source.name].train for source in sources]
        earlier_limits = {source.name: source.pool_limits for phase in earlier for source in phase.sources}
        weighted = []
        sizes = []
        for source, split in zip(sources, splits, strict=True):
            limits = earlier_limits.get(source.name, pools.LIMITS)
            mixed = MixtureSource(name=source.name, weight=0, shards=split.shards, pool_limits=limits)
            if task.sample_unit == "batch":
                mixed.pool_batches = _pool_batches(mixed, train.batch_tokens, workspace)
            sizes.append(sum(mixed.pool_batches) if mixed.pool_batches else _samples_per_epoch(split, recipe))
            mixed.weight = source.weight or sizes[-1] * source.repeat
            weighted.append(mixed)
        batch_size = 1 if task.sample_unit == "batch" else train.batch_size
        self.phase = MixturePhase(first_step=1, batch_size=batch_size, sources=weighted)

        epoch_size = sum(size * source.repeat for source, size in zip(sources, sizes, strict=True))
        tokens_per_sample = sum(split.tokens for split in splits) / sum(sizes)
        self.epochs = train.epochs or (1 if train.steps or train.tokens else task.defaults.epochs)
        samples = train.tokens / tokens_per_sample if train.tokens else self.epochs * epoch_size
        self.steps = 0 if train.minutes else train.steps or max(1, math.ceil(round(samples / batch_size, 6)))
        counts = apportion(self.steps * batch_size, [source.weight for source in weighted])
        self.source_epochs = {
            source.name: count / size for source, count, size in zip(weighted, counts, sizes, strict=True) if self.steps
        }


def mean_epochs(recipe: Recipe, dataset: Dataset, steps: int) -> float:
    """Return how often a run of so many steps reads a sample, on average over all that it draws.

    A task that counts in batches gets 1: counting those opens every shard, and its defaults already suit many epochs.
    """
    if recipe.task_spec.sample_unit == "batch":
        return 1
    sources = recipe.data.training_sources
    sizes = [_samples_per_epoch(dataset.sources[source.name].train, recipe) for source in sources]
    weights = [source.weight or size * source.repeat for source, size in zip(sources, sizes, strict=True)]
    shares = [weight / sum(weights) for weight in weights]
    return steps * recipe.train.batch_size * sum(share**2 / size for share, size in zip(shares, sizes, strict=True))


def remember_batch_counts(recipe: Recipe, dataset: Dataset, workspace: Workspace) -> None:
    """Count the batches of pairs now. It opens every shard, which `plan` and a GPU's worker then need not."""
    Budget(recipe, dataset, workspace)
    workspace.stat_cache.save()
