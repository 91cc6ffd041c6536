"""py3langid's model, scored with NumPy. It gives that library's answers, several times as fast."""

import numpy as np
from numpy.typing import NDArray
from py3langid.langid import MODEL_DIR, MODEL_FILE, LanguageIdentifier
from py3langid.modelio import load_model

_LONGEST_NGRAM = 6


class VectorisedIdentifier(LanguageIdentifier):  # type: ignore[misc]
    """Naive Bayes over byte n-grams, which an Aho-Corasick automaton finds.

    The library walks the automaton byte by byte in Python. But its state at any byte depends only on the longest
    n-gram that could end there, so the states at all bytes are reached together, in that many steps.
    """

    def __init__(self) -> None:
        weights, priors, classes, transitions, rows, features = load_model(MODEL_DIR / MODEL_FILE)
        weights = weights.astype(np.float32)  # (features, classes). NumPy is slow to widen float16 for each text
        super().__init__(weights, priors, classes, transitions, features, norm_probs=True, tk_row=rows)
        self._transitions = np.asarray(transitions)  # (rows * 256,)
        self._row_starts = np.asarray(rows, np.intp) * 256  # (states,)
        self._features = np.array(features, np.int32)  # (states,), -1 for none

    def _raw_score(self, text: bytes) -> NDArray[np.float32]:
        """Return the log-posterior of each class, up to a constant."""
        data = np.frombuffer(text, np.uint8).astype(np.intp)
        states = np.zeros(len(data) + 1, np.intp)  # before each byte, and after the last
        for _ in range(_LONGEST_NGRAM):
            states[1:] = self._transitions.take(self._row_starts.take(states[:-1]) + data)
        byte_features = self._features.take(states[1:])
        features, counts = np.unique(byte_features[byte_features >= 0], return_counts=True)
        if not len(features):
            return np.zeros(len(self.nb_classes), np.float32)
        scores: NDArray[np.float32] = np.log1p(counts, dtype=np.float32) @ self.nb_ptc.take(features, 0) + self.nb_pc
        return scores
