"""Cross-entropy fused with the output layer, in chunks, so that the full (tokens, V) logits never exist."""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from ..common import IGNORE_INDEX
from .layers import compute_dtype

LossSums = dict[str, Tensor]
"""What a model returns when it is given targets: scalars summed over the target tokens, by metric name.

Being sums, they add up across micro-batches and ranks. The trainer backpropagates `loss` plus any `penalty`
(auxiliary losses), and logs every entry divided by the number of targets. Without gradients there is also
`token_losses` (B·T,), each position's own loss.
"""

# Logits in a chunk: on CPU few enough to stay near the cache, on a GPU enough to keep it busy.
_CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}

_ChunkLoss = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]
"""Takes logits (N, V), targets (N, 1) and the smoothing. Returns the targets' log-probabilities (N, 1), and the
gradient of the logits (N, V): the softmax minus the smoothed one-hot target."""


def chunk_rows(vocab_size: int, device_type: str) -> int:
    return max(256, _CHUNK_LOGITS[device_type] // vocab_size)


def chunked_loss_bytes(
    tokens: int, head_shape: tuple[int, int], itemsize: int, device_type: str, *, trains_head: bool
) -> int:
    """Estimate the peak bytes of `cross_entropy` in training, uncompiled."""
    vocab_size, width = head_shape
    logits = min(tokens, chunk_rows(vocab_size, device_type)) * vocab_size
    head_gradient = (4 + itemsize) * vocab_size * width if trains_head else 0
    return (4 + 2 * itemsize) * logits + head_gradient + 4 * tokens * width


def cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, smoothing: float = 0, *, compiled: bool = False
) -> LossSums:
    """Return the cross-entropy of `hidden @ head.T` as `loss`, summed over the targets that are not IGNORE_INDEX.

    `hidden` is (N, D), `head` (V, D) and `targets` (N,).
    """
    if torch.is_grad_enabled():
        chunk_loss = _compiled_chunk_loss() if compiled else _chunk_loss_in_place
        apply: Callable[..., Tensor] = _ChunkedCrossEntropy.apply
        return {"loss": apply(hidden, head, targets, smoothing, chunk_loss)}
    weight = head.to(compute_dtype(hidden))
    chunk_size = chunk_rows(len(head), hidden.device.type)
    chunks = []
    for x, wanted in zip(hidden.split(chunk_size), targets[:, None].split(chunk_size), strict=True):
        log_probs = _log_softmax_in_place(x.to(weight.dtype) @ weight.T)
        chunks.append(-_target_log_probs(log_probs, wanted.clamp(min=0), smoothing) * (wanted != IGNORE_INDEX))
    return {"loss": reduce(torch.add, (chunk.sum() for chunk in chunks)), "token_losses": torch.cat(chunks)[:, 0]}


def _log_softmax_in_place(logits: Tensor) -> Tensor:
    buffer = logits.float()
    return torch.log_softmax(buffer, dim=-1, out=buffer)


def _target_log_probs(log_probs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    picked = log_probs.gather(1, targets)
    return picked.lerp(log_probs.mean(1, keepdim=True), smoothing) if smoothing else picked


def _chunk_loss_in_place(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """A _ChunkLoss for eager mode, which works in one fp32 buffer."""
    log_probs = _log_softmax_in_place(logits)
    picked = _target_log_probs(log_probs, targets, smoothing)
    probs = log_probs.exp_().sub_(smoothing / logits.shape[1]) if smoothing else log_probs.exp_()
    return picked, probs.scatter_add_(1, targets, torch.full_like(picked, smoothing - 1)).to(logits.dtype)


def _chunk_loss_pointwise(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """A _ChunkLoss for the compiler. With no scatter in it, the logits are never written out in fp32."""
    vocab_size = logits.shape[1]
    normaliser = logits.float().logsumexp(1, keepdim=True)
    picked = _target_log_probs(logits.float(), targets, smoothing) - normaliser
    is_target = torch.arange(vocab_size, device=logits.device) == targets
    grad = (logits.float() - normaliser).exp() - smoothing / vocab_size - (1 - smoothing) * is_target
    return picked, grad.to(logits.dtype)


@cache
def _compiled_chunk_loss() -> _ChunkLoss:
    return torch.compile(_chunk_loss_pointwise)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass, while its logits exist. Backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, smoothing: float, chunk_loss: _ChunkLoss
    ) -> Tensor:
        dtype = compute_dtype(hidden)
        weight = head.to(dtype)
        mask = (targets != IGNORE_INDEX)[:, None]  # (N, 1)
        targets = targets.clamp(min=0)[:, None]
        loss = torch.zeros((), device=hidden.device)
        hidden_grad = torch.empty_like(hidden)
        head_grad = torch.zeros_like(head, dtype=torch.float32) if head.requires_grad else None
        ctx.save_for_backward(hidden_grad, head_grad)
        chunk_size = chunk_rows(len(head), hidden.device.type)
        for start in range(0, len(hidden), chunk_size):
            rows = slice(start, start + chunk_size)
            x = hidden[rows].to(dtype)
            target_log_probs, logits_grad = chunk_loss(x @ weight.T, targets[rows], smoothing)
            loss -= (target_log_probs * mask[rows]).sum()
            hidden_grad[rows] = (logits_grad @ weight) * mask[rows]
            if head_grad is not None and dtype == torch.float32:
                head_grad.addmm_(logits_grad.T, x * mask[rows])
            elif head_grad is not None:
                head_grad += logits_grad.T @ (x * mask[rows])
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad.mul_(grad), None if head_grad is None else head_grad.mul_(grad), None, None, None
