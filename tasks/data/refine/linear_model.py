"""A text classifier: logistic regression on which hashed runs of four bytes a text has.

Runs of bytes need no notion of a word, so they suit any script. Its file is one array of numbers.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....storage import files

FILE = "weights.npy"
FEATURE_BITS = 20

_GOLDEN_RATIO = np.uint32(0x9E3779B1)  # Knuth's multiplicative hash
_HELD_OUT_EVERY = 5


def features(text: str) -> NDArray[np.uint32]:
    """Return the indexes of the text's features, sorted. They share one value, which gives a vector of length 1."""
    data = text.encode().ljust(4)
    runs = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))
    hashes = runs * _GOLDEN_RATIO >> np.uint32(32 - FEATURE_BITS)
    hashes.sort()
    distinct: NDArray[np.uint32] = hashes[np.append(True, hashes[1:] != hashes[:-1])]
    return distinct


class LinearModel(NamedTuple):
    """A weight for each feature, and then the bias."""

    weights: NDArray[np.float32]  # (2**FEATURE_BITS + 1,)

    @classmethod
    def fit(cls, good: Sequence[str], others: Sequence[str]) -> "LinearModel":
        """Train a model in which both classes weigh the same, however many texts each has."""
        from scipy.sparse import csr_matrix
        from sklearn.linear_model import LogisticRegression

        rows = [features(text) for text in (*good, *others)]
        lengths = np.array([len(row) for row in rows])
        used, columns = np.unique(np.concatenate(rows), return_inverse=True)
        matrix = csr_matrix((np.repeat(lengths**-0.5, lengths), columns, np.append(0, lengths.cumsum())))
        regression = LogisticRegression(class_weight="balanced", solver="liblinear", dual=True, random_state=0)
        regression.fit(matrix, np.arange(len(rows)) < len(good))
        weights = np.zeros(2**FEATURE_BITS + 1, np.float32)
        weights[used] = regression.coef_[0]
        weights[-1] = regression.intercept_[0]
        return cls(weights)

    @classmethod
    def load(cls, path: Path) -> "LinearModel":
        return cls(np.load(path, allow_pickle=False))

    def save(self, folder: Path) -> None:
        files.write_array(folder / FILE, self.weights)

    def scores(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return each text's probability of being good."""
        sums = [self.weights.take(row).sum(dtype=np.float64) / len(row) ** 0.5 for row in map(features, texts)]
        logits = np.array(sums, np.float64) + self.weights[-1]
        return np.array((1 + np.tanh(logits / 2)) / 2, np.float32)


def held_out_accuracy(good: list[str], others: list[str]) -> float | None:
    """Return the balanced accuracy on every fifth text, of a model of the rest. None if a class has under five."""
    if min(len(good), len(others)) < _HELD_OUT_EVERY:
        return None
    trained_on = ([text for index, text in enumerate(texts) if index % _HELD_OUT_EVERY] for texts in (good, others))
    model = LinearModel.fit(*trained_on)
    good_recall = np.mean(model.scores(good[::_HELD_OUT_EVERY]) >= 0.5)
    other_recall = np.mean(model.scores(others[::_HELD_OUT_EVERY]) < 0.5)
    return float(good_recall + other_recall) / 2
