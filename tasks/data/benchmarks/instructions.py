"""Leaving out of the search what many of a benchmark's questions share, such as an instruction before each.

A document that has only those words gives no question away.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ....storage.formats.benchmark import Question
from .letters import RUN_LETTERS, Hashes, Indexes, count_letters, letter_offsets, run_hashes

MANY_QUESTIONS = 10
FEWEST_QUESTIONS = 3
MAX_INSTRUCTION_LETTERS = 500
"""A longer text that questions share is what they ask about, and so is searched for."""


def _questions_by_run(hashes: Hashes, owners: Indexes, many: int) -> Indexes:
    """Return for each run how many questions have it, or 0 if those are fewer than `many`."""
    ordered = np.sort(hashes)
    frequent = np.unique(ordered[many - 1 :][ordered[many - 1 :] == ordered[: max(0, len(ordered) - many + 1)]])
    counts = np.zeros(len(hashes), np.intp)
    if len(frequent):
        numbers = np.minimum(frequent.searchsorted(hashes), len(frequent) - 1)
        hits = np.flatnonzero(frequent[numbers] == hashes)
        pairs = np.unique(numbers[hits] << 32 | owners[hits])  # a question that repeats itself counts once
        counts[hits] = np.bincount(pairs >> 32)[numbers[hits]]
    return np.where(counts >= many, counts, 0)


def _stretches(values: NDArray[np.generic]) -> tuple[Indexes, Indexes]:
    """Return the start and the length of each stretch of equal values."""
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    return starts, np.diff(starts, append=len(values))


def _own_parts(passage: str, counts: Indexes, stem_letters: int) -> list[str]:
    """Return the parts of a passage whose runs have the fewest letters of an instruction, and those of its stem.

    `counts` has, for each of its runs, the number of questions that share it.
    """
    _, lengths = _stretches(counts)
    is_instruction = (counts > 0) & (lengths.repeat(lengths) + RUN_LETTERS <= MAX_INSTRUCTION_LETTERS)
    if not is_instruction.any():
        return [passage]
    window = np.ones(RUN_LETTERS, np.intp)
    is_shared_letter = np.convolve(is_instruction, window) > 0
    shared_letters = np.convolve(is_shared_letter, window, "valid")
    ranks = shared_letters + counts * is_instruction  # where all runs are shared, the rarest are the best
    is_best = ranks == ranks.min()
    stem_ranks = ranks[: max(0, stem_letters - RUN_LETTERS + 1)]
    if len(stem_ranks) and stem_ranks.min() < RUN_LETTERS:  # the question is found without its answer too
        is_best[: len(stem_ranks)] |= stem_ranks == stem_ranks.min()
    offsets = letter_offsets(passage)
    return [
        passage[offsets[start] : offsets[start + length + RUN_LETTERS - 2] + 1]
        for start, length in zip(*_stretches(is_best), strict=True)
        if is_best[start]
    ]


def _stem_letters(question: Question, passage: str) -> int:
    """Return the number of a passage's letters that come before its answer."""
    answer = question.options[question.answer][1] if question.options else ""
    return count_letters(passage.removesuffix(answer))


def own_passages(questions: Sequence[Question]) -> list[list[str]]:
    """Return each question's passages, without what many questions share. Copies of a question count as one."""
    distinct = {tuple(question.passages): question for question in questions}
    many = min(MANY_QUESTIONS, max(FEWEST_QUESTIONS, len(distinct) // 2))
    occurrences = Counter(passage for passages in distinct for passage in set(passages))
    passages = [
        (number, passage)
        for number, own in enumerate(distinct)
        for passage in own
        if occurrences[passage] < many or count_letters(passage) > MAX_INSTRUCTION_LETTERS
    ]
    hashes, indexes = run_hashes([passage for _, passage in passages])
    counts = _questions_by_run(hashes, np.array([number for number, _ in passages], np.intp)[indexes], many)
    bounds = indexes.searchsorted(np.arange(len(passages) + 1))
    has_shared_runs = set(np.unique(indexes[counts > 0]).tolist())

    originals = list(distinct.values())
    kept: list[list[str]] = [[] for _ in originals]
    for index, (number, passage) in enumerate(passages):
        if index in has_shared_runs:
            own_counts = counts[bounds[index] : bounds[index + 1]]
            kept[number] += _own_parts(passage, own_counts, _stem_letters(originals[number], passage))
        else:
            kept[number].append(passage)
    by_passages = dict(zip(distinct, kept, strict=True))
    return [by_passages[tuple(question.passages)] for question in questions]
