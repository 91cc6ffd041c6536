"""The scaling law of a forecast, and how far to trust it."""

from typing import NamedTuple

import numpy as np

_REPEAT_SCALE = 15.4  # epochs after which a repetition is worth 1/e of new text (Muennighoff and others, 2023)
MIN_POINTS = 6


class Point(NamedTuple):
    """A finished run."""

    size: float
    tokens: float
    loss: float


def effective_tokens(tokens: float, epochs: float) -> float:
    """Return the new tokens that would teach as much as these, which go so many times over their text."""
    if epochs <= 1:
        return tokens
    return float(tokens / epochs * (1 + _REPEAT_SCALE * (1 - np.exp(-(epochs - 1) / _REPEAT_SCALE))))


class Unsupported(Exception): ...


class Law: ...
