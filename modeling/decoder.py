"""The dense decoder (`kind: gpt`)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..recipes.model import Gpt
from .layers import Attention, KVCache, RMSNorm, Rotation, SwiGLU, matrix, rotation
from .loss import summed_cross_entropy


class Block(nn.Module):
    def __init__(self, spec: Gpt) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(spec.width, spec.norm_eps)
        self.attention = Attention(spec)
        self.ffn_norm = RMSNorm(spec.width, spec.norm_eps)
        self.ffn = SwiGLU(spec.width, spec.hidden_width)
        self.dropout = nn.Dropout(spec.dropout)

    def forward(self, x: Tensor, turn: Rotation, cache: KVCache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), turn, cache))
        output: Tensor = x + self.dropout(self.ffn(self.ffn_norm(x)))
        return output


class Decoder(nn.Module):
    def __init__(self, spec: Gpt) -> None:
        super().__init__()
        assert spec.vocab_size is not None, "the sizes must be resolved"
        self.spec = spec
        self.recompute = False
        self.embedding = matrix(spec.vocab_size, spec.width)
        self.dropout = nn.Dropout(spec.dropout)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.layers))
        self.norm = RMSNorm(spec.width, spec.norm_eps)
        # A tied head has no name of its own, so no wrapper or checkpoint can untie it.
        self.head = None if spec.tie_embeddings else matrix(spec.vocab_size, spec.width)

    def forward(self, tokens: Tensor, targets: Tensor | None = None, caches: list[KVCache] | None = None) -> Tensor:
        """The summed loss if given targets, else logits: with caches, of the last position only.

        The loss is computed in here so that DDP and FSDP see the head at work.
        """
        spec = self.spec
        start = caches[0].length if caches else 0
        turn = rotation(start, tokens.shape[1], spec.head_width, spec.rope_base, tokens.device)
        x = self.dropout(F.embedding(tokens, self.embedding).float())
        for index, block in enumerate(self.blocks):
            if self.recompute and self.training:
                x = checkpoint(block, x, turn, None, use_reentrant=False)
            else:
                x = block(x, turn, caches[index] if caches else None)
        x = self.norm(x[:, -1:] if caches else x)
        head = self.embedding if self.head is None else self.head
        if targets is None:
            return F.linear(x, head).float()
        return summed_cross_entropy(x.flatten(0, 1), head, targets.flatten())

    def new_caches(self) -> list[KVCache]:
        return [KVCache(self.spec.context) for _ in self.blocks]

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def flops_per_token(self) -> int:
        """Of a forward and a backward pass, counted as in the PaLM paper."""
        lookups = 0 if self.head is None else self.embedding.numel()
        return 6 * (self.parameter_count() - lookups) + 12 * self.spec.layers * self.spec.width * self.spec.context


def skeleton(spec: Gpt) -> Decoder:
    """The model with shapes but no memory."""
    with torch.device("meta"):
        return Decoder(spec)
