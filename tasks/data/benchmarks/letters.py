"""Finding passages in texts by their letters and digits alone, whatever the case, accents, spacing and punctuation.

A passage is found where a text shares a run of RUN_LETTERS with it, about a dozen words. A shorter one must be there
whole. One under MIN_LETTERS is not looked for, since ordinary text has such phrases by chance.
"""

import sys
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

RUN_LETTERS = 50
MIN_LETTERS = 20

_SYLLABLE_LETTERS = 3  # what a Chinese, Japanese or Korean character counts as
_CHARS_AT_ONCE = 2**16  # so that the arrays stay in the CPU's cache
_MULTIPLIER = 0x9E3779B97F4A7C15
_PATTERN_BITS = 12
_THREE_BIT_WORDS = [sum(1 << bit for bit in bits) for bits in combinations(range(32), 3)]
_PATTERNS = np.array(_THREE_BIT_WORDS[: 2**_PATTERN_BITS], np.uint32)  # the bits that a hash sets in the Bloom filter

Hashes = NDArray[np.uint64]
Indexes = NDArray[np.intp]


@cache
def _letters_of(character: str) -> str:
    """Return a character as it is compared: nothing, or one or a few letters."""
    plain = unicodedata.normalize("NFKD", character).casefold()
    letters = "".join(part for part in plain if part.isalnum() or unicodedata.category(part) == "Mc")
    is_syllable = len(letters) == 1 and unicodedata.east_asian_width(letters) == "W"
    return letters * _SYLLABLE_LETTERS if is_syllable else letters[:_SYLLABLE_LETTERS]


class _Alphabet:
    """`_letters_of` as tables by code point, filled as characters are met."""

    def __init__(self) -> None:
        self._counts = np.full(sys.maxunicode + 1, -1, np.int8)
        self._letters = np.zeros((sys.maxunicode + 1, _SYLLABLE_LETTERS), np.uint32)

    def spell(self, text: str) -> tuple[NDArray[np.uint32], Indexes]:
        """Return the text's letters, and for each the offset of its character."""
        codes = np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)
        counts = self._counts.take(codes)
        if counts.min(initial=0) < 0:
            for code in np.unique(codes[counts < 0]).tolist():
                letters = _letters_of(chr(code))
                self._letters[code, : len(letters)] = list(map(ord, letters))
                self._counts[code] = len(letters)
            counts = self._counts.take(codes)
        if counts.max(initial=0) <= 1:
            offsets = np.flatnonzero(counts)
            return self._letters.take(codes.take(offsets) * _SYLLABLE_LETTERS), offsets
        offsets, slots = np.nonzero(np.arange(_SYLLABLE_LETTERS) < counts[:, None])
        return self._letters[codes[offsets], slots], offsets


_alphabet = cache(_Alphabet)


def count_letters(text: str) -> int:
    return sum(map(len, map(_letters_of, text)))


def can_be_found(passage: str) -> bool:
    return count_letters(passage[: 50 * MIN_LETTERS]) >= MIN_LETTERS


@cache
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    """Return 2**bits powers of the multiplier from the second on, and of its inverse from the first, modulo 2**64.

    So even a run's first letter is multiplied once, and reaches the hash's leading bits.
    """
    powers = np.full(2**bits, _MULTIPLIER, np.uint64).cumprod()
    inverses = np.full(2**bits, pow(_MULTIPLIER, -1, 2**64), np.uint64).cumprod()
    return powers * np.uint64(_MULTIPLIER), inverses


class _Spelling:
    """The letters of some texts, end to end, with a polynomial hash of any run of them from their running sums."""

    def __init__(self, texts: Sequence[str]) -> None:
        letters, self.offsets = _alphabet().spell("".join(texts))
        self.text_starts = np.cumsum([0, *map(len, texts)])
        self.bounds = self.offsets.searchsorted(self.text_starts)
        """Where each text starts among the letters, and then their total."""
        powers, self._inverses = _powers(len(letters).bit_length())
        self._sums = np.zeros(len(letters) + 1, np.uint64)
        np.cumsum(powers[: len(letters)] * letters, out=self._sums[1:])

    def all_hashes(self, length: int) -> Hashes:
        """Return the hash of the run of this length that starts at each letter. Some runs span two texts."""
        count = max(0, len(self._sums) - length)
        return (self._sums[length:] - self._sums[:count]) * self._inverses[:count]

    def hashes(self, starts: Indexes, lengths: Indexes | int) -> Hashes:
        sums: Hashes = self._sums[starts + lengths] - self._sums[starts]
        return sums * self._inverses[starts]

    def text_of(self, starts: Indexes) -> Indexes:
        return self.bounds.searchsorted(starts, side="right") - 1

    def fits(self, starts: Indexes, lengths: Indexes | int) -> NDArray[np.bool_]:
        """Return whether each run ends in the text in which it begins."""
        ends: Indexes = self.bounds[self.text_of(starts) + 1]
        return starts + lengths <= ends

    def runs(self, first: int) -> tuple[Hashes, Indexes]:
        """Return the hash of each run of RUN_LETTERS that is inside a text, and that text's index from `first`."""
        counts = np.maximum(0, np.diff(self.bounds) - RUN_LETTERS + 1)
        starts = np.arange(counts.sum()) + (self.bounds[:-1] - counts.cumsum() + counts).repeat(counts)
        return self.hashes(starts, RUN_LETTERS), np.arange(first, first + len(counts)).repeat(counts)


