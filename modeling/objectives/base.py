"""The base class of the objectives: what the trainer, evaluation and export need to know of a task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
from torch import Tensor

from ...errors import InputError
from ...recipes.model import ModelConfig
from ...recipes.schema import Recipe
from ...recipes.training import EvalConfig, SamplingConfig
from ...storage.formats import shards
from ...storage.formats.dataset import MixturePhase, Split
from ...storage.formats.interface import Interface
from ...storage.formats.jsonl_log import Sample
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.store import Store
from ..data.batch import Array, Batch, BatchDataset
from ..data.loader import Inputs, Prefetcher, StepBatches
from ..distributed.parallel_model import ParallelModel
from ..models.base import TrainableModel
from ..nn.loss import LossSums
from .scorer import EvalSet, Scorer, loss_metrics

ShouldContinue = Callable[[], bool]
"""Polled between pieces of work. It turns false, on all ranks at once, when the run is to stop."""


def never_stop() -> bool:
    """A ShouldContinue for work outside training."""
    return True


@dataclass(frozen=True)
class FrozenModel:
    """A model that a loss compares with. It scores every example before the first step, and is not kept."""

    score_rows: Callable[[Scorer, pa.Table], Array]
    """Returns what the loss needs to know about some rows of a shard, (N, ...)."""
    scores: dict[int, Array] = field(default_factory=dict)
    """What that gave for each example, by its hash."""


class Response(NamedTuple):
    """A model's continuation, reply or translation. A translation has only its text."""

    text: str
    prompt_ids: Sequence[int] = ()
    ids: Sequence[int] = ()
    """The new tokens, without the one that it stopped at."""
    has_stopped: bool = True
    """False if it was cut off."""


class Objective:
    """A task, as the model sees it. A subclass gives `interface`, `dataset`, `make_eval_set` and `respond`."""

    continues_prompt = False
    """Whether a response is the continuation of its prompt, and not an answer to it."""
    reports_accuracy = False
    """Whether the model's sums have `correct`, for `val/accuracy`."""

    def __init__(
        self, config: ModelConfig, tokenizer: TextTokenizer, start_token: int, beam: int, inherited: Interface
    ) -> None:
        """`inherited` is the interface of the model that the run starts from."""
        self.config = config
        self.tokenizer = tokenizer
        self.start_token = start_token
        self.beam = beam
        self.inherited = inherited
        self.frozen_models: dict[str, FrozenModel] = {}
        """The models that the loss needs, by their roles. The `reference` is the model that the run starts from."""

    @classmethod
    def find_start_token(cls, recipe: Recipe, tokenizer: TextTokenizer) -> int:
        """Return the token that comes before a text in training: the start token, or the previous document's last."""
        if start_ids := tokenizer.start_ids(recipe.data.bos):
            return start_ids[0]
        sources = recipe.data.training_sources
        if any(source.eos for source in sources):
            return tokenizer.eos
        return (tokenizer.encode(sources[0].separator) or [tokenizer.eos])[-1]

    @property
    def interface(self) -> Interface:
        """How the model is to be talked to, once it has learnt this task."""
        raise NotImplementedError

    @property
    def prompts_have_bos(self) -> bool:
        """Whether a plain prompt begins with the start token, as the texts did that the model learnt from."""
        has_bos = self.tokenizer.bos != self.tokenizer.eos or bool(self.tokenizer.start_ids("auto"))
        return has_bos and self.start_token == self.tokenizer.bos

    def dataset(self, mixture: list[MixturePhase], store: Store, recipe: Recipe) -> BatchDataset:
        """Return the examples of each step, as batches."""
        raise NotImplementedError

    def step_batches(self, dataset: BatchDataset, model: ParallelModel, micro_batch_size: int) -> StepBatches:
        """Return the source of the batches that `model` trains on. By default they are the dataset's own."""
        return Prefetcher(dataset, micro_batch_size, model.dist)

    def make_eval_set(self, rows: pa.Table, max_tokens: int) -> EvalSet:
        """Turn the selected rows of one source's held-out shards into batches."""
        raise NotImplementedError

    def respond(
        self, model: ParallelModel, prompt: Any, sampling: SamplingConfig, should_continue: ShouldContinue
    ) -> Response:
        """Return the model's response. A prompt that it cannot take is an InputError."""
        raise NotImplementedError

    def configure(self, model: TrainableModel, recipe: Recipe) -> None:
        """Take the settings of the loss from the recipe, before a model is trained."""

    def loss(self, model: ParallelModel, inputs: Inputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Run one micro-batch of `batch`. Return its share of the mean loss, to backpropagate, and of each metric."""
        sums: LossSums = model(**inputs)
        metrics = {name: total.detach() / batch.global_targets for name, total in sums.items()}
        return (sums["loss"] + sums.get("penalty", 0)) / batch.global_targets, metrics

    def eval_sets(self, splits: dict[str, Split], store: Store, max_tokens: int) -> dict[str, EvalSet]:
        """Return an EvalSet for each source that has held-out text, each with an equal share of `max_tokens`."""
        splits = {name: split for name, split in splits.items() if split.tokens}
        share = max(1, max_tokens // max(1, len(splits)))
        return {
            name: self.make_eval_set(shards.select_rows(split, store, share), share) for name, split in splits.items()
        }

    def evaluate(self, scorer: Scorer, sets: dict[str, EvalSet]) -> dict[str, float]:
        """Return all `val/` metrics."""
        return self.evaluate_loss(scorer, sets)

    def evaluate_loss(self, scorer: Scorer, sets: dict[str, EvalSet]) -> dict[str, float]:
        """Return the loss, perplexity and bits per byte: over all sets as `val/…`, and of each as `val/SOURCE/…`."""
        if not sets:
            return {}
        losses = {name: scorer.losses(eval_set) for name, eval_set in sets.items()}
        targets = sum(eval_set.targets for eval_set in sets.values())
        size = sum(eval_set.bytes for eval_set in sets.values())
        metrics = {}
        if self.reports_accuracy:
            metrics["val/accuracy"] = sum(scored.correct for scored in losses.values()) / targets
        metrics |= loss_metrics("val", sum(scored.total for scored in losses.values()), targets, size)
        for name, eval_set in sets.items():
            metrics |= loss_metrics(f"val/{name}", losses[name].total, eval_set.targets, eval_set.bytes)
        return metrics

    def checkpoint_score(self, metrics: dict[str, float]) -> float | None:
        """Return the number that chooses the best checkpoint. Lower is better."""
        return metrics.get("val/loss")

    def samples(self, scorer: Scorer, config: EvalConfig) -> list[Sample]:
        """Respond to each of `eval.prompts`. Only a model that continues text gets an empty prompt."""
        gap = "" if self.continues_prompt else "\n"
        samples: list[Sample] = []
        for prompt in config.prompts:
            if prompt or self.continues_prompt:
                try:
                    text = self.respond(scorer.model, prompt, config.sampling, scorer.should_continue).text
                except InputError as error:  # a sample is not worth stopping a run for
                    text = f"(no sample: {error})"
                samples.append({"prompt": prompt, "gap": gap, "text": text})
        return samples
