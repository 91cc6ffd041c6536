"""Causal self-attention with RoPE, through PyTorch's SDPA or flash-attn 2."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...recipes.model import GPTConfig
from .layers import CosSin, RMSNorm, apply_rope, empty_parameter


class KVCache:
    """One layer's keys and values during generation, preallocated for `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._kv: Tensor | None = None  # (2, B, H, capacity, head_dim)

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append keys and values, each (B, H, T, head_dim), and return all so far."""
        batch_size, n_heads, added, head_dim = keys.shape
        if self._kv is None:
            self._kv = keys.new_empty(2, batch_size, n_heads, self.capacity, head_dim)
        self._kv[:, :, :, self.length : self.length + added] = torch.stack((keys, values))
        self.length += added
        return self._kv[0, :, :, : self.length], self._kv[1, :, :, : self.length]


@dataclass(frozen=True)
class AttentionInputs:
    """Attention inputs shared by all layers. Plain causal attention has no `mask` or `cu_seqlens`."""

    rope: CosSin
    """cos and sin, each (T, 1, head_dim / 2), or with B before that."""
    is_causal: bool
    """For SDPA. It is decided outside the blocks, since comparing a varying length would break a compiled graph."""
    groups_heads: bool
    """Whether SDPA has a fused kernel here for grouped heads. If not, keys and values are repeated for it."""
    use_flash: bool = False
    mask: Tensor | None = None
    """For SDPA: (B, 1, T, T), true where a query may attend to a key."""
    cu_seqlens: Tensor | None = None
    """For flash-attn: (documents + 1,), the offset of each document in the flattened batch, and the end."""

    @classmethod
    def build(cls, rope: CosSin, documents: Tensor | None, use_flash: bool) -> "AttentionInputs":
        """`documents` (B, T) numbers each token's document within its row, to keep attention inside documents."""
        cos = rope[0]
        # Only the GPU kernels for half precision from Ampere on take grouped heads, and not all of them with a mask.
        is_unmasked_half = torch.is_autocast_enabled("cuda") and documents is None
        groups_heads = not cos.is_cuda or (is_unmasked_half and torch.cuda.get_device_capability(cos.device)[0] >= 8)
        if documents is None:  # a single new position needs no mask: it attends to the whole cache
            return cls(rope, len(cos) > 1, groups_heads, use_flash)
        if not use_flash:
            mask = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
            return cls(rope, False, groups_heads, mask=mask)
        is_start = F.pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True).flatten()
        cu_seqlens = F.pad(is_start, (0, 1), value=True).nonzero().flatten().int()
        return cls(rope, True, groups_heads, use_flash, cu_seqlens=cu_seqlens)

    @classmethod
    def after_cache(cls, rope: CosSin, cached: int) -> "AttentionInputs":
        """Mask several new positions after `cached` ones. SDPA's own causal mask would start at the first key."""
        cos = rope[0]
        mask = torch.ones(len(cos), cached + len(cos), dtype=torch.bool, device=cos.device).tril(cached)
        return cls(rope, False, not cos.is_cuda, mask=mask)

    @classmethod
    def for_trees(cls, rope: CosSin, positions: Tensor, mask: Tensor | None) -> "AttentionInputs":
        """Rotate each token of a prefix tree by its entry in `positions` (B, T). flash-attn takes no such mask."""
        cos, sin = rope
        return cls((cos[positions], sin[positions]), False, not cos.is_cuda, mask=mask)


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Causal flash-attn on half-precision (B, T, H, head_dim). `k` and `v` may have fewer heads than `q`."""
    from flash_attn import flash_attn_func, flash_attn_varlen_func

    options = {"causal": True, "deterministic": torch.are_deterministic_algorithms_enabled()}
    y: Tensor
    if cu_seqlens is None:
        y = flash_attn_func(q, k, v, **options)
    else:
        max_seqlen = q.shape[1]
        packed = (tensor.flatten(0, 1) for tensor in (q, k, v))
        y = flash_attn_varlen_func(*packed, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, **options)
    return y


class Attention(nn.Module):
    """Grouped-query attention, with a fused QKV projection and optional QK-norm."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_heads = config.n_heads
        self.n_kv_heads = config.n_kv_heads
        self.qkv = empty_parameter((config.n_heads + 2 * config.n_kv_heads) * config.head_dim, config.width)
        self.out = empty_parameter(config.width, config.width)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, inputs: AttentionInputs, cache: KVCache | None) -> Tensor:
        """Attend over `x` (B, T, D) and any cached positions; return (B, T, D)."""
        batch_size, length, _ = x.shape
        heads = [self.n_heads, self.n_kv_heads, self.n_kv_heads]
        q, k, v = F.linear(x, self.qkv).view(batch_size, length, sum(heads), -1).split(heads, dim=2)
        q = apply_rope(self.q_norm(q), inputs.rope).to(v.dtype)
        k = apply_rope(self.k_norm(k), inputs.rope).to(v.dtype)
        if inputs.use_flash and cache is None:
            return F.linear(_flash_attention(q, k, v, inputs.cu_seqlens).reshape(batch_size, length, -1), self.out)
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))  # (B, H, T, head_dim)
        if cache is not None:
            k, v = cache.extend(k, v)
        grouped = self.n_heads != self.n_kv_heads
        if grouped and not inputs.groups_heads:
            k, v = (tensor.repeat_interleave(self.n_heads // self.n_kv_heads, dim=1) for tensor in (k, v))
            grouped = False
        y = F.scaled_dot_product_attention(q, k, v, inputs.mask, is_causal=inputs.is_causal, enable_gqa=grouped)
        return F.linear(y.transpose(1, 2).reshape(batch_size, length, -1), self.out)