class _HashIndex:
    """A multimap from hashes to numbers. A Bloom filter turns most absent hashes away without a binary search."""

    def __init__(self, parts: list[tuple[Hashes, Indexes]]) -> None:
        hashes = np.concatenate([hashes for hashes, _ in parts])
        order = hashes.argsort()
        self._hashes = hashes[order]
        self._numbers = np.concatenate([numbers for _, numbers in parts])[order]
        self._word_bits = max(12, len(order).bit_length())
        self._words = np.zeros(2**self._word_bits, np.uint32)
        np.bitwise_or.at(self._words, *self._probes(self._hashes))

    def _probes(self, hashes: Hashes) -> tuple[Indexes, NDArray[np.uint32]]:
        """Return each hash's word of the filter, and its bits there. Both come from its leading bits."""
        leading = (hashes >> np.uint64(64 - self._word_bits - _PATTERN_BITS)).view(np.intp)
        return leading >> _PATTERN_BITS, _PATTERNS.take(leading & (len(_PATTERNS) - 1))

    def find(self, hashes: Hashes) -> tuple[Indexes, Indexes]:
        """Return a pair for each match: the index into `hashes`, and a number that is stored under that hash."""
        words, patterns = self._probes(hashes)
        candidates = np.flatnonzero(self._words.take(words) & patterns == patterns)
        first = self._hashes.searchsorted(hashes[candidates])
        is_there = self._hashes[np.minimum(first, len(self._hashes) - 1)] == hashes[candidates]
        hits = candidates[is_there]
        first = first[is_there]
        counts = self._hashes.searchsorted(hashes[hits], side="right") - first
        places = np.arange(counts.sum()) + (first - counts.cumsum() + counts).repeat(counts)
        return hits.repeat(counts), self._numbers[places]


class Matches(NamedTuple):
    """The indexes of each text and passage that share a run, and the offset in the text of the first such run."""

    texts: Indexes
    passages: Indexes
    offsets: Indexes


def _spell_in_groups(texts: Sequence[str]) -> Iterator[tuple[int, _Spelling]]:
    """Yield the texts in groups, each with the index of its first text. There is always at least one group."""
    groups = np.cumsum([len(text) + 1 for text in texts]) // _CHARS_AT_ONCE
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(groups)) + 1, len(texts)]):
        yield start, _Spelling(texts[start:stop])


def letter_offsets(text: str) -> Indexes:
    """Return for each of the text's letters the offset of its character."""
    return _alphabet().spell(text)[1]


def run_hashes(texts: Sequence[str]) -> tuple[Hashes, Indexes]:
    """Return the hash of each run of RUN_LETTERS in the texts, in order, and the index of its text."""
    hashes, indexes = zip(*(spelling.runs(first) for first, spelling in _spell_in_groups(texts)), strict=True)
    return np.concatenate(hashes), np.concatenate(indexes)


class PassageFinder:
    """Looks for many passages at once, at a cost that hardly depends on their number."""

    def __init__(self, passages: Sequence[str]) -> None:
        runs, wholes, openings = [], [], []
        for first, spelling in _spell_in_groups(passages):
            runs.append(spelling.runs(first))
            lengths = np.diff(spelling.bounds)
            short = np.flatnonzero((lengths >= MIN_LETTERS) & (lengths < RUN_LETTERS))
            wholes.append((spelling.hashes(spelling.bounds[short], lengths[short]), first + short))
            openings.append((spelling.hashes(spelling.bounds[short], MIN_LETTERS), lengths[short]))
        self._runs = _HashIndex(runs)
        # A short passage is found in two steps: its opening letters tell which lengths to try there.
        self._lengths_by_opening = _HashIndex(openings)
        self._wholes = _HashIndex(wholes)

    def find(self, texts: Sequence[str]) -> Matches:
        parts = []
        for first, spelling in _spell_in_groups(texts):
            run_starts, run_passages = self._runs.find(spelling.all_hashes(RUN_LETTERS))
            is_whole = spelling.fits(run_starts, RUN_LETTERS)
            starts, lengths = self._lengths_by_opening.find(spelling.all_hashes(MIN_LETTERS))
            fits = spelling.fits(starts, lengths)
            hits, short_passages = self._wholes.find(spelling.hashes(starts[fits], lengths[fits]))
            starts = np.concatenate([run_starts[is_whole], starts[fits][hits]])
            passages = np.concatenate([run_passages[is_whole], short_passages])
            owners = spelling.text_of(starts)
            _, firsts = np.unique(owners << 32 | passages, return_index=True)
            offsets = spelling.offsets[starts] - spelling.text_starts[owners]
            parts.append(np.stack([first + owners, passages, offsets])[:, firsts])
        return Matches(*np.hstack(parts))
