"""The `model` section."""

from typing import Literal, Self

from pydantic import model_validator

from .fields import Auto, BelowOne, Count, Positive, Section


class Gpt(Section):
    """A pre-norm decoder with RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

    kind: Literal["gpt"] = "gpt"
    """The model family."""
    width: Count = 256
    """Size of the residual stream."""
    layers: Count = 4
    """Number of blocks."""
    heads: Count | None = None
    """Attention heads. By default one for each 64 of the width."""
    kv_heads: Count | None = None
    """Key and value heads. By default as many as `heads`."""
    ffn_width: Count | None = None
    """Hidden size of the feed-forward layers. By default four times the width."""
    context: Count = 256
    """Tokens in a sequence."""
    vocab_size: Count | None = None
    """Rows of the embedding. By default the tokenizer's size; it may be larger."""
    qk_norm: bool = True
    """Normalise each head's queries and keys."""
    tie_embeddings: bool = False
    """Use the embedding as the output layer."""
    dropout: BelowOne = 0.0
    """On the embedding and on each block's two outputs."""
    rope_base: Positive = 10_000.0
    """Base of the rotary positions."""
    norm_eps: Positive = 1e-6
    """Epsilon of every RMSNorm."""
    mask_documents: bool = False
    """Keep attention inside each of the documents that share a sequence."""
    init: Literal["normal", "zero_out"] | Auto = "auto"
    """The first weights. `auto` is `zero_out` under Muon, else `normal`."""
    init_from: str | None = None
    """Start from the weights of this run or exported folder. Its shape and tokenizer must be the same."""

    @property
    def query_heads(self) -> int:
        return self.heads or max(1, self.width // 64)

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.query_heads

    @property
    def head_width(self) -> int:
        return self.width // self.query_heads

    @property
    def hidden_width(self) -> int:
        return self.ffn_width or 4 * self.width

    def resolved(self, vocab_size: int) -> Self:
        """The same model, with every derived size written out."""
        sizes = {"heads": self.query_heads, "kv_heads": self.key_heads, "ffn_width": self.hidden_width}
        return self.model_copy(update={**sizes, "vocab_size": self.vocab_size or vocab_size})

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.width % (2 * self.query_heads):
            raise ValueError(f"`width` ({self.width}) must be a multiple of twice `heads` ({self.query_heads})")
        if self.query_heads % self.key_heads:
            raise ValueError(f"`heads` ({self.query_heads}) must be a multiple of `kv_heads` ({self.key_heads})")
        return self
