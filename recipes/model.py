"""The `model` section: one class for each family."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from .fields import Auto, BelowOne, Count, Few, NonNegative, Positive, Section, Size, Texts, Vocabulary

REGULARISATION_KEYS = frozenset(
    {"dropout", "embedding_dropout", "lora.dropout", "mask_documents"}
    | {"moe.capacity", "moe.balance_weight", "moe.z_weight"}
)
"""The keys of `model` that may change wherever weights are carried over: in a fork, and with `init_from`."""
FRESH_START_KEYS = frozenset({"context", "init", "init_from", "embedding_init", "moe.over_layers"})
"""The keys that may also change with `init_from`, which starts a new optimizer and a new data order."""


class BaseModelConfig(Section):
    """The keys that every model family has."""

    context: Size = 256
    """Sequence length, in tokens."""
    vocab_size: Vocabulary | None = None
    """Rows of the embedding. By default the tokenizer's size; it may be larger."""
    init_from: str | None = None
    """Start from the weights of this run or exported folder. Its shape, context and tokenizer are inherited."""

    def _derived(self) -> dict[str, int]:
        """The sizes that follow from others when the recipe leaves them out."""
        return {}

    def resolved(self, vocab_size: int) -> Self:
        """Return a copy with the vocabulary and every derived size filled in."""
        return self.replace(**self._derived(), vocab_size=self.vocab_size or vocab_size)


class MoEConfig(Section):
    """With this section, feed-forward layers are mixtures of experts."""

    experts: Annotated[Few, Field(ge=2)] = 8
    """Number of experts in each sparse layer."""
    top_k: Few = 2
    """Number of experts that each token is routed to."""
    expert_width: Size | None = None
    """Hidden size of an expert. By default `ffn_width`."""
    every: Count = 1
    """Layers 0, `every`, twice `every`, … are sparse."""
    noisy: bool = False
    """Add learned noise to the router's scores in training."""
    capacity: Positive | None = None
    """Capacity factor: in training, an expert takes at most this multiple of its fair share of a row's tokens."""
    balance_weight: NonNegative = 0.01
    """Weight of the load-balancing loss, which is 1 when the load is even."""
    z_weight: NonNegative = 0.0
    """Weight of the router's z-loss."""
    over_layers: Literal["mean", "sum"] = "mean"
    """How the layers' balance and z-losses combine."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"`top_k` ({self.top_k}) is more than `experts` ({self.experts})")
        return self


class GPTConfig(BaseModelConfig):
    """A pre-norm decoder with rotary positions and grouped-query attention."""

    kind: Literal["gpt"] = "gpt"
    """The model family."""
    width: Size = 256
    """Size of the residual stream."""
    layers: Few = 4
    """Number of blocks."""
    heads: Few | None = None
    """Attention heads. By default one for each 64 of the width."""
    kv_heads: Few | None = None
    """Key and value heads. By default as many as `heads`."""
    ffn_width: Size | None = None
    """Hidden size of the feed-forward layers. By default four times the width."""
    activation: Literal["swiglu", "gelu"] = "swiglu"
    """Activation function of the feed-forward layers and the experts."""
    norm: Literal["rms", "layer"] = "rms"
    """RMSNorm, or LayerNorm with a bias."""
    qk_norm: bool = True
    """Normalise each head's queries and keys."""
    tie_embeddings: bool = False
    """Use the embedding as the output layer."""
    dropout: BelowOne | Auto = "auto"
    """Dropout on the embedding and each block's outputs. `auto` [goes by the epochs](training.md#repeated-text)."""
    rope_base: Positive = 10_000.0
    """Base frequency (theta) of the rotary position embedding."""
    norm_eps: Positive = 1e-6
    """Epsilon of every norm."""
    mask_documents: bool = False
    """Keep attention inside each of the documents that share a sequence."""
    init: Literal["normal", "plain", "fan_in", "zero_out"] | Auto = "auto"
    """The [weight initialisation](models.md#initialisation). `auto` is `zero_out` under Muon, else `normal`."""
    moe: MoEConfig | None = None

    @property
    def dropout_rate(self) -> float:
        """`dropout`, which is 0 until the run's length has resolved `auto`."""
        return 0.0 if self.dropout == "auto" else self.dropout

    @property
    def n_heads(self) -> int:
        return self.heads or max(1, self.width // 64)

    @property
    def n_kv_heads(self) -> int:
        return self.kv_heads or self.n_heads

    @property
    def head_dim(self) -> int:
        return self.width // self.n_heads

    @property
    def hidden_width(self) -> int:
        """`ffn_width`, with its default applied."""
        return self.ffn_width or 4 * self.width

    @property
    def expert_width(self) -> int:
        return (self.moe and self.moe.expert_width) or self.hidden_width

    def is_sparse(self, layer: int) -> bool:
        """Whether this layer's feed-forward part is a mixture of experts."""
        return self.moe is not None and layer % self.moe.every == 0

    def _derived(self) -> dict[str, int]:
        return {"heads": self.n_heads, "kv_heads": self.n_kv_heads, "ffn_width": self.hidden_width}

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.width % (2 * self.n_heads):
            raise ValueError(f"`width` ({self.width}) must be a multiple of twice `heads` ({self.n_heads})")
        if self.n_heads % self.n_kv_heads:
            raise ValueError(f"`heads` ({self.n_heads}) must be a multiple of `kv_heads` ({self.n_kv_heads})")
        return self


class CogNetConfig(BaseModelConfig):
    """CogNet in its causal form: routed convolution channels and a learned memory, without attention."""

    kind: Literal["cognet"] = "cognet"
    """The model family."""
    width: Annotated[Size, Field(multiple_of=2)] = 64
    """Size of the residual stream."""
    layers: Few = 2
    """Number of blocks."""
    channels: Few = 4
    """Number of convolution channels that the router weighs."""
    channel_width: Size = 16
    """Size of each channel."""
    ffn_width: Size = 128
    """Hidden size of the adaptive feed-forward layers."""
    key_width: Size = 16
    """Size of the memory's keys, and of the binder."""
    memory_slots: tuple[Size, Size, Size] = (8, 16, 32)
    """Number of slots in each of the memory's three tiers."""


class Seq2SeqConfig(BaseModelConfig):
    """A pre-norm encoder-decoder with sinusoidal positions, ReLU, and one tied vocabulary for both sides."""

    kind: Literal["seq2seq"] = "seq2seq"
    """The model family."""
    width: Size = 128
    """Size of the residual stream."""
    layers: Few = 3
    """Number of encoder blocks."""
    decoder_layers: Few | None = None
    """Number of decoder blocks. By default as many as `layers`."""
    heads: Few = 4
    """Attention heads."""
    ffn_width: Size = 256
    """Hidden size of the feed-forward layers."""
    context: Size = 200
    """Most tokens on either side of a training pair, without the end token."""
    dropout: BelowOne = 0.15
    """Dropout on the embedding and on each block's outputs."""
    embedding_dropout: BelowOne | None = None
    """Dropout on the embedding, if it differs from `dropout`."""
    embedding_init: Positive = 0.5
    """The embedding's initial standard deviation, as a multiple of 1 / √`width`."""

    def _derived(self) -> dict[str, int]:
        return {"decoder_layers": self.decoder_layers or self.layers}

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"`width` ({self.width}) must be even, and a multiple of `heads` ({self.heads})")
        return self


