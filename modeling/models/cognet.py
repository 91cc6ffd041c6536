"""CogNet (`kind: cognet`), a model without attention, after AFKmoney's design and with every part made causal.

In the shapes, C is the number of channels and W their width.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...recipes.model import CogNetConfig
from ..common import IGNORE_INDEX
from ..nn.layers import FeedForward, RMSNorm, apply_rope, empty_parameter, rope_cos_sin, swiglu
from ..nn.loss import LossSums
from ..nn.scoring import Scoring, TokenScores
from .base import ParameterRole, TrainableModel

_EPS = 1e-6
_STAT_NAMES = ("router_entropy", "tier_1", "tier_2", "tier_3", "early_exit")


def _shift_right(x: Tensor, steps: int) -> Tensor:
    """Shift `x` (B, T, ...) towards later positions, filling the start with zeros."""
    return torch.cat((x.new_zeros(len(x), steps, *x.shape[2:]), x), dim=1)[:, : x.shape[1]]


class ResidualFeedForward(nn.Module):
    """`x + norm(ffn(x))`, with a SwiGLU feed-forward layer."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.ffn = FeedForward(width, hidden_width, "swiglu")
        self.norm = RMSNorm(width, _EPS)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + self.norm(self.ffn(x))
        return output


class Channels(nn.Module):
    """C independent channels: each a causal depthwise-separable convolution of 3 taps, and then a SwiGLU layer.

    The channels' weights are stacked, so that all run in one einsum.
    """

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.taps = empty_parameter(count, width, 3)
        self.tap_bias = empty_parameter(count * width)
        self.point = empty_parameter(count, width, width)
        self.point_bias = empty_parameter(count * width)
        self.up = empty_parameter(count, 8 * width, width)
        self.out = empty_parameter(count, width, 4 * width)
        self.point_gain = empty_parameter(count * width)
        self.out_gain = empty_parameter(count * width)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, T, C, W) to (B, T, C, W)."""
        shape = x.shape[2:]  # (C, W)

        def linear(inputs: Tensor, weights: Tensor) -> Tensor:
            return torch.einsum("btci,coi->btco", inputs, weights)

        def norm(inputs: Tensor, gain: Tensor) -> Tensor:
            return F.rms_norm(inputs, shape[1:], None, _EPS) * gain.view(shape)

        taps = (_shift_right(x, 2 - tap) * self.taps[..., tap] for tap in range(3))
        convolved = sum(taps, self.tap_bias.view(shape))
        y = x + norm(linear(convolved, self.point) + self.point_bias.view(shape), self.point_gain)
        return y + norm(linear(swiglu(linear(y, self.up)), self.out), self.out_gain)


class Router(nn.Module):
    """Splits the residual stream into channels, weighted by a softmax of each query times the running mean key."""

    def __init__(self, config: CogNetConfig) -> None:
        super().__init__()
        total_width = config.channels * config.channel_width
        self.query = empty_parameter(config.channels, config.width)
        self.key = empty_parameter(config.channels, config.width)
        self.split = empty_parameter(total_width, config.width)
        self.join = empty_parameter(config.width, total_width)
        self.channels = Channels(config.channels, config.channel_width)
        self.norm = RMSNorm(config.width, _EPS)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new residual stream (B, T, D), and the channels' weights (B, T, C)."""
        counts = torch.arange(1, x.shape[1] + 1, device=x.device)[:, None]  # (T, 1)
        weights = (F.linear(x, self.query) * F.linear(x, self.key).float().cumsum(1) / counts).softmax(-1)
        per_channel = F.linear(x, self.split).unflatten(-1, (len(self.query), -1)) * weights[..., None]
        return x + self.norm(F.linear(self.channels(per_channel).flatten(2), self.join)), weights


class Memory(nn.Module):
    """Learned key-value slots in three tiers. Each position attends to every tier, and a gate mixes the three reads."""

    def __init__(self, config: CogNetConfig) -> None:
        super().__init__()
        self.tier_sizes = list(config.memory_slots)
        self.keys = empty_parameter(sum(self.tier_sizes), config.key_width)
        self.values = empty_parameter(sum(self.tier_sizes), config.width)
        self.probe = empty_parameter(config.key_width, config.width)
        self.gate = empty_parameter(3, 3 * config.width)
        self.direct = empty_parameter(config.width, config.width)
        self.out = empty_parameter(config.width, config.width)
        self.norm = RMSNorm(config.width, _EPS)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new residual stream (B, T, D), and the tiers' weights (B, T, 3)."""
        scores = F.linear(F.linear(x, self.probe), self.keys) * len(self.probe) ** -0.5  # (B, T, slots)
        tiers = zip(scores.split(self.tier_sizes, dim=-1), self.values.split(self.tier_sizes), strict=True)
        reads = torch.stack([tier_scores.softmax(-1) @ values for tier_scores, values in tiers], dim=-2)  # (B, T, 3, D)
        weights = F.linear(reads.flatten(-2), self.gate).softmax(-1)
        mixed = F.linear(x, self.direct) + (weights[..., None] * reads).sum(-2)
        return x + self.norm(F.linear(mixed, self.out)), weights


