"""The language filter: language codes, and detection by the model that ships inside py3langid."""

import re
from functools import cache, lru_cache

import langcodes
import numpy as np
from numpy.typing import NDArray
from py3langid.langid import MODEL_DIR, MODEL_FILE, LanguageIdentifier
from py3langid.modelio import load_model

from ....errors import InputError
from ....recipes.source import LanguageConfig

_SAMPLE_CHARS = 200
_LONGEST_NGRAM = 6
_FIRST_LABEL = re.compile(r"""[\s\["']*+(?:__label__)?([\w-]++)["'\s]*+(?:[,;|\]]|\Z)""")
"""Of `eng,fra` as in Common Crawl, of a list, or of fastText's `__label__en`."""


class VectorisedIdentifier(LanguageIdentifier):  # type: ignore[misc]
    """py3langid's naive Bayes over byte n-grams, which an Aho-Corasick automaton finds, several times as fast.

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


@lru_cache(maxsize=4096)
def standard_code(code: str) -> str | None:
    """Return one spelling for `fr`, `fra`, `FR` and `fra_Latn`; None if the code names no language."""
    try:
        language = langcodes.Language.get(code.strip()).prefer_macrolanguage()
    except ValueError:
        return None
    name = language.language if langcodes.Language.make(language.language).is_valid() else None
    return "no" if name == "nb" else name  # the detector's `no` is Bokmål


_identifier = cache(VectorisedIdentifier)  # the model loads on first use


def detect(text: str) -> tuple[str | None, float]:
    """Return the language and its probability. A long text is sampled in three places: its start is often a heading."""
    if len(text) > 3 * _SAMPLE_CHARS:
        starts = (len(text) * sixths // 6 - _SAMPLE_CHARS // 2 for sixths in (1, 3, 5))
        text = " ".join(text[start : start + _SAMPLE_CHARS] for start in starts)
    if not any(map(str.isalpha, text)):
        return None, 0.0
    code, probability = _identifier().classify(text)
    return None if code == "zxx" else standard_code(code), float(probability)


def normal_label(label: str) -> str:
    """Return the standard code of the first language. A label that names none, as a column may, is only lower-cased."""
    first = _FIRST_LABEL.match(label)
    return standard_code(first[1] if first else label) or label.strip().lower()


def kept_labels(language: LanguageConfig) -> list[str]:
    """Return the languages to keep, normalised and sorted."""
    return sorted({normal_label(code) for code in language.keep})


def drop_reason(keep: list[str], threshold: float, text: str) -> str | None:
    """Return why the text is dropped: it is in another language, or the detector is not sure enough. Else None."""
    code, probability = detect(text)
    if code not in keep:
        return "language"
    return "language unsure" if probability < threshold else None


def require_detectable(language: LanguageConfig, source_name: str) -> None:
    """Raise an InputError if a language that must be detected is not one that the detector knows."""
    if language.column is None:
        known = sorted(set(filter(None, map(standard_code, _identifier().nb_classes))) - {"zxx"})
        for code in language.keep:
            if standard_code(code) not in known:
                raise InputError(
                    f"source {source_name!r}: language {code!r} is not one that can be detected: {' '.join(known)}"
                )


def is_language_code(name: str) -> bool:
    """Whether a name is a major language's code, such as `de`, `deu_Latn` or `pt-BR`. `raw` is a minor one's."""
    return len(standard_code(name) or "") == 2
