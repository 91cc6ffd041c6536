"""Choosing a new GPT's size, vocabulary and batch for some compute and some text."""

import math
from typing import NamedTuple

from ..common import BYTES_PER_TOKEN, MAX_USEFUL_EPOCHS, ceil_div

_TOKENS_PER_WEIGHT = 15  # where a run under Muon does best for its FLOPs
_MIN_TOKENS_PER_WEIGHT = 4  # where the text is used up, and time is left for a larger model
_MAX_EPOCHS = 2 * MAX_USEFUL_EPOCHS


class ModelSize(NamedTuple):
    """A GPT's dimensions."""

    width: int
    layers: int
    vocab_size: int
    context: int

    @property
    def weights(self) -> int:
        """The number of weights that a token is multiplied by: all but the embedding."""
        return 16 * self.width**2 * self.layers + self.vocab_size * self.width

    @property
    def token_flops(self) -> int:
        return 6 * self.weights + 12 * self.layers * self.width * self.context


class Sizing(NamedTuple):
    """A model, and how to train it."""

    size: ModelSize
    batch_size: int
    steps: int
    share: float
    """The share of the FLOP budget that is used; below 1 when there is too little text."""


SIZES = [
    ModelSize(32, 2, 1024, 128),
    ModelSize(48, 2, 1024, 128),
    ModelSize(64, 3, 2048, 128),
    ModelSize(96, 3, 2048, 128),
    ModelSize(128, 4, 4096, 256),
    ModelSize(192, 5, 4096, 256),
    ModelSize(256, 6, 8192, 256),
    ModelSize(384, 7, 16384, 512),
    ModelSize(512, 8, 16384, 512),
    ModelSize(640, 10, 32768, 1024),
    ModelSize(768, 12, 32768, 1024),
    ModelSize(1024, 16, 32768, 1024),
    ModelSize(1280, 20, 32768, 2048),
    ModelSize(1536, 24, 32768, 2048),
    ModelSize(2048, 28, 65536, 2048),
    ModelSize(2560, 32, 65536, 4096),
    ModelSize(3072, 40, 65536, 4096),
]


def choose(flops: float, text_bytes: int, ranks: int = 1) -> Sizing:
    """Return the model and the run that should do best with this FLOP budget and this much text."""
    text_tokens = max(1, text_bytes // BYTES_PER_TOKEN)
    best = min(SIZES, key=lambda size: abs(math.log(flops / size.token_flops / size.weights / _TOKENS_PER_WEIGHT)))
    useful_tokens = MAX_USEFUL_EPOCHS * text_tokens
    if flops / best.token_flops > useful_tokens:  # the text is the limit
        supported = [size for size in SIZES if _MIN_TOKENS_PER_WEIGHT * size.weights <= useful_tokens] or SIZES[:1]
        best = min(supported, key=lambda size: abs(math.log(flops / size.token_flops / useful_tokens)))
    affordable = flops / best.token_flops
    tokens = min(affordable, _MAX_EPOCHS * text_tokens)
    # 2,048 tokens a step suit a run of 5 million, and 2**19 suit one of 10 billion.
    batch_tokens = min(2**22, 2048 * math.pow(tokens / 5e6, 0.73))
    rows = 2 ** max(2, round(math.log2(batch_tokens / best.context)))
    batch_size = ranks * ceil_div(rows, ranks)
    steps = max(20, round(int(tokens) // (batch_size * best.context), -1))
    return Sizing(best, batch_size, steps, tokens / affordable)
