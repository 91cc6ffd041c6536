"""The language filter: language codes, and detection by the model that ships inside py3langid."""

from functools import cache, lru_cache
from typing import TYPE_CHECKING

import langcodes

from ....errors import InputError
from ....recipes.source import LanguageConfig

if TYPE_CHECKING:
    from .language_model import VectorisedIdentifier

_SAMPLE_CHARS = 200


@lru_cache(maxsize=4096)
def standard_code(code: str) -> str | None:
    """Return one spelling for `fr`, `fra`, `FR` and `fra_Latn`; None if the code names no language."""
    try:
        language = langcodes.Language.get(code.strip()).prefer_macrolanguage()
    except ValueError:
        return None
    name = language.language if langcodes.Language.make(language.language).is_valid() else None
    return "no" if name == "nb" else name  # the detector's `no` is Bokmål


@cache
def _identifier() -> "VectorisedIdentifier":
    from .language_model import VectorisedIdentifier

    return VectorisedIdentifier()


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
    """Return the standard code. A label that names no language, as a column may hold, is only lower-cased."""
    return standard_code(label) or label.strip().lower()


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
