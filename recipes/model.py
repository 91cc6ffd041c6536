"""The `model` section: one class for each family."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from .fields import Auto, BelowOne, Count, NonNegative, Positive, Section, Texts


class Family(Section):
    """What all models have."""

    context: Count = 256
    """Tokens in a sequence."""
    vocab_size: Count | None = None
    """Rows of the embedding. By default the tokenizer's size; it may be larger."""
    init_from: str | None = None
    """Start from the weights of this run or exported folder. Its shape and tokenizer must be the same."""

    def _derived(self) -> dict[str, Any]:
        return {}

    def resolved(self, vocab_size: int) -> Self:
        """The same model, with every derived size written out."""
        return self.model_copy(update={**self._derived(), "vocab_size": self.vocab_size or vocab_size})


class Moe(Section):
    """With this section, feed-forward layers are mixtures of experts."""

    experts: Annotated[Count, Field(ge=2)] = 8
    """In each sparse layer."""
    top_k: Count = 2
    """Experts for each token."""
    expert_width: Count | None = None
    """Hidden size of an expert. By default `ffn_width`."""
    every: Count = 1
    """Layers 0, `every`, twice `every`, … are sparse."""
    noisy: bool = False
    """Add learned noise to the router's scores in training."""
    capacity: Positive | None = None
    """In training, an expert takes at most so many times its fair share of a row, and the rest is dropped."""
    balance_weight: NonNegative = 0.01
    """Of the balance loss, which is 1 when the load is even."""
    z_weight: NonNegative = 0.0
    """Of the router's z-loss."""
    over_layers: Literal["mean", "sum"] = "mean"
    """How the layers' balance and z-losses combine."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"`top_k` ({self.top_k}) is more than `experts` ({self.experts})")
        return self


class Gpt(Family):
    """A pre-norm decoder with rotary positions and grouped-query attention."""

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
    activation: Literal["swiglu", "gelu"] = "swiglu"
    """Of the feed-forward layers and the experts."""
    norm: Literal["rms", "layer"] = "rms"
    """RMSNorm, or LayerNorm with a bias."""
    qk_norm: bool = True
    """Normalise each head's queries and keys."""
    tie_embeddings: bool = False
    """Use the embedding as the output layer."""
    dropout: BelowOne = 0.0
    """On the embedding and on each block's two outputs."""
    rope_base: Positive = 10_000.0
    """Base of the rotary positions."""
    norm_eps: Positive = 1e-6
    """Epsilon of every norm."""
    mask_documents: bool = False
    """Keep attention inside each of the documents that share a sequence."""
    init: Literal["normal", "plain", "fan_in", "zero_out"] | Auto = "auto"
    """The [first weights](models.md#first-weights). `auto` is `zero_out` under Muon, else `normal`."""
    moe: Moe | None = None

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

    @property
    def expert_width(self) -> int:
        return (self.moe and self.moe.expert_width) or self.hidden_width

    def is_sparse(self, layer: int) -> bool:
        return self.moe is not None and layer % self.moe.every == 0

    def _derived(self) -> dict[str, Any]:
        return {"heads": self.query_heads, "kv_heads": self.key_heads, "ffn_width": self.hidden_width}

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.width % (2 * self.query_heads):
            raise ValueError(f"`width` ({self.width}) must be a multiple of twice `heads` ({self.query_heads})")
        if self.query_heads % self.key_heads:
            raise ValueError(f"`heads` ({self.query_heads}) must be a multiple of `kv_heads` ({self.key_heads})")
        return self


class CogNet(Family):
    """CogNet in its causal form: routed convolution channels and a learned memory, without attention."""

    kind: Literal["cognet"] = "cognet"
    """The model family."""
    width: Annotated[Count, Field(multiple_of=2)] = 64
    """Size of the residual stream."""
    layers: Count = 2
    """Number of blocks."""
    channels: Count = 4
    """That the router chooses among."""
    channel_width: Count = 16
    """Size of each channel."""
    ffn_width: Count = 128
    """Hidden size of the adaptive feed-forward layers."""
    key_width: Count = 16
    """Size of the memory's keys, and of the binder."""
    memory_slots: tuple[Count, Count, Count] = (8, 16, 32)
    """In each of the memory's three tiers."""


class Seq2Seq(Family):
    """A pre-norm encoder-decoder with sinusoidal positions, ReLU, and one tied vocabulary for both sides."""

    kind: Literal["seq2seq"] = "seq2seq"
    """The model family."""
    width: Count = 128
    """Size of the residual stream."""
    layers: Count = 3
    """Blocks of the encoder."""
    decoder_layers: Count | None = None
    """By default as many as `layers`."""
    heads: Count = 4
    """Attention heads."""
    ffn_width: Count = 256
    """Hidden size of the feed-forward layers."""
    context: Count = 200
    """Most tokens on either side of a training pair, without the end token."""
    dropout: BelowOne = 0.15
    """On the embedding and on each block's outputs."""
    embedding_dropout: BelowOne | None = None
    """Takes the place of `dropout` on the embedding."""
    embedding_init: Positive = 0.5
    """The first embedding's standard deviation, as a multiple of the inverse root of `width`."""

    def _derived(self) -> dict[str, Any]:
        return {"decoder_layers": self.decoder_layers or self.layers}

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"`width` ({self.width}) must be even, and a multiple of `heads` ({self.heads})")
        return self


class Lora(Section):
    """With this section, the base is frozen, and adapters are trained through peft."""

    rank: Count = 16
    """Of each adapter."""
    alpha: Positive = 32
    """An adapter's output is scaled by this over the rank."""
    dropout: BelowOne = 0.0
    """On each adapter's input."""
    targets: Texts = []  # noqa: RUF012
    """Names of the maps to adapt, such as `q_proj`. By default all but the output layer."""


class Pretrained(Family):
    """Any causal model that transformers loads from safetensors without remote code."""

    kind: Literal["pretrained"] = "pretrained"
    """The model family."""
    path: str
    """A finished run's name, a folder or a Hub name. Its tokenizer is the default."""
    context: Count = 1024
    """Tokens in a sequence."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen base in four bits. It needs `lora`, and the extra `quantize`."""
    lora: Lora | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.quantize and not self.lora:
            raise ValueError("four-bit weights cannot be trained; add `lora: {}` beside `quantize`")
        if self.init_from:
            raise ValueError("`path` names the weights to start from; leave `init_from` out")
        return self


def masks_documents(spec: Family) -> bool:
    return isinstance(spec, Gpt) and spec.mask_documents


def _kind(given: Any) -> str:
    # A tag that is not a word stays out of the keys in error messages.
    return f"kind: {given.get('kind', 'gpt') if isinstance(given, dict) else getattr(given, 'kind', 'gpt')}"


Model = Annotated[
    Annotated[Gpt, Tag("kind: gpt")]
    | Annotated[CogNet, Tag("kind: cognet")]
    | Annotated[Seq2Seq, Tag("kind: seq2seq")]
    | Annotated[Pretrained, Tag("kind: pretrained")],
    Discriminator(
        _kind, custom_error_type="kind", custom_error_message="`kind` should be gpt, cognet, seq2seq or pretrained"
    ),
]
