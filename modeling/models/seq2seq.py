"""The encoder-decoder transformer (`kind: seq2seq`): transformers' Pegasus without the linear layers' biases.

In the shapes, S is the source's length and T the target's.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...recipes.model import Seq2SeqConfig
from ..common import SOURCE_PAD
from ..nn.layers import FeedForward, LayerNorm, empty_parameter, rope_cos_sin
from ..nn.loss import LossSums
from .base import FlopCosts, ParameterRole, TrainableModel

_EPS = 1e-5


def sinusoidal_positions(start: int, length: int, width: int, device: torch.device) -> Tensor:
    """Return the embeddings of `length` positions from `start`, (length, D): the sines, then the cosines."""
    cos, sin = rope_cos_sin(start, length, width, 10_000, device)
    return torch.cat((sin, cos), dim=-1)[:, 0]


class Seq2SeqKVCache:
    """The decoder's keys and values during beam search, stacked and stored by attention layer."""

    def __init__(self) -> None:
        self.length = 0
        self.source_mask = torch.empty(0)  # (B, 1, 1, S)
        self.cross_kv: dict[nn.Module, Tensor] = {}  # (2, B, H, S, head_dim), shared by a sentence's beams
        self.self_kv: dict[nn.Module, Tensor] = {}  # (2, B·beams, H, length, head_dim)

    def reorder(self, sentences: Tensor, hypotheses: Tensor) -> None:
        """Keep the `sentences` at these indexes into B, and the `hypotheses` at these indexes into B·beams."""
        self.self_kv = {layer: kv.index_select(1, hypotheses) for layer, kv in self.self_kv.items()}
        if len(sentences) < len(self.source_mask):
            self.source_mask = self.source_mask[sentences]
            self.cross_kv = {layer: kv[:, sentences] for layer, kv in self.cross_kv.items()}


def _project_to_heads(x: Tensor, weight: Tensor, parts: int, n_heads: int) -> Tensor:
    """Apply `parts` fused projections to `x` (B, T, D); return (parts, B, H, T, head_dim)."""
    return torch.unflatten(F.linear(x, weight), -1, (parts, n_heads, -1)).permute(2, 0, 3, 1, 4)


class SelfAttention(nn.Module):
    """Multi-head self-attention with a fused QKV projection."""

    def __init__(self, config: Seq2SeqConfig) -> None:
        super().__init__()
        self.n_heads = config.heads
        self.qkv = empty_parameter(3 * config.width, config.width)
        self.out = empty_parameter(config.width, config.width)

    def forward(self, x: Tensor, mask: Tensor | None, cache: Seq2SeqKVCache | None) -> Tensor:
        """Map (B, T, D) to (B, T, D). The encoder passes its padding `mask`; without one, attention is causal."""
        qkv = _project_to_heads(x, self.qkv, 3, self.n_heads)
        q, k, v = qkv
        if cache:
            cache.self_kv[self] = torch.cat((cache.self_kv[self], qkv[1:]), dim=3) if cache.length else qkv[1:]
            k, v = cache.self_kv[self]
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None and cache is None)
        return F.linear(y.transpose(1, 2).flatten(2), self.out)


class CrossAttention(nn.Module):
    """The decoder's attention to the encoder's output."""

    def __init__(self, config: Seq2SeqConfig) -> None:
        super().__init__()
        self.n_heads = config.heads
        self.q = empty_parameter(config.width, config.width)
        self.out = empty_parameter(config.width, config.width)
        self.kv = empty_parameter(2 * config.width, config.width)

    def forward(self, x: Tensor, encoded: Tensor | None, mask: Tensor, cache: Seq2SeqKVCache | None) -> Tensor:
        """Attend from `x` (B, T, D) to `encoded` (B, S, D), or to its cached keys and values if that is None.

        In beam search, `x` (B·beams, 1, D) is viewed as (B, beams, D), so all beams share one copy of the keys.
        """
        if encoded is None:
            assert cache is not None
            kv = cache.cross_kv[self]
        else:
            kv = _project_to_heads(encoded, self.kv, 2, self.n_heads)
        if cache:
            kv = cache.cross_kv[self] = kv.contiguous()
        (q,) = _project_to_heads(x.view(len(mask), -1, x.shape[-1]), self.q, 1, self.n_heads)
        k, v = kv
        return F.linear(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(x.shape), self.out)


