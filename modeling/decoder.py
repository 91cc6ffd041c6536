"""The decoder (`kind: gpt`)."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..recipes.model import Gpt
from .attention import Attention, KVCache, Sight
from .layers import RMSNorm, SwiGLU, matrix, rotation
from .loss import summed_cross_entropy
from .network import Network, Role, Sums


class Block(nn.Module):
    def __init__(self, spec: Gpt) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(spec.width, spec.norm_eps)
        self.attention = Attention(spec)
        self.ffn_norm = RMSNorm(spec.width, spec.norm_eps)
        self.ffn = SwiGLU(spec.width, spec.hidden_width)
        self.dropout = nn.Dropout(spec.dropout)

    def forward(self, x: Tensor, sight: Sight, cache: KVCache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), sight, cache))
        output: Tensor = x + self.dropout(self.ffn(self.ffn_norm(x)))
        return output


class Decoder(Network):
    spec: Gpt

    def __init__(self, spec: Gpt) -> None:
        super().__init__()
        assert spec.vocab_size is not None, "the sizes must be resolved"
        self.spec = spec
        self.embedding = matrix(spec.vocab_size, spec.width)
        self.dropout = nn.Dropout(spec.dropout)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.layers))
        self.norm = RMSNorm(spec.width, spec.norm_eps)
        # A tied head has no name of its own, so no wrapper or checkpoint can untie it.
        self.head = None if spec.tie_embeddings else matrix(spec.vocab_size, spec.width)

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        caches: list[KVCache] | None = None,
        documents: Tensor | None = None,
    ) -> Tensor | Sums:
        """Sums if given targets, else logits: with caches, of the last position only.

        The loss is computed in here so that DDP and FSDP see the head at work.
        """
        spec = self.spec
        turn = rotation(
            caches[0].length if caches else 0, tokens.shape[1], spec.head_width, spec.rope_base, tokens.device
        )
        sight = Sight.within(documents, turn, self.flash)
        x = self.dropout(F.embedding(tokens, self.embedding).float())
        for index, block in enumerate(self.blocks):
            x = self._through(block, x, sight, caches[index] if caches else None)
        x = self.norm(x[:, -1:] if caches else x)
        head = self.embedding if self.head is None else self.head
        if targets is None:
            return F.linear(x, head).float()
        return {"loss": summed_cross_entropy(x.flatten(0, 1), head, targets.flatten())}

    def new_caches(self) -> list[KVCache]:
        return [KVCache(self.spec.context) for _ in self.blocks]

    def units(self) -> Iterable[nn.Module]:
        return self.blocks

    def first_weights(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        spec = self.spec
        if name.endswith(".gain"):
            return torch.ones(shape)
        if spec.init != "zero_out":
            # Maps into the residual stream start smaller, so that its size does not grow with the depth.
            deviation = 0.02 / math.sqrt(2 * spec.layers) if name.endswith(".out") else 0.02
        elif name.endswith(".out"):
            deviation = 0
        elif name == "embedding":
            deviation = shape[-1] ** -0.5 if spec.tie_embeddings else 1
        else:
            deviation = 0.02 if name == "head" else shape[-1] ** -0.5
        return torch.empty(shape).normal_(0, deviation, generator=generator)

    def role(self, name: str, parameter: Tensor) -> Role:
        if name == "embedding" and self.head is not None and self.spec.init == "zero_out":
            return "embedding"
        return "head" if name in ("embedding", "head") else super().role(name, parameter)

    def flops_per_token(self) -> int:
        lookups = 0 if self.head is None else self.embedding.numel()
        return super().flops_per_token() - 6 * lookups + 12 * self.spec.layers * self.spec.width * self.spec.context
