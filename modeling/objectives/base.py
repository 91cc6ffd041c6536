"""The base class of the objectives: what the trainer, evaluation and export need to know of a task."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ...recipes.model import ModelConfig
from ...recipes.schema import Recipe
from ...recipes.training import EvalConfig, SamplingConfig
from ...storage.formats import shards
from ...storage.formats.dataset import MixturePhase, Split
from ...storage.formats.jsonl_log import Sample
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.store import Store
from ..common import IGNORE_INDEX
from ..data.batch import Array, Batch, BatchDataset
from ..data.loader import Inputs, micro_batches
from ..distributed.parallel_model import ParallelModel
from ..models.base import TrainableModel
from ..nn.loss import LossSums
from ..nn.scoring import Scoring

ShouldContinue = Callable[[], bool]
"""Polled between pieces of work. It turns false, on all ranks at once, when the run is to stop."""


def never_stop() -> bool:
    """The ShouldContinue of work outside training."""
    return True


@dataclass(frozen=True)
class EvalSet:
    """One source's held-out text as global batches, and the UTF-8 size of their targets, for bits per byte."""

    batches: list[Batch]
    bytes: float
    row_targets: Array = field(default_factory=lambda: np.zeros(0, np.int64), kw_only=True)
    """For a model of plain text: how many of the targets each of the shard's rows gave, in the batches' order."""

    @property
    def targets(self) -> int:
        return sum(batch.global_targets for batch in self.batches)


@dataclass(frozen=True)
class ExportSettings:
    """What an export must say, so that transformers uses the model as lmkiln does."""

    prefix_ids: list[int] = field(default_factory=list)
    """The tokens that the exported tokenizer puts before each text."""
    suffix_ids: list[int] = field(default_factory=list)
    """The tokens that it puts after each text."""
    token_ids: dict[str, int] = field(default_factory=dict)
    """Further special ids, for both `config.json` and `generation_config.json`."""
    generation: dict[str, int | list[int]] = field(default_factory=dict)
    """Further entries of `generation_config.json`."""


def target_nats(model: ParallelModel, eval_set: EvalSet, micro_batch_size: int) -> Array:
    """Return the loss of each target in turn, for a model of plain text on one rank."""
    nats = []
    for batch in eval_set.batches:
        for inputs in micro_batches(batch, micro_batch_size, model.dist):
            targets = inputs.pop("targets").flatten()
            places = (targets != IGNORE_INDEX).nonzero().flatten()
            scoring = Scoring(places, torch.arange(len(places), device=places.device), targets[places])
            nats.append(-model(**inputs, scoring=scoring).log_probs)
    return torch.cat(nats).double().cpu().numpy()


def select_rows(split: Split, store: Store, max_tokens: int) -> pa.Table:
    """Return as many whole documents as fit, and at least one. Those with the lowest hashes make a fair sample."""
    keys = [shard.path for shard in split.shards]
    lengths = []
    hashes = []
    for table in shards.read_each(keys, store):
        lengths.append(shards.lengths(table))
        hashes.append(np.array(table["hash"].to_numpy()))
    order = np.concatenate(hashes).argsort(kind="stable")
    selected = np.zeros(len(order), bool)
    selected[order[: max(1, int((np.concatenate(lengths)[order].cumsum() <= max_tokens).sum()))]] = True
    all_masks = zip(keys, np.split(selected, np.cumsum([len(part) for part in hashes])[:-1]), strict=True)
    masks = [(key, mask) for key, mask in all_masks if mask.any()]
    tables = zip(shards.read_each([key for key, _ in masks], store), masks, strict=True)
    return pa.concat_tables(table.filter(mask) for table, (_, mask) in tables).combine_chunks()


