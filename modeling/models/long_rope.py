"""LongRoPE for a batch whose rows differ in length."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class LongRopeByRow:
    """Gives each row the rotation that it would get alone.

    LongRoPE has one set of frequencies for short sequences and one for long ones. transformers chooses by the longest
    row of a batch, so a row's logits would depend on its neighbours.
    """

    def __init__(self, short_context: int) -> None:
        self.short_context = short_context
        self._is_short: Tensor | None = None  # (B,)

    @classmethod
    def attach(cls, model: Any) -> "LongRopeByRow | None":
        """Hook into a transformers model's rotary embedding, if that is LongRoPE."""
        for module in model.modules():
            if getattr(module, "rope_type", None) == "longrope":
                by_row = cls(module.config.rope_parameters["original_max_position_embeddings"])
                module.register_forward_hook(by_row._choose, with_kwargs=True)
                return by_row
        return None

    @contextmanager
    def rows_ending_at(self, shape: torch.Size, places: Tensor, positions: Tensor | None) -> Iterator[None]:
        """Let each row of a batch (B, T) end at its furthest scored place. `places` index the flattened batch."""
        rows, length = shape
        scored = places % length if positions is None else positions.flatten()[places]
        furthest = places.new_zeros(rows).scatter_reduce(0, places // length, scored.to(places.dtype), "amax")
        self._is_short = furthest < self.short_context
        try:
            yield
        finally:
            self._is_short = None

    def _choose(self, module: nn.Module, args: Any, kwargs: Any, output: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        """Return the cosines and the sines, each (B, T, head_dim), with those of the short rows computed apart."""
        if self._is_short is None:
            return output
        hidden, positions = [*args, *kwargs.values()][:2]
        short = module.forward(hidden, positions.clamp(max=self.short_context - 1))
        return tuple(torch.where(self._is_short[:, None, None], *pair) for pair in zip(short, output, strict=True))
