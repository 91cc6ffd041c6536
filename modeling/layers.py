"""The parts of a transformer block. Weights start empty: `weights.initialise` fills them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..recipes.model import Gpt

Rotation = tuple[Tensor, Tensor]


def matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns))


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.gain.shape, self.gain.to(x.dtype), self.eps)


def rotation(start: int, length: int, width: int, base: float, device: torch.device) -> Rotation:
    """Cosines and sines of these positions, shaped (position, 1, width / 2)."""
    frequencies = 1.0 / base ** (torch.arange(0, width, 2, device=device, dtype=torch.float32) / width)
    angles = torch.arange(start, start + length, device=device, dtype=torch.float32)[:, None, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Turn (batch, position, head, width), pairing each element of the first half with one of the second."""
    cos, sin = by
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)


class KVCache:
    """One layer's keys and values so far, in room for `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._stored: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        batch, heads, added, width = keys.shape
        if self._stored is None:
            self._stored = keys.new_empty(2, batch, heads, self.capacity, width)
        self._stored[:, :, :, self.length : self.length + added] = torch.stack((keys, values))
        self.length += added
        return self._stored[0, :, :, : self.length], self._stored[1, :, :, : self.length]


class Attention(nn.Module):
    """Causal grouped-query attention. Queries, keys and values come from one product."""

    def __init__(self, spec: Gpt) -> None:
        super().__init__()
        self.heads = [spec.query_heads, spec.key_heads, spec.key_heads]
        self.qkv = matrix(sum(self.heads) * spec.head_width, spec.width)
        self.out = matrix(spec.width, spec.width)
        self.q_norm = RMSNorm(spec.head_width, spec.norm_eps) if spec.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(spec.head_width, spec.norm_eps) if spec.qk_norm else nn.Identity()

    def forward(self, x: Tensor, turn: Rotation, cache: KVCache | None) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = F.linear(x, self.qkv).view(batch, length, sum(self.heads), -1).split(self.heads, dim=2)
        q, k = rotate(self.q_norm(q), turn), rotate(self.k_norm(k), turn)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        # After its first call a cache is fed one position at a time, which may see all that came before.
        grouped = self.heads[0] != self.heads[1]
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=length > 1, enable_gqa=grouped)
        return F.linear(mixed.transpose(1, 2).reshape(batch, length, -1), self.out)


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up = matrix(2 * hidden, width)
        self.out = matrix(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = F.linear(x, self.gate_up).chunk(2, dim=-1)
        return F.linear(F.silu(gate) * up, self.out)