class Objective:
    """A task, as the model sees it. A subclass gives at least `dataset`, `make_eval_set` and `respond`."""

    continues_prompt = False
    """Whether a response is the continuation of its prompt, and not an answer to it."""
    reports_accuracy = False
    """Whether the model's sums have `correct`, for `val/accuracy`."""

    def __init__(self, config: ModelConfig, tokenizer: TextTokenizer, start_token: int, beam: int) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.start_token = start_token
        self.beam = beam
        self.stop_ids = [tokenizer.eos]
        self.reference: dict[int, Array] = {}
        """For a task that needs one: what `score_rows` gave for each row, by its hash."""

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
    def prompts_have_bos(self) -> bool:
        """Whether a benchmark's prompt begins with the start token, as the texts did that the model learnt from."""
        tokenizer = self.tokenizer
        return self.start_token == tokenizer.bos and (
            tokenizer.bos != tokenizer.eos or bool(tokenizer.start_ids("auto"))
        )

    def dataset(self, mixture: list[MixturePhase], store: Store, recipe: Recipe) -> BatchDataset:
        """Return the training batches."""
        raise NotImplementedError

    def make_eval_set(self, rows: pa.Table, max_tokens: int) -> EvalSet:
        """Turn the selected rows of one source's held-out shards into batches."""
        raise NotImplementedError

    def respond(
        self, model: ParallelModel, prompt: Any, sampling: SamplingConfig, should_continue: ShouldContinue
    ) -> str:
        """Return the model's continuation, reply or translation. A prompt of the wrong type is an InputError."""
        raise NotImplementedError

    def configure(self, model: TrainableModel, recipe: Recipe) -> None:
        """Take the settings of the loss from the recipe, before a model is trained."""

    def loss(self, model: ParallelModel, inputs: Inputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Run one micro-batch of `batch`. Return its share of the mean loss, to backpropagate, and of each metric."""
        sums: LossSums = model(**inputs)
        metrics = {name: total.detach() / batch.global_targets for name, total in sums.items()}
        return (sums["loss"] + sums.get("penalty", 0)) / batch.global_targets, metrics

    def score_rows(
        self, model: ParallelModel, rows: pa.Table, micro_batch_size: int, beat: Callable[[], None]
    ) -> Array:
        """Return, on all ranks, what a loss with a reference needs to know of the starting model, (N, ...)."""
        raise NotImplementedError

    def eval_sets(self, splits: dict[str, Split], store: Store, max_tokens: int) -> dict[str, EvalSet]:
        """Return an EvalSet for each source that has held-out text, each with an equal share of `max_tokens`."""
        splits = {name: split for name, split in splits.items() if split.tokens}
        share = max(1, max_tokens // max(1, len(splits)))
        return {name: self.make_eval_set(select_rows(split, store, share), share) for name, split in splits.items()}

    def evaluate(
        self, model: ParallelModel, sets: dict[str, EvalSet], micro_batch_size: int, should_continue: ShouldContinue
    ) -> dict[str, float]:
        """Return all `val/` metrics. They mean nothing if `should_continue` turned false meanwhile."""
        return self.evaluate_loss(model, sets, micro_batch_size, should_continue)

    def evaluate_loss(
        self, model: ParallelModel, sets: dict[str, EvalSet], micro_batch_size: int, should_continue: ShouldContinue
    ) -> dict[str, float]:
        """Return the loss, perplexity and bits per byte: over all sets as `val/…`, and of each as `val/SOURCE/…`."""
        if not sets:
            return {}
        dist = model.dist
        totals = torch.zeros(len(sets), 2, dtype=torch.float64, device=dist.device)  # nats, and correct targets
        for index, eval_set in enumerate(sets.values()):
            for batch in eval_set.batches:
                for inputs in micro_batches(batch.for_rank(dist.rank, dist.world_size), micro_batch_size, dist):
                    if not should_continue():
                        return {}
                    sums = model(**inputs)
                    totals[index, 0] += sums["loss"]
                    totals[index, 1] += sums.get("correct", 0)

        losses, correct = dist.all_reduce_sum(totals).T.tolist()
        nats = dict(zip(sets, losses, strict=True))
        metrics = {}
        if self.reports_accuracy:
            metrics["val/accuracy"] = sum(correct) / sum(eval_set.targets for eval_set in sets.values())
        groups = {"val": list(sets)} | {f"val/{name}": [name] for name in sets}
        for prefix, names in groups.items():
            total = sum(nats[name] for name in names)
            loss = total / sum(sets[name].targets for name in names)
            metrics[f"{prefix}/loss"] = loss
            metrics[f"{prefix}/perplexity"] = math.exp(min(loss, 700))  # beyond that, `exp` overflows
            metrics[f"{prefix}/bits_per_byte"] = total / math.log(2) / max(1, sum(sets[name].bytes for name in names))
        return metrics

    def score(self, metrics: dict[str, float]) -> float | None:
        """Return the number that chooses the best checkpoint. Lower is better."""
        return metrics.get("val/loss")

    def samples(self, model: ParallelModel, config: EvalConfig, should_continue: ShouldContinue) -> list[Sample]:
        """Respond to each of `eval.prompts`. Only a model that continues text gets an empty prompt."""
        gap = "" if self.continues_prompt else "\n"
        return [
            {"prompt": prompt, "gap": gap, "text": self.respond(model, prompt, config.sampling, should_continue)}
            for prompt in config.prompts
            if prompt or self.continues_prompt
        ]

    def export_settings(self) -> ExportSettings:
        return ExportSettings(generation={"eos_token_id": self.stop_ids} if len(self.stop_ids) > 1 else {})