class Block(nn.Module):
    """A pre-norm block of the encoder or, with cross-attention, of the decoder."""

    def __init__(self, config: Seq2SeqConfig, is_decoder: bool) -> None:
        super().__init__()
        self.attention_norm = LayerNorm(config.width, _EPS)
        self.attention = SelfAttention(config)
        self.cross_norm = LayerNorm(config.width, _EPS) if is_decoder else None
        self.cross = CrossAttention(config) if is_decoder else None
        self.ffn_norm = LayerNorm(config.width, _EPS)
        self.ffn = FeedForward(config.width, config.ffn_width, "relu")
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, source_mask: Tensor, encoded: Tensor | None = None, cache: Seq2SeqKVCache | None = None
    ) -> Tensor:
        """Map (B, T, D) to (B, T, D). `source_mask` (B, 1, 1, S) is false at the source's padding."""
        x = x + self.dropout(self.attention(self.attention_norm(x), None if self.cross else source_mask, cache))
        if self.cross and self.cross_norm:
            x = x + self.dropout(self.cross(self.cross_norm(x), encoded, source_mask, cache))
        output: Tensor = x + self.dropout(self.ffn(self.ffn_norm(x)))
        return output


class Seq2SeqTransformer(TrainableModel):
    """An encoder and a decoder, with one matrix for both embeddings and the output layer."""

    config: Seq2SeqConfig

    def __init__(self, config: Seq2SeqConfig) -> None:
        super().__init__()
        assert config.vocab_size is not None and config.decoder_layers is not None, "the sizes must be resolved"
        self.config = config
        self.embedding = empty_parameter(config.vocab_size, config.width)
        self.dropout = nn.Dropout(config.dropout if config.embedding_dropout is None else config.embedding_dropout)
        self.encoder_blocks = nn.ModuleList(Block(config, is_decoder=False) for _ in range(config.layers))
        self.decoder_blocks = nn.ModuleList(Block(config, is_decoder=True) for _ in range(config.decoder_layers))
        self.encoder_norm = LayerNorm(config.width, _EPS)
        self.decoder_norm = LayerNorm(config.width, _EPS)

    def _embed(self, tokens: Tensor, first_position: int = 0) -> Tensor:
        width = self.config.width
        x = F.embedding(tokens, self.embedding).float() * width**0.5
        embedded: Tensor = self.dropout(x + sinusoidal_positions(first_position, tokens.shape[1], width, tokens.device))
        return embedded

    def _encode(self, source: Tensor, source_mask: Tensor) -> Tensor:
        x = self._embed(source.clamp(min=0))
        for block in self.encoder_blocks:
            x = self._run_block(block, x, source_mask)
        encoded: Tensor = self.encoder_norm(x)
        return encoded

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        source: Tensor | None = None,
        cache: Seq2SeqKVCache | None = None,
    ) -> Tensor | LossSums:
        """Return LossSums if given `targets` (B, T), else logits (B, T, V). `source` (B, S) is padded with SOURCE_PAD.

        With a `cache`, `tokens` is (B·beams, 1), and `source` is given in the first call only.
        In evaluation, the sums also have `correct`: how many targets the model ranks first.
        """
        if source is None:
            assert cache is not None
            source_mask = cache.source_mask
            encoded = None
        else:
            source_mask = (source != SOURCE_PAD)[:, None, None]
            encoded = self._encode(source, source_mask)
        x = self._embed(tokens, cache.length if cache else 0)
        for block in self.decoder_blocks:
            x = self._run_block(block, x, source_mask, encoded, cache)
        x = self.decoder_norm(x)
        if cache:
            cache.length += 1
            cache.source_mask = source_mask
        if targets is None:
            return F.linear(x, self.embedding).float()
        sums = self._loss(x, self.embedding, targets)
        return sums if self.training else sums | {"correct": (F.linear(x, self.embedding).argmax(-1) == targets).sum()}

    def get_blocks(self) -> Iterable[nn.Module]:
        return [*self.encoder_blocks, *self.decoder_blocks]

    def init_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Gains start at 1, biases and output projections at 0, and other matrices with a std of 1 / √fan-in."""
        if len(shape) == 1 or name.endswith(".out"):
            return torch.full(shape, float(name.endswith(".gain")))
        scale = self.config.embedding_init if name == "embedding" else 1
        return torch.empty(shape).normal_(0, scale * shape[-1] ** -0.5, generator=generator)

    def parameter_role(self, name: str, parameter: Tensor) -> ParameterRole:
        return "head" if name == "embedding" else super().parameter_role(name, parameter)

    def flop_costs(self) -> FlopCosts:
        """The source meets the encoder and the cross-attention's keys and values; the target meets all the rest."""
        on_source = sum(
            parameter.numel()
            for name, parameter in self.named_parameters()
            if name.startswith("encoder") or name.endswith("cross.kv")
        )
        per_layer = 12 * self.config.width
        return FlopCosts(
            per_token=6 * (self.parameter_counts().total - on_source),
            per_pair=per_layer * len(self.decoder_blocks),
            per_source_token=6 * on_source,
            per_source_pair=per_layer * len(self.encoder_blocks),
            per_cross_pair=per_layer * len(self.decoder_blocks),
        )
