"""The one scorer: how likely a model finds held-out text, or the choices of questions, on any number of ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ..common import IGNORE_INDEX, ceil_div
from ..data.batch import Array, Batch
from ..data.loader import Inputs, micro_batches
from ..data.prefix_tree import Request, collate, grow_trees, into_batches
from ..distributed.parallel_model import ParallelModel
from ..nn.scoring import Scoring, TokenScores

ALL_TOKENS = 2**62
"""A `max_tokens` that no text reaches."""
_CPU_BATCH_TOKENS = 1024
_FILLER = Request([0, 0], 1)


class CutShort(Exception):
    """The run was asked to stop while it was being scored. All ranks raise it at the same point."""


@dataclass(frozen=True)
class EvalSet:
    """Some rows of held-out shards, as global batches."""

    examples: pa.Table
    batches: list[Batch]
    rows: Array
    """For each target in the batches' order, the index of the example that it comes from."""
    bytes: float
    """The UTF-8 size of the targets' text, for bits per byte."""

    @property
    def targets(self) -> int:
        return len(self.rows)

    def target_tokens(self) -> Array:
        return np.concatenate([batch.targets[batch.targets != IGNORE_INDEX] for batch in self.batches])


class Losses(NamedTuple):
    """A model's cross-entropy on an EvalSet, in nats."""

    by_target: Array
    total: float
    """The model's own sum, which is rounded as its training loss is."""
    correct: int
    """How many targets it ranks first. Only a translation model counts them."""


def loss_metrics(prefix: str, nats: float, targets: int, size: float) -> dict[str, float]:
    """Return the loss, perplexity and bits per byte of a text of `size` bytes."""
    return {
        f"{prefix}/loss": nats / targets,
        f"{prefix}/perplexity": math.exp(min(nats / targets, 700)),  # beyond that, `exp` overflows
        f"{prefix}/bits_per_byte": nats / math.log(2) / max(1, size),
    }


@dataclass(frozen=True)
class Scorer:
    """Runs a model that is in eval mode. All ranks must make the same calls, and all get the whole result."""

    model: ParallelModel
    micro_batch_size: int
    should_continue: Callable[[], bool]

    def check_stop(self) -> None:
        if not self.should_continue():
            raise CutShort

    def micro_batches(self, batch: Batch) -> Iterator[Inputs]:
        """Yield this rank's part of a global batch."""
        dist = self.model.dist
        for inputs in micro_batches(batch.part(dist.rank, dist.world_size), self.micro_batch_size, dist):
            self.check_stop()
            yield inputs

    @torch.no_grad()
    def losses(self, eval_set: EvalSet) -> Losses:
        dist = self.model.dist
        by_target = torch.zeros(eval_set.targets, device=dist.device)
        totals = torch.zeros(2, dtype=torch.float64, device=dist.device)  # nats, and correct targets
        first = 0
        for batch in eval_set.batches:
            # The targets' numbers go along with them, to say where in `by_target` each loss belongs.
            numbers = first + (batch.targets != IGNORE_INDEX).cumsum().reshape(batch.targets.shape) - 1
            first += batch.global_targets
            for inputs in self.micro_batches(replace(batch, by_token=batch.by_token | {"numbers": numbers})):
                # Positions without a target add 0. To mask them out would make the host wait for the GPU.
                places = inputs.pop("numbers").flatten().clamp(0, len(by_target) - 1)
                sums = self.model(**inputs)
                by_target.index_add_(0, places, sums["token_losses"])
                totals[0] += sums["loss"]
                totals[1] += sums.get("correct", 0)
        total, correct = dist.all_reduce_sum(totals).tolist()
        return Losses(dist.all_reduce_sum(by_target).double().cpu().numpy(), total, int(correct))

    @torch.no_grad()
    def likelihoods(self, groups: Sequence[Sequence[Request]]) -> tuple[Array, Array]:
        """Return for each request the log-likelihood of its continuation, and whether greedy decoding gives it.

        The requests of one group share the work on their common start. The batches are made first and then dealt out,
        so the number of ranks changes no result.
        """
        dist = self.model.dist
        context: int = self.model.model.config.context
        batch_tokens = _CPU_BATCH_TOKENS if dist.device.type == "cpu" else self.micro_batch_size * context
        max_nodes = 2 * context if self.model.model.scores_trees else 0
        starts = [0, *accumulate(map(len, groups))]
        numbered = (dict(enumerate(group, start)) for group, start in zip(groups, starts, strict=False))
        batches = into_batches([tree for group in numbered for tree in grow_trees(group, max_nodes)], batch_tokens)
        # Under FSDP all ranks must make equally many passes. The fillers' scores go to one more total, at the end.
        rounds = ceil_div(len(batches), dist.world_size)
        batches += [list(grow_trees({starts[-1]: _FILLER}, 0))] * (rounds * dist.world_size - len(batches))
        totals = np.zeros((2, starts[-1] + 1))  # log-probabilities, and targets that are not the likeliest token
        for trees in batches[dist.rank :: dist.world_size]:
            self.check_stop()
            tokens, fields, requests = collate(trees)
            scoring = Scoring(**{name: torch.as_tensor(array).to(dist.device) for name, array in fields.items()})
            scores: TokenScores = self.model(torch.as_tensor(tokens).to(dist.device), scoring=scoring)
            np.add.at(totals[0], requests, scores.log_probs.double().cpu().numpy())
            np.add.at(totals[1], requests, (~scores.is_greedy).double().cpu().numpy())
        log_likelihoods, misses = np.sum(dist.all_gather_object(totals), axis=0)[:, :-1]
        return log_likelihoods, misses == 0
