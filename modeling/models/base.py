"""What the trainer, the optimizer and the parallel wrappers know of a model."""

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..nn.loss import LossSums, chunked_loss_bytes, cross_entropy

ParameterRole = Literal["matrix", "embedding", "head", "router", "other"]
"""A parameter's optimizer group under Muon, which updates each `matrix`. AdamW takes the others, at their own rates."""


class ParameterCounts(BaseModel):
    """`active` counts the parameters that one token passes through, which is fewer than `total` with experts."""

    total: int
    trainable: int
    active: int


class FlopCosts(NamedTuple):
    """The FLOPs of a forward and a backward pass, counted as in the PaLM paper: 6 for each weight that a token meets.

    Attention costs 12 times the width for each pair of positions and layer, causal or not.
    """

    per_token: int
    per_pair: int = 0
    per_source_token: int = 0
    per_source_pair: int = 0
    per_cross_pair: int = 0

    def of(self, lengths: NDArray[Any], source_lengths: NDArray[Any]) -> float:
        """Return the FLOPs of rows of these lengths (B,). `source_lengths` is empty for a model without an encoder."""
        target = lengths.astype(float)
        flops = self.per_token * target.sum() + self.per_pair * target @ target
        source = source_lengths.astype(float)
        if len(source):
            flops += self.per_source_token * source.sum() + self.per_source_pair * source @ source
            flops += self.per_cross_pair * source @ target
        return float(flops)


class TrainableModel(nn.Module):
    """The base class of all models. They are built on the meta device, and get memory only after sharding.

    `forward(tokens, targets=None, ...)` takes ids (B, T). With targets (B, T) it returns LossSums, else logits
    (B, T, V). The loss is computed inside `forward`, so that DDP and FSDP see the output layer being used. A model
    of plain text also takes a Scoring as `scoring`, and then returns TokenScores.
    """

    config: Any
    """The recipe's `model` section."""
    blocks: nn.ModuleList
    activation_checkpointing = False
    scores_trees = False
    """Whether the rows of a Scoring may branch."""
    short_context: float = math.inf
    """A longer sequence has all its positions rotated in another way, as under LongRoPE."""
    use_flash = False
    compiles_loss = False
    label_smoothing = 0.0

    def set_activation_checkpointing(self, enabled: bool) -> None:
        self.activation_checkpointing = enabled

    def disable_inherited_noise(self) -> None:
        """Switch off the randomness that came with the weights: a base's dropout, and a router's noise."""

    def get_blocks(self) -> Iterable[nn.Module]:
        """Return the blocks. Each is compiled and sharded as a unit."""
        return self.blocks

    def init_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor | None:
        """Return a parameter's initial value, whole and on CPU; or None for one that was loaded with the model."""
        raise NotImplementedError

    def new_caches(self) -> Any:
        """Return empty KV caches, to pass to `forward` as `caches`; or None if the model generates without any."""

    def drop_cached(self, caches: Any, count: int) -> bool:
        """Drop the last `count` positions of the caches. Return False, and change nothing, if this model cannot."""
        return False

    def widths(self) -> tuple[int, int]:
        """Return D, and the feed-forward hidden width F that one token passes through in a block."""
        return self.config.width, self.config.ffn_width

    def parameter_role(self, name: str, parameter: Tensor) -> ParameterRole:
        return "matrix" if parameter.dim() > 1 and "blocks." in name else "other"

    def parameter_counts(self) -> ParameterCounts:
        total = sum(parameter.numel() for parameter in self.parameters())
        trainable = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        return ParameterCounts(total=total, trainable=trainable, active=total)

    def flop_costs(self) -> FlopCosts:
        return FlopCosts(6 * self.parameter_counts().active)

    def activation_bytes(self, itemsize: int) -> int:
        """Estimate the bytes that an uncompiled block saves for one token's backward pass. Its norms work in fp32."""
        width, hidden_width = self.widths()
        return (16 + itemsize * 8) * width + itemsize * 4 * hidden_width

    def loss_bytes(self, tokens: int, itemsize: int, device_type: str) -> int:
        """Estimate the bytes that computing the loss of this many tokens takes."""
        head_shape = (self.config.vocab_size, self.config.width)
        return chunked_loss_bytes(tokens, head_shape, itemsize, device_type, trains_head=True)

    def _loss(self, hidden: Tensor, head: Tensor, targets: Tensor) -> LossSums:
        """Return the summed cross-entropy of `targets` (B, T), given `hidden` (B, T, D) and the `head` (V, D)."""
        smoothing = self.label_smoothing if self.training else 0.0
        compiled = self.compiles_loss and self.training
        return cross_entropy(hidden.flatten(0, 1), head, targets.flatten(), smoothing, compiled=compiled)

    def _run_block(self, block: nn.Module, *inputs: Any) -> Any:
        """Call a block, under activation checkpointing if that is on."""
        if self.activation_checkpointing and self.training:
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)