class LoRAConfig(Section):
    """With this section, the base is frozen, and adapters are trained through peft."""

    rank: Size = 16
    """Rank of each adapter."""
    alpha: Positive = 32
    """An adapter's output is scaled by this over the rank."""
    dropout: BelowOne = 0.0
    """Dropout on each adapter's input."""
    targets: Texts = []  # noqa: RUF012
    """Names of the linear layers to adapt, such as `q_proj`. By default all but the output layer."""


class PretrainedConfig(BaseModelConfig):
    """Any causal model that transformers loads from safetensors without remote code."""

    kind: Literal["pretrained"] = "pretrained"
    """The model family."""
    path: str
    """A finished run's name, a folder or a Hub name. Its tokenizer is the default."""
    context: Size = 1024
    """Sequence length, in tokens. The default is at most the base's own."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen base in four bits. It needs `lora`, and the extra `quantize`."""
    lora: LoRAConfig | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.quantize and not self.lora:
            raise ValueError("four-bit weights cannot be trained; add `lora: {}` beside `quantize`")
        if self.init_from:
            raise ValueError("`path` names the weights to start from; leave `init_from` out")
        return self


def masks_documents(config: BaseModelConfig) -> bool:
    """Whether attention stays inside each of the documents that are packed into a sequence."""
    return isinstance(config, GPTConfig) and config.mask_documents


def _kind(section: Any) -> str:
    """Return the section's tag in the union below. It is not a plain word, so error messages leave it out of keys."""
    return f"kind: {section.get('kind', 'gpt') if isinstance(section, dict) else getattr(section, 'kind', 'gpt')}"


ModelConfig = Annotated[
    Annotated[GPTConfig, Tag("kind: gpt")]
    | Annotated[CogNetConfig, Tag("kind: cognet")]
    | Annotated[Seq2SeqConfig, Tag("kind: seq2seq")]
    | Annotated[PretrainedConfig, Tag("kind: pretrained")],
    Discriminator(
        _kind, custom_error_type="kind", custom_error_message="`kind` should be gpt, cognet, seq2seq or pretrained"
    ),
]
