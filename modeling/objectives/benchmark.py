"""Scoring a benchmark as lm-evaluation-harness does: from questions to tokens, and from likelihoods to metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from ...errors import KilnError
from ...recipes.schema import Recipe
from ...storage.formats.benchmark import (
    FILE,
    Question,
    in_sample_order,
    most_shots,
    read_questions,
    require_enough_questions,
)
from ...storage.run.folder import Run
from ..common import derive_seed
from ..data.batch import Array
from ..data.prefix_tree import Request, grow_trees
from .base import Objective
from .scorer import Scorer

_ENCODED_TOGETHER = 500
_TOKEN_SHARE = 0.04
"""The parts' tokens, as a share of those trained on between two evaluations. Scoring costs a third of training."""
_LEAST_QUESTIONS = 16
_MOST_QUESTIONS = 1000


@dataclass(frozen=True)
class Answers:
    """A model's answers to some questions. Each list and array has an entry for each question."""

    questions: list[Question]
    log_likelihoods: list[Array]
    """For each question, those of its options."""
    is_right: Array
    is_right_norm: Array
    """Whether it is right when each log-likelihood is divided by its choice's characters."""
    is_cut: Array
    shots: int

    @property
    def bits(self) -> Array:
        """The negative log-likelihoods of the right answers, in bits."""
        pairs = zip(self.questions, self.log_likelihoods, strict=True)
        return np.array([-scores[question.answer] / math.log(2) for question, scores in pairs])

    @property
    def bytes(self) -> Array:
        """The sizes of the right answers, with the space before each."""
        return np.array([len(question.options[question.answer][1].encode()) for question in self.questions])

    def metrics(self, name: str) -> dict[str, float]:
        chances = [1 / len(question.options) if len(question.options) > 1 else 0 for question in self.questions]
        metrics = {
            "accuracy": self.is_right.mean(),
            "stderr": _standard_error(self.is_right),
            "accuracy_norm": self.is_right_norm.mean(),
            "stderr_norm": _standard_error(self.is_right_norm),
            "bits_per_byte": self.bits.sum() / self.bytes.sum(),
            "chance": np.mean(chances),
            "questions": len(self.questions),
            "cut": self.is_cut.sum(),
            "shots": self.shots,
        }
        return {f"bench/{name}/{key}": float(value) for key, value in metrics.items()}


def _standard_error(values: Array) -> float:
    return math.sqrt(values.var() / max(1, len(values) - 1))


@dataclass(frozen=True)
class Benchmark:
    """Questions to score, each after `shots` others that the `seed` chooses."""

    name: str
    questions: list[Question]
    shots: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        require_enough_questions(self.name, self.questions, self.shots)

    def sample(self, count: int | None) -> list[int]:
        """Return the indexes of `count` questions, or of all. A larger sample begins with any smaller one."""
        return list(range(len(self.questions))) if count is None else in_sample_order(self.questions)[:count]

    def _prompted(self, index: int) -> list[tuple[str, str]]:
        """Return a question's options, with the shots before each context. No shot is a copy of the question."""
        preamble = ""
        if self.shots:
            rng = np.random.RandomState(derive_seed(self.seed, index) % 2**32)  # its stream never changes
            shots: list[str] = []
            while len(shots) < self.shots:
                shot = self.questions[rng.randint(len(self.questions))].as_shot
                if shot != self.questions[index].as_shot and shot not in shots:
                    shots.append(shot)
            preamble = "".join(shot + "\n\n" for shot in shots)
        return [(preamble + context, continuation) for context, continuation in self.questions[index].options]

    def encode(self, indexes: Sequence[int], objective: Objective) -> list[list[Request]]:
        """Return the options of these questions as tokens, however long.

        White space that ends a context goes with the continuation, whose tokens are those that it has in the whole.
        """
        tokenizer = objective.tokenizer
        groups = [self._prompted(index) for index in indexes]
        options = (option for group in groups for option in group)
        texts = list({text for context, rest in options for text in (context.rstrip(), context + rest)})
        encodings = tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
        ids = {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}
        prefix = [objective.start_token] if objective.prompts_have_bos else []
        no_context = [tokenizer.eos if tokenizer.bos is None else tokenizer.bos]

        def request(context: str, continuation: str) -> Request:
            before = ids[context.rstrip()]
            after = ids[context + continuation][len(before) :] or tokenizer.encode(continuation) or [tokenizer.eos]
            return Request((prefix + before or no_context) + after, len(after))

        return [[request(*option) for option in group] for group in groups]

    def answer(self, indexes: Sequence[int], scorer: Scorer, objective: Objective) -> Answers:
        """Score these questions. A question that is longer than the context loses its start."""
        context = objective.config.context
        groups = []
        is_cut = []
        for start in range(0, len(indexes), _ENCODED_TOGETHER):
            scorer.check_stop()
            for group in self.encode(indexes[start : start + _ENCODED_TOGETHER], objective):
                is_cut.append(any(len(request.tokens) > context + 1 for request in group))
                groups.append([Request(tokens[-context - 1 :], min(targets, context)) for tokens, targets in group])
        log_likelihoods, is_greedy = scorer.likelihoods(groups)
        questions = [self.questions[index] for index in indexes]
        starts = [0, *accumulate(map(len, groups))][:-1]
        by_question = np.split(log_likelihoods, starts[1:])
        verdicts = np.array(list(map(_judge, questions, by_question, is_greedy[starts])))
        return Answers(questions, by_question, verdicts[:, 0], verdicts[:, 1], np.array(is_cut), self.shots)


def _judge(question: Question, log_likelihoods: Array, first_is_greedy: bool) -> tuple[bool, bool]:
    """Return whether the model is right, by the plain log-likelihoods and by those for each character."""
    if len(question.options) == 1:
        return first_is_greedy, first_is_greedy
    chars = np.array([max(1, len(continuation) - 1) for _, continuation in question.options])  # without the space
    return log_likelihoods.argmax() == question.answer, (log_likelihoods / chars).argmax() == question.answer


class RunBenchmarks:
    """Scores a run in training: on a fixed part of each benchmark at every evaluation, and on all of it at the end.

    The parts follow from the recipe alone, and not from the machines.
    """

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
            path = self._run.store.fetch(f"{packed.folder}/{FILE}")
            if not path.exists():
                raise KilnError(f"the questions of {name} are gone from the cache; run again, and they are read anew")
            questions = read_questions(path)
            # An older run may have counted copies towards its shots. It goes on with fewer, and its metrics say so.
            shots = min(packed.config["shots"], most_shots(questions))
            benchmarks.append(Benchmark(name, questions, shots, packed.config["seed"]))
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
