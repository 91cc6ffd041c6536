"""The decoder-only transformer (`kind: gpt`), dense or with a mixture of experts."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...recipes.model import GPTConfig
from ..common import IGNORE_INDEX
from ..nn.attention import Attention, AttentionInputs, KVCache
from ..nn.layers import FeedForward, LayerNorm, RMSNorm, empty_parameter, rope_cos_sin
from ..nn.loss import LossSums
from ..nn.moe import MoE, sum_router_stats
from ..nn.scoring import Scoring, TokenScores
from .base import FlopCosts, ParameterCounts, ParameterRole, TrainableModel


def _make_norm(config: GPTConfig) -> nn.Module:
    return {"rms": RMSNorm, "layer": LayerNorm}[config.norm](config.width, config.norm_eps)


def _token_mask(targets: Tensor) -> Tensor:
    """Return (B, T), false at the padding after each row's last target. A row without targets keeps one position."""
    mask = (targets != IGNORE_INDEX).flip(1).cumsum(1).flip(1) > 0
    mask[:, 0] = True
    return mask


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, config: GPTConfig, sparse: bool) -> None:
        super().__init__()
        self.attention_norm = _make_norm(config)
        self.attention = Attention(config)
        self.ffn_norm = _make_norm(config)
        self.ffn = MoE(config) if sparse else FeedForward(config.width, config.hidden_width, config.activation)
        self.sparse = sparse
        self.dropout = nn.Dropout(config.dropout_rate)

    def forward(
        self, x: Tensor, inputs: AttentionInputs, cache: KVCache | None, token_mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the new residual stream (B, T, D), and the router's statistics if the block is sparse and training."""
        x = x + self.dropout(self.attention(self.attention_norm(x), inputs, cache))
        if not self.sparse:
            return x + self.dropout(self.ffn(self.ffn_norm(x))), None
        update, router_stats = self.ffn(self.ffn_norm(x), token_mask)
        return x + self.dropout(update), router_stats


class GPT(TrainableModel):
    """A pre-norm decoder with RoPE and grouped-query attention. By default it is shaped like Qwen3."""

    config: GPTConfig
    scores_trees = True

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        assert config.vocab_size is not None, "the sizes must be resolved"
        self.config = config
        self.embedding = empty_parameter(config.vocab_size, config.width)
        self.dropout = nn.Dropout(config.dropout_rate)
        self.blocks = nn.ModuleList(Block(config, config.is_sparse(layer)) for layer in range(config.layers))
        self.norm = _make_norm(config)
        # A tied head is not a parameter of its own, so no wrapper or checkpoint can untie it.
        self.head = None if config.tie_embeddings else empty_parameter(config.vocab_size, config.width)

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        caches: list[KVCache] | None = None,
        documents: Tensor | None = None,
        scoring: Scoring | None = None,
    ) -> Tensor | LossSums | TokenScores:
        """Return LossSums if given `targets`, else logits (B, T, V); with `caches`, only the last position's.

        `tokens`, `targets` and `documents` are (B, T). `documents` numbers each token's document, to mask attention.
        """
        config = self.config
        first_position = caches[0].length if caches else 0
        rope = rope_cos_sin(first_position, tokens.shape[1], config.head_dim, config.rope_base, tokens.device)
        if scoring and scoring.positions is not None:
            inputs = AttentionInputs.for_trees(rope, scoring.positions, scoring.attention_mask())
        elif first_position and tokens.shape[1] > 1:
            inputs = AttentionInputs.after_cache(rope, first_position)
        else:
            inputs = AttentionInputs.build(rope, documents, self.use_flash)
        x = self.dropout(F.embedding(tokens, self.embedding).float())
        token_mask = _token_mask(targets) if config.moe and self.training and targets is not None else None
        router_stats = {}
        for layer, block in enumerate(self.blocks):
            x, stats = self._run_block(block, x, inputs, caches[layer] if caches else None, token_mask)
            if stats is not None:
                router_stats[layer] = stats
        x = self.norm(x[:, -1:] if caches else x)
        head = self.embedding if self.head is None else self.head
        if scoring:
            return scoring.scores(x, partial(F.linear, weight=head), len(head))
        if targets is None:
            return F.linear(x, head).float()
        sums = self._loss(x, head, targets)
        if config.moe and router_stats:
            sums |= sum_router_stats(router_stats, (targets != IGNORE_INDEX).sum(1), config.moe)
        return sums

    def set_dropout(self, rate: float) -> None:
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = rate

    def disable_inherited_noise(self) -> None:
        for module in self.modules():
            if isinstance(module, MoE):
                module.draws_noise = False

    def new_caches(self) -> list[KVCache]:
        return [KVCache(self.config.context) for _ in self.blocks]

    def drop_cached(self, caches: list[KVCache], count: int) -> bool:
        for cache in caches:
            cache.length -= count
        return True

    def init_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Norm gains start at 1 and biases at 0. Matrices follow `model.init`, as tabulated in docs/models.md."""
        config = self.config
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith(".gain")))
        if config.init == "fan_in":
            std = math.sqrt(0.1 / shape[-1])
            return nn.init.trunc_normal_(torch.empty(shape), 0, std, -2 * std, 2 * std, generator)
        is_output_projection = name.endswith(".out")
        if config.init == "plain" or name.endswith(("head", ".router", ".noise")):
            std = 0.02
        elif config.init != "zero_out":  # output projections start smaller, or the residual stream grows with depth
            std = 0.02 / math.sqrt(2 * config.layers) if is_output_projection else 0.02
        elif is_output_projection:
            std = 0
        else:
            std = 1 if name == "embedding" and not config.tie_embeddings else shape[-1] ** -0.5
        return torch.empty(shape).normal_(0, std, generator=generator)

    def parameter_role(self, name: str, parameter: Tensor) -> ParameterRole:
        """Only an untied embedding that starts at unit scale gets the high `embedding` learning rate."""
        if name == "embedding" and self.head is not None and self.config.init == "zero_out":
            return "embedding"
        if name.endswith((".router", ".noise")):
            return "router"
        return "head" if name in ("embedding", "head") else super().parameter_role(name, parameter)

    def widths(self) -> tuple[int, int]:
        config = self.config
        return config.width, config.moe.top_k * config.expert_width if config.moe else config.hidden_width

    def activation_bytes(self, itemsize: int) -> int:
        config = self.config
        normed_width = config.width + config.n_kv_heads * config.head_dim if config.qk_norm else 0
        width, hidden_width = self.widths()
        per_width = {"rms": 16, "layer": 8}[config.norm] + itemsize * 8
        per_hidden_width = itemsize * {"swiglu": 4, "gelu": 2}[config.activation]
        return per_width * width + per_hidden_width * hidden_width + 8 * normed_width

    def parameter_counts(self) -> ParameterCounts:
        counts = super().parameter_counts()
        if moe := self.config.moe:
            in_experts = sum(parameter.numel() for parameter in self.parameters() if parameter.dim() == 3)
            counts.active -= in_experts // moe.experts * (moe.experts - moe.top_k)
        return counts

    def flop_costs(self) -> FlopCosts:
        """An untied embedding is a lookup and costs nothing; attention's products are added."""
        config = self.config
        looked_up = 0 if self.head is None else self.embedding.numel()
        return FlopCosts(super().flop_costs().per_token - 6 * looked_up, 12 * config.layers * config.width)
