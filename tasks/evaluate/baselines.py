"""What two models that have learnt nothing spend on a text, to set beside a model's bits per byte."""

import lzma
import math
from collections.abc import Sequence

import numpy as np

from ...modeling.common import IGNORE_INDEX
from ...modeling.data.batch import Array
from ...modeling.objectives.base import EvalSet
from ...storage.formats.tokenizer import TextTokenizer

_XZ_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 6}]


def unigram_bits(tokens: Array, vocab_size: int) -> float:
    """Return the cost of the tokens to a model that predicts each by the counts of those before it, plus a half."""
    counts = np.unique(tokens, return_counts=True)[1].tolist()
    nats = math.lgamma(len(tokens) + vocab_size / 2) - math.lgamma(vocab_size / 2)
    nats -= sum(math.lgamma(count + 0.5) - math.lgamma(0.5) for count in counts)
    return nats / math.log(2)


def baselines(sets: Sequence[EvalSet], tokenizer: TextTokenizer) -> dict[str, float]:
    """Return the bits per byte of `xz` and of a `unigram` model on the sets' targets."""
    targets = np.concatenate(
        [batch.targets[batch.targets != IGNORE_INDEX] for eval_set in sets for batch in eval_set.batches]
    )
    size = max(1, sum(eval_set.bytes for eval_set in sets))
    text = tokenizer.backend.decode(targets.tolist()).encode()
    compressed = lzma.compress(text, lzma.FORMAT_RAW, filters=_XZ_FILTERS)
    return {"xz": 8 * len(compressed) / size, "unigram": unigram_bits(targets, tokenizer.vocab_size) / size}
