"""The benchmarks of a run in training: a fixed part of each at every evaluation, and all of it at the end."""

from functools import cached_property

import numpy as np

from ...errors import KilnError
from ...recipes.schema import Recipe
from ...storage.formats import benchmark
from ...storage.run.folder import Run
from ..data.prefix_tree import grow_trees
from ..objectives.base import Objective
from ..objectives.benchmark import Benchmark
from ..objectives.scorer import Scorer

_TOKEN_SHARE = 0.04
"""The parts' tokens, as a share of those trained on between two evaluations. Scoring costs a third of training."""
_LEAST_QUESTIONS = 16
_MOST_QUESTIONS = 1000


class RunBenchmarks:
    """Scores a run's benchmarks on all ranks. The parts follow from the recipe alone, and not from the machines."""

    def __init__(self, run: Run, recipe: Recipe, objective: Objective, eval_every: int) -> None:
        self._run = run
        self._recipe = recipe
        self._objective = objective
        self._eval_every = eval_every
        self._parts: dict[str, list[int]] = {}  # by name

    @cached_property
    def _benchmarks(self) -> list[Benchmark]:
        benchmarks = []
        for name, packed in self._run.benchmarks().items():
            path = self._run.store.fetch(f"{packed.folder}/{benchmark.FILE}")
            if not path.exists():
                raise KilnError(f"the questions of {name} are gone from the cache; run again, and they are read anew")
            benchmarks.append(
                Benchmark(name, benchmark.read_questions(path), packed.config["shots"], packed.config["seed"])
            )
        return benchmarks

    def __bool__(self) -> bool:
        return bool(self._benchmarks)

    def _step_tokens(self) -> float:
        recipe = self._recipe
        if recipe.task == "lm":
            return recipe.train.batch_size * recipe.model.context
        shards = [shard for source in self._run.mixture()[0].sources for shard in source.shards]
        tokens = sum(shard.tokens for shard in shards)
        return recipe.train.batch_size * tokens / sum(shard.documents for shard in shards)

    def _part_of(self, scored: Benchmark, shares_contexts: bool) -> list[int]:
        if (count := self._recipe.eval.benchmark_questions) != "auto":
            return scored.sample(count)
        budget = _TOKEN_SHARE * self._eval_every * self._step_tokens() / len(self._benchmarks)
        candidates = scored.sample(_MOST_QUESTIONS)
        max_size = 2 * self._recipe.model.context
        max_nodes = max_size if shares_contexts else 0
        costs = [
            sum(min(len(tree), max_size) for tree in grow_trees(dict(enumerate(group)), max_nodes))
            for group in scored.encode(candidates, self._objective)
        ]
        return candidates[: max(_LEAST_QUESTIONS, int(np.cumsum(costs).searchsorted(budget)))]

    def evaluate(self, scorer: Scorer, *, in_full: bool) -> dict[str, float]:
        """Return the `bench/` metrics."""
        metrics: dict[str, float] = {}
        for scored in self._benchmarks:
            if not in_full and scored.name not in self._parts:
                self._parts[scored.name] = self._part_of(scored, scorer.model.model.scores_trees)
            indexes = scored.sample(None) if in_full else self._parts[scored.name]
            metrics |= scored.answer(indexes, scorer, self._objective).metrics(scored.name)
        return metrics
