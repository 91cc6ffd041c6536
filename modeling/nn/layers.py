"""RoPE, norms and the feed-forward layer. Parameters start uninitialised: the model's `init_weight` fills them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CosSin = tuple[Tensor, Tensor]


def rope_cos_sin(start: int, length: int, head_dim: int, base: float, device: torch.device) -> CosSin:
    """Return RoPE's cos and sin for `length` positions from `start`, each (T, 1, head_dim / 2) in fp32."""
    frequencies = 1.0 / base ** (torch.arange(0, head_dim, 2, device=device, dtype=torch.float32) / head_dim)
    angles = torch.arange(start, start + length, device=device, dtype=torch.float32)[:, None, None] * frequencies
    return angles.cos(), angles.sin()


def apply_rope(x: Tensor, rope: CosSin) -> Tensor:
    """Rotate `x` (B, T, H, head_dim) by position. As in transformers, element i pairs with i + head_dim / 2."""
    cos, sin = rope
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the type in which a matmul of `x` runs: autocast's if that is on, and else its own."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def empty_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class LayerNorm(nn.Module):
    """LayerNorm over the last dimension, computed in the input's dtype."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.gain = empty_parameter(width)
        self.bias = empty_parameter(width)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.gain.shape, self.gain.to(x.dtype), self.bias.to(x.dtype), self.eps)


class RMSNorm(nn.Module):
    """RMSNorm over the last dimension, computed in the input's dtype."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.gain = empty_parameter(width)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        gain = self.gain.to(x.dtype)
        if _use_custom_backward(x) and x.dtype == torch.float32:
            return _RMSNorm.apply(x, gain, self.eps)  # type: ignore[no-untyped-call,no-any-return]
        return F.rms_norm(x, gain.shape, gain, self.eps)


def _use_custom_backward(x: Tensor) -> bool:
    """On CPU, autograd's backward passes of SwiGLU and RMSNorm are slower than ours, and hold more memory."""
    return x.is_cpu and x.requires_grad and not torch.compiler.is_compiling()


def swiglu(x: Tensor) -> Tensor:
    """Return `silu(gate) * up`, (..., F). `x` is (..., 2F), the gate first."""
    gate, up = x.chunk(2, dim=-1)
    return _SwiGLU.apply(x) if _use_custom_backward(x) else F.silu(gate) * up  # type: ignore[no-untyped-call]


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"swiglu": swiglu, "gelu": F.gelu, "relu": F.relu}


class FeedForward(nn.Module):
    """A two-layer MLP without biases, from (..., D) to (..., D).

    `up` is (F, D), or (2F, D) under SwiGLU with the gate's rows first; `out` is (D, F).
    A mixture of experts passes `stack=(E,)`, which gives both weights that leading dimension.
    """

    def __init__(self, width: int, hidden_width: int, activation: str, stack: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        self.up = empty_parameter(*stack, hidden_width * (2 if activation == "swiglu" else 1), width)
        self.out = empty_parameter(*stack, width, hidden_width)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.activation(F.linear(x, self.up)), self.out)


class _SwiGLU(torch.autograd.Function):
    """Saves only its input, and writes both halves of the gradient into one tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        x_grad = torch.empty_like(x)
        gate, up = x.chunk(2, dim=-1)
        gate_grad, up_grad = x_grad.chunk(2, dim=-1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)
        torch.ops.aten.silu.out(gate, out=up_grad).mul_(grad)
        return x_grad


class _RMSNorm(torch.autograd.Function):
    """Borrows LayerNorm's fused backward kernel, since RMSNorm has none on CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        inverse_rms = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / len(gain) + eps).rsqrt_()
        ctx.save_for_backward(x, gain, inverse_rms)
        return torch.mul(x, inverse_rms).mul_(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, inverse_rms = ctx.saved_tensors
        grad = grad.contiguous()
        mean = torch.zeros_like(inverse_rms)
        x_grad, gain_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, gain.shape, mean, inverse_rms, gain, None, [True, True, False]
        )
        # The kernel subtracts the gradient through the mean, which RMSNorm does not have: add it back.
        return x_grad.add_(inverse_rms * (grad @ gain)[..., None] / len(gain)), gain_grad, None
