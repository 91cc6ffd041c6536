"""The quality and repetition rules of Gopher (Rae et al. 2021, appendix A), with its thresholds.

Words are what white space sets apart, so these rules do not suit Chinese, Japanese or Thai. The rule that asks for
English stop words is left out.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import filterfalse

# By n: the largest share of a text's characters in its commonest n-gram, and in all its repeated n-grams.
_TOP_NGRAM_SHARES = {2: 0.20, 3: 0.18, 4: 0.16}
_REPEATED_NGRAM_SHARES = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.10}


def quality(text: str) -> str | None:
    """Return the first quality rule that the text breaks, or None."""
    words = text.split()
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if len(words) < 50:
        return "quality: too few words"
    if not 3 <= sum(map(len, words)) / len(words) <= 10:
        return "quality: word length"
    if max(text.count("#"), text.count("...") + text.count("…")) > 0.1 * len(words):
        return "quality: symbols"
    if sum(line.startswith(("•", "-", "*")) for line in lines) > 0.9 * len(lines):
        return "quality: bullet lines"
    if sum(line.endswith(("...", "…")) for line in lines) > 0.3 * len(lines):
        return "quality: ellipsis lines"
    without_letters = sum(not any(map(str.isalpha, word)) for word in filterfalse(str.isalpha, words))
    if len(words) - without_letters < 0.8 * len(words):
        return "quality: words without letters"
    return None


def repetition(text: str) -> str | None:
    """Return the first repetition rule that the text breaks, or None."""
    for unit, separator in (("paragraphs", r"\n\s*\n"), ("lines", r"\n+")):
        counts = Counter(re.split(separator, text.strip()))
        repeats = counts.total() - len(counts)
        repeated_chars = sum(len(piece) * (count - 1) for piece, count in counts.items())
        if repeats > 0.3 * counts.total() or repeated_chars > 0.2 * len(text):
            return f"repetition: {unit}"
    words = text.split()
    for n, max_share in _TOP_NGRAM_SHARES.items():
        for ngram, count in Counter(_ngrams(words, n)).most_common(1):
            if count > 1 and count * len(" ".join(ngram)) > max_share * len(text):
                return f"repetition: one {n}-gram"
    for n, max_share in _REPEATED_NGRAM_SHARES.items():
        repeated = _chars_in_repeated_ngrams(words, n)
        if repeated > max_share * len(text):
            return f"repetition: {n}-grams"
        if not repeated:  # then no longer run repeats either
            break
    return None


def _ngrams(words: list[str], n: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[i:] for i in range(n)), strict=False)


def _chars_in_repeated_ngrams(words: list[str], n: int) -> int:
    """Count the characters of the word n-grams that stood earlier in the text. Overlapping ones count once."""
    seen = set()
    chars = counted_up_to = 0
    for start, ngram in enumerate(_ngrams(words, n)):
        if ngram in seen:
            chars += sum(map(len, words[max(start, counted_up_to) : start + n]))
            counted_up_to = start + n
        seen.add(ngram)
    return chars
