"""Direct preference optimisation (`task: dpo`; Rafailov and others, 2023).

A pair is one row of a batch: its prompt, the chosen reply, and then the rejected one. So nothing can split it, and a
model that scores prefix trees reads the prompt once.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from ...recipes.model import ModelConfig
from ...recipes.schema import Recipe
from ...storage.formats.dataset import MixturePhase
from ...storage.formats.interface import Interface
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.store import Store
from ..common import IGNORE_INDEX, shared_length
from ..data.batch import Array, Batch, Row, TracedPiece, pad_rows
from ..data.chat import ChatDataset, targets_of, traced
from ..data.loader import Inputs
from ..distributed.parallel_model import ParallelModel
from ..models.base import TrainableModel
from ..nn.scoring import Scoring, TokenScores
from .base import FrozenModel
from .scorer import EvalSet, Scorer
from .sft import SFTObjective

_PROMPT, _CHOSEN, _REJECTED = range(3)  # the `parts` of a row


@dataclass(frozen=True)
class PairBatch(Batch):
    """It has `parts` by token, and by row the reference's log-probabilities, `ref_chosen` and `ref_rejected`."""

    chosen_targets: int = 1
    """How many of the `global_targets` are in chosen replies."""


def _as_one_row(pair: Row) -> tuple[Array, Array, Array]:
    """Return the inputs, targets and parts, each (T,). The shared prompt ends before either side's first target."""
    chosen = pair["tokens"][:-1]
    rejected = pair["rejected"][:-1]
    common = min(shared_length(chosen, rejected), pair["spans"][0] - 1, pair["rejected_spans"][0] - 1)
    chosen_targets = targets_of(pair["tokens"], pair["spans"])
    rejected_targets = targets_of(pair["rejected"], pair["rejected_spans"])
    parts = np.repeat([_PROMPT, _CHOSEN, _REJECTED], [common, len(chosen) - common, len(rejected) - common])
    return np.array(chosen + rejected[common:]), np.append(chosen_targets, rejected_targets[common:]), parts


def collate(pairs: list[Row], reference: dict[int, Array]) -> PairBatch:
    """Pad pairs into a batch, in their order. Without a `reference`, its log-probabilities are 0."""
    all_tokens, all_targets, all_parts = zip(*map(_as_one_row, pairs), strict=True)
    targets = pad_rows(all_targets, IGNORE_INDEX)
    parts = pad_rows(all_parts, _REJECTED)
    log_probs = np.array([reference[pair["hash"]] if reference else (0, 0) for pair in pairs], np.float32)
    return PairBatch(
        pad_rows(all_tokens, 0),
        targets,
        global_rows=len(pairs),
        global_targets=int((targets != IGNORE_INDEX).sum()),
        by_token={"parts": parts},
        by_row={"ref_chosen": log_probs[:, 0], "ref_rejected": log_probs[:, 1]},
        lengths=np.array(list(map(len, all_tokens))),
        chosen_targets=int((targets[parts == _CHOSEN] != IGNORE_INDEX).sum()),
    )


def _length(pair: Row) -> int:
    return len(pair["tokens"]) + len(pair["rejected"])


class PairDataset(ChatDataset):
    """Pairs in the order in which `sft` would read their chosen sides."""

    def __init__(self, mixture: list[MixturePhase], store: Store, seed: int, reference: dict[int, Array]) -> None:
        super().__init__(mixture, store, seed)
        self._reference = reference

    def rows(self, step: int) -> list[tuple[str, Row]]:
        return sorted(super().rows(step), key=lambda named: _length(named[1]))

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        return collate([pair for _, pair in self.rows(step)], self._reference).part(rank, world_size)

    def trace(self, step: int) -> list[list[TracedPiece]]:
        sides = (("tokens", "spans"), ("rejected", "rejected_spans"))
        return [[traced(name, pair, pair[ids], pair[spans]) for ids, spans in sides] for name, pair in self.rows(step)]