class Block(nn.Module):
    """The router, the memory, a soft choice between one and two feed-forward passes, and a binding of neighbours."""

    def __init__(self, config: CogNetConfig) -> None:
        super().__init__()
        self.router = Router(config)
        self.memory = Memory(config)
        self.first = ResidualFeedForward(config.width, config.ffn_width)
        self.second = ResidualFeedForward(config.width, config.ffn_width)
        self.halt = empty_parameter(1, config.width)
        self.halt_norm = RMSNorm(config.width, _EPS)
        self.bind = empty_parameter(2 * config.key_width, config.width)
        self.unbind = empty_parameter(config.width, config.key_width)
        self.bind_norm = RMSNorm(config.width, _EPS)
        self.norm = RMSNorm(config.width, _EPS)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new residual stream (B, T, D), and the statistics (B, T, 5) that _STAT_NAMES names."""
        x, channel_weights = self.router(x)
        x, tier_weights = self.memory(x)
        one_pass = self.first(x)
        early_exit = F.linear(one_pass, self.halt).float().sigmoid().clamp(0.1, 0.9)  # (B, T, 1)
        x = self.halt_norm(torch.lerp(self.second(one_pass), one_pass, early_exit))
        bound = torch.mul(*F.linear(x, self.bind).chunk(2, dim=-1))  # (B, T, key_width)
        x = self.norm(x + self.bind_norm(F.linear(bound + _shift_right(bound, 1), self.unbind)))
        entropy = torch.special.entr(channel_weights.detach()).sum(-1, keepdim=True)
        return x, torch.cat((entropy, tier_weights, early_exit), dim=-1).detach()


class CogNet(TrainableModel):
    """CogNet blocks between a tied embedding and head. RoPE is applied once, to the embeddings. It has no KV cache."""

    config: CogNetConfig

    def __init__(self, config: CogNetConfig) -> None:
        super().__init__()
        assert config.vocab_size is not None, "the sizes must be resolved"
        self.config = config
        self.embedding = empty_parameter(config.vocab_size, config.width)
        self.entry_norm = RMSNorm(config.width, _EPS)
        self.norm = RMSNorm(config.width, _EPS)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, scoring: Scoring | None = None
    ) -> Tensor | LossSums | TokenScores:
        """Return LossSums if given `targets` (B, T), else the logits (B, T, V) of `tokens` (B, T)."""
        rope = rope_cos_sin(0, tokens.shape[1], self.config.width, 10_000, tokens.device)
        x = self.entry_norm(apply_rope(F.embedding(tokens, self.embedding).float()[:, :, None], rope)[:, :, 0])
        block_stats = []
        for block in self.blocks:
            x, stats = self._run_block(block, x)
            block_stats.append(stats)
        if scoring:
            return scoring.scores(self.norm(x), partial(F.linear, weight=self.embedding), len(self.embedding))
        if targets is None:
            return F.linear(self.norm(x), self.embedding).float()
        totals = (torch.stack(block_stats).mean(0) * (targets != IGNORE_INDEX)[..., None]).sum((0, 1))  # (5,)
        sums = self._loss(self.norm(x), self.embedding, targets)
        return sums | {f"cognet/{name}": total for name, total in zip(_STAT_NAMES, totals, strict=True)}

    def init_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("gain")))
        return torch.empty(shape).normal_(0, 0.02, generator=generator)

    def activation_bytes(self, itemsize: int) -> int:
        """A block has seven norms, two feed-forward layers, and the channels."""
        config = self.config
        in_channels = (20 + 20 * itemsize) * config.channels * config.channel_width
        return (64 + 16 * itemsize) * config.width + 8 * itemsize * config.ffn_width + in_channels

    def parameter_role(self, name: str, parameter: Tensor) -> ParameterRole:
        """Lookup tables, taps and gates are not hidden layers, so Muon leaves them to AdamW."""
        for_adamw = name.endswith(("embedding", "taps", "keys", "values", "halt", "gate", "query", "key"))
        return "head" if for_adamw else super().parameter_role(name, parameter)
