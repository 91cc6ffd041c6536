"""How likely a model finds continuations, on any number of ranks."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from ..common import ceil_div
from ..data.batch import Array
from ..data.prefix_tree import Request, collate, grow_trees, into_batches
from ..distributed.parallel_model import ParallelModel
from ..nn.scoring import Scoring, TokenScores

_CPU_BATCH_TOKENS = 1024
_FILLER = Request([0, 0], 1)


class Likelihoods(NamedTuple):
    """For each request: the log-likelihood of its continuation, and whether greedy decoding gives it."""

    log_likelihoods: Array
    is_greedy: Array


def likelihoods(
    model: ParallelModel,
    groups: Sequence[Sequence[Request]],
    micro_batch_size: int,
    should_continue: Callable[[], bool],
) -> Likelihoods | None:
    """Score the groups' requests, in their order. Those of a group share what they can. Return None if told to stop.

    The batches are made without regard to the ranks and then dealt out, so their number changes no result.
    """
    dist = model.dist
    context: int = model.model.config.context
    batch_tokens = _CPU_BATCH_TOKENS if dist.device.type == "cpu" else micro_batch_size * context
    max_nodes = 2 * context if model.model.scores_trees else 0
    starts = [0, *accumulate(map(len, groups))]
    numbered = (dict(enumerate(group, start)) for group, start in zip(groups, starts, strict=False))
    batches = into_batches([tree for group in numbered for tree in grow_trees(group, max_nodes)], batch_tokens)
    # Under FSDP all ranks must make equally many passes. The last total takes what a filler gives.
    rounds = ceil_div(len(batches), dist.world_size)
    batches += [list(grow_trees({starts[-1]: _FILLER}, 0))] * (rounds * dist.world_size - len(batches))
    totals = np.zeros((2, starts[-1] + 1))  # log-probabilities, and targets that are not the likeliest token
    for trees in batches[dist.rank :: dist.world_size]:
        if not should_continue():
            return None
        batch = collate(trees)
        scoring = Scoring(**{name: torch.as_tensor(array).to(dist.device) for name, array in batch.scoring.items()})
        scores: TokenScores = model(torch.as_tensor(batch.tokens).to(dist.device), scoring=scoring)
        np.add.at(totals[0], batch.requests, scores.log_probs.double().cpu().numpy())
        np.add.at(totals[1], batch.requests, (~scores.is_greedy).double().cpu().numpy())
    log_likelihoods, misses = np.sum(dist.all_gather_object(totals), axis=0)[:, :-1]
    return Likelihoods(log_likelihoods, misses == 0)