def reply_log_probs(model: ParallelModel, inputs: Inputs) -> Tensor:
    """Return the log-probabilities of each row's chosen and rejected reply, (B, 2). A row without targets gets 0."""
    tokens = inputs["tokens"]
    parts = inputs["parts"]
    batch_size, length = tokens.shape
    context = model.model.config.context
    columns = torch.arange(length, device=tokens.device)
    is_rejected = parts == _REJECTED
    prompt_lengths = (parts == _PROMPT).sum(1, keepdim=True)  # (B, 1)
    chosen_lengths = (parts == _CHOSEN).sum(1, keepdim=True)  # (B, 1)
    positions = (columns - is_rejected * chosen_lengths).clamp(max=context - 1)  # only padding is clamped

    has_target = inputs["targets"] != IGNORE_INDEX
    is_scored = has_target.clone()
    is_scored[0, 0] = True  # so that every weight gets a gradient, which DDP and FSDP wait for
    rows, places = is_scored.nonzero(as_tuple=True)
    picks = torch.arange(len(rows), device=tokens.device)
    targets = inputs["targets"][is_scored].clamp(min=0)
    if model.model.scores_trees:
        subtree_ends = torch.where(parts == _CHOSEN, prompt_lengths + chosen_lengths, length)
        scoring = Scoring(rows * length + places, picks, targets, positions, subtree_ends)
    else:  # a row for each side, (2B, T)
        columns = columns[:context]
        past_the_chosen = (columns + (columns >= prompt_lengths) * chosen_lengths).clamp(max=length - 1)
        tokens = torch.cat([tokens[:, :context], tokens.gather(1, past_the_chosen)])
        rows = rows + batch_size * is_rejected[is_scored]
        scoring = Scoring(rows * len(columns) + positions[is_scored], picks, targets)
    scores: TokenScores = model(tokens, scoring=scoring)
    log_probs = scores.log_probs.new_zeros(batch_size, length).masked_scatter(is_scored, scores.log_probs) * has_target
    return torch.stack([(log_probs * ~is_rejected).sum(1), (log_probs * is_rejected).sum(1)], dim=1)


def score_pairs(scorer: Scorer, rows: pa.Table) -> Array:
    """Return the log-probabilities of each pair's two replies, (N, 2)."""
    pairs = rows.to_pylist()
    order = np.argsort(list(map(_length, pairs)), kind="stable")
    rank_log_probs = [
        reply_log_probs(scorer.model, inputs)[(inputs["targets"] != IGNORE_INDEX).any(1)]
        for inputs in scorer.micro_batches(collate([pairs[index] for index in order], {}))
    ]
    by_length = np.concatenate(scorer.model.dist.all_gather_object(torch.cat(rank_log_probs).cpu().numpy()))
    return by_length[order.argsort()]


class DPOObjective(SFTObjective):
    """Learns from pairs of replies. It responds, and computes the chosen replies' validation loss, as `sft` does."""

    _beta = 0.0
    _sft_weight = 0.0

    def __init__(
        self, config: ModelConfig, tokenizer: TextTokenizer, start_token: int, beam: int, inherited: Interface
    ) -> None:
        super().__init__(config, tokenizer, start_token, beam, inherited)
        self._reference = self.frozen_models["reference"] = FrozenModel(score_pairs)

    def configure(self, model: TrainableModel, recipe: Recipe) -> None:
        self._beta = recipe.train.beta
        self._sft_weight = recipe.train.sft_weight
        model.disable_inherited_noise()  # the reference is scored without noise, so noise would look like a reward

    def dataset(self, mixture: list[MixturePhase], store: Store, recipe: Recipe) -> PairDataset:
        return PairDataset(mixture, store, recipe.seed, self._reference.scores)

    def _pair_metrics(self, log_probs: Tensor, inputs: Inputs) -> dict[str, Tensor]:
        """Return sums over the pairs. A reward is beta times a reply's log-probability, less the reference's."""
        chosen = self._beta * (log_probs[:, 0] - inputs["ref_chosen"])
        rejected = self._beta * (log_probs[:, 1] - inputs["ref_rejected"])
        by_pair = {
            "preference_loss": -F.logsigmoid(chosen - rejected),
            "preference_accuracy": (chosen > rejected).float(),
            "reward_margin": chosen - rejected,
            "chosen_reward": chosen,
        }
        is_pair = (inputs["targets"] != IGNORE_INDEX).any(1)  # false for the loader's placeholder
        return {name: (values * is_pair).sum() for name, values in by_pair.items()}

    def loss(self, model: ParallelModel, inputs: Inputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        assert isinstance(batch, PairBatch)
        log_probs = reply_log_probs(model, inputs)
        means = {name: total / batch.global_rows for name, total in self._pair_metrics(log_probs, inputs).items()}
        loss = means["preference_loss"] - self._sft_weight * log_probs[:, 0].sum() / batch.chosen_targets
        return loss, {name: mean.detach() for name, mean in ({"loss": loss} | means).items()}

    def evaluate(self, scorer: Scorer, sets: dict[str, EvalSet]) -> dict[str, float]:
        """The pairs' metrics need the reference's scores, which only a run in training has."""
        metrics = self.evaluate_loss(scorer, sets)
        pairs = [pair for eval_set in sets.values() for pair in sorted(eval_set.examples.to_pylist(), key=_length)]
        if not (pairs and self._reference.scores):
            return metrics
        micro_batches = scorer.micro_batches(collate(pairs, self._reference.scores))
        sums = [self._pair_metrics(reply_log_probs(scorer.model, inputs), inputs) for inputs in micro_batches]
        rank_totals = torch.stack([torch.stack(list(part.values())) for part in sums]).sum(0)
        totals = scorer.model.dist.all_reduce_sum(rank_totals).tolist()
        return metrics | {f"val/{name}": total / len(pairs) for name, total in zip(sums[0], totals, strict=True)}

    def checkpoint_score(self, metrics: dict[str, float]) -> float | None:
        return metrics.get("val/preference_loss")
