"""The `data` and `tokenizer` sections."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .benchmarks import Benchmarks
from .fields import Auto, BelowOne, Count, Section, Vocabulary
from .source import SourceConfig

ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>"]
"""The special tokens of lmkiln's own chat template."""


class DataConfig(Section):
    """Where the text comes from, and what is kept of it."""

    sources: Annotated[list[SourceConfig], Field(min_length=1)]
    """The sources. Their order matters: deduplication keeps a document's copy in the earliest source."""
    validation: BelowOne | Auto = "auto"
    """Share of the documents held out, by content hash. `auto` aims at 2 MB or 2,000 pairs, and at most at 5%.

    It is 0 if a source has that `split`.
    """
    test: BelowOne | Auto = "auto"
    """For `translation`: the share held out for the final test. `auto` is 0 if a source has that `split`."""
    overlap: Literal["remove", "keep"] = "remove"
    """For `translation`: what becomes of training pairs that share a side with a validation or test pair."""
    reverse: bool = False
    """For `translation`: translate from `target` to `source`."""
    dedup: Literal["none", "exact", "near"] = "exact"
    """`near` also drops documents that share about three quarters of their word 5-grams."""
    decontaminate: Benchmarks = []  # noqa: RUF012
    """Drop the training documents that [share a passage](evaluation.md#decontamination) with these benchmarks."""
    bos: bool | Auto = "auto"
    """Begin each document, conversation and prompt with the start token. `auto` does as the base model does."""
    loss_on: Literal["replies", "all"] = "replies"
    """For `sft`: the tokens of a conversation that the loss is computed on."""

    @property
    def training_sources(self) -> list[SourceConfig]:
        return [source for source in self.sources if source.split == "train"]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [source.name for source in self.sources]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two sources are called {twice[0]!r}")
        unweighted = [source.name for source in self.training_sources if source.weight is None]
        if 0 < len(unweighted) < len(self.training_sources):
            raise ValueError(f"give every source a `weight`, or none: {unweighted[0]!r} has none")
        return self


class TokenizerConfig(Section):
    """The tokenizer: trained on the training text, or taken as it is."""

    kind: Literal["bpe", "char", "pretrained"] = "bpe"
    """Byte-level BPE, one token a character, or an existing tokenizer."""
    vocab_size: Vocabulary = 8192
    """The largest vocabulary, special tokens included. For `translation` the default is 4,096."""
    sample_bytes: Count = 20_000_000
    """Train the tokenizer on about this many bytes of each source."""
    path: str | None = None
    """For `pretrained`: a run's name, a folder, a `tokenizer.json` or a Hub name."""
    eos: str | None = None
    """For `pretrained`: the end token, where the tokenizer's files name none."""
    add_tokens: list[Annotated[str, Field(min_length=1)]] = []  # noqa: RUF012
    """[Further tokens](data.md#added-tokens): ordinary ones, but for those like `<|this|>` or in `chat_template`."""
    chat_template: str | None = None
    """For conversations: a Jinja template in place of the tokenizer's own, or `builtin` for lmkiln's."""

    @property
    def markers(self) -> list[str]:
        """The added tokens that are special: a chat template writes them, and a text that spells one stays text."""
        template = self.chat_template or ""
        return [
            token
            for token in self.add_tokens
            if re.fullmatch(r"<\|.*\|>", token) or (token in template and not token.strip().isalnum())
        ]

    @property
    def words(self) -> list[str]:
        """The added tokens that are ordinary."""
        return [token for token in dict.fromkeys(self.add_tokens) if token not in self.markers]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.kind == "pretrained") != (self.path is not None):
            raise ValueError("`path` and `kind: pretrained` go together")
        if self.eos is not None and self.kind != "pretrained":
            raise ValueError("`eos` is for `kind: pretrained`")
        least = {"bpe": 260, "char": 5, "pretrained": 1}[self.kind]
        if self.vocab_size < least:
            raise ValueError(f"`vocab_size` must be at least {least} for `kind: {self.kind}`")
        return self
