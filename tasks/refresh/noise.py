"""Telling noise from text without a model, so that a new language is not taken for garbage.

Text in any language compresses worse once it is shuffled. Random letters do not, and random words do not once the
words are shuffled. In 30 languages, shuffling the letters of a page costs 3% or more, and shuffling the words of ten
pages 2% or more. For noise, both cost under 1%.
"""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...storage.run.documents import Document
from ..data.clean_output import LINES_PER_MEMBER

_NOISY_SHARE = 0.1  # of a file's stretches; real text has the odd table or encoded blob


class _Test(NamedTuple):
    """One way to shuffle a stretch of text."""

    units: str
    split: Callable[[str], list[str]]
    separator: str
    stretch: int
    """How many units are shuffled together. Of a shorter text, a quarter of that is enough."""
    least_cost: float


_TESTS = (
    _Test("letters", lambda text: list("".join(text.split())), "", 2400, 0.015),
    _Test("words", str.split, " ", 4000, 0.008),
)


def _shuffling_costs(documents: Sequence[Document], test: _Test) -> Iterator[tuple[int, float]]:
    """Yield each stretch's first line, and by what share its compressed size grows when it is shuffled."""
    units: list[str] = []
    lines: list[int] = []
    for document in sorted(documents, key=lambda document: (document.file, document.line)):
        own = test.split(document.text)
        units += own
        lines += [document.line] * len(own)
    for start in range(0, len(units) - test.stretch // 4 + 1, test.stretch):
        stretch = units[start : start + test.stretch]
        shuffled = random.Random(0).sample(stretch, len(stretch))
        size, shuffled_size = (len(zlib.compress(test.separator.join(own).encode())) for own in (stretch, shuffled))
        yield lines[start], shuffled_size / size - 1


def _evidence(documents: Sequence[Document], test: _Test) -> str | None:
    """Say how much of a text has no order by this test, if that is more than a little."""
    costs = list(_shuffling_costs(documents, test))
    noisy_lines = [line for line, cost in costs if cost < test.least_cost]
    if len(noisy_lines) <= _NOISY_SHARE * len(costs):
        return None
    first_line = noisy_lines[0] % LINES_PER_MEMBER
    return (
        f"it is noise: {len(noisy_lines)} of {len(costs)} sampled stretches, the first from line {first_line:,}, "
        f"compress just as well with their {test.units} shuffled"
    )


def find_noise(samples: dict[str, list[Document]], usual: Sequence[Document]) -> dict[str, str]:
    """Return the evidence against each file whose sample is noise, by name.

    A test is left out if the model's `usual` text fails it too, as a genome or a word list would.
    """
    evidence: dict[str, str] = {}
    for test in _TESTS:
        failed = {
            name: why for name, sample in samples.items() if name not in evidence and (why := _evidence(sample, test))
        }
        if failed and not _evidence(usual, test):
            evidence |= failed
    return evidence
