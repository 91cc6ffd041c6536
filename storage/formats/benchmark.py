"""A benchmark's questions as they are stored, and a run's record of them."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from ...errors import InputError
from ...recipes.fields import JsonDict

FILE = "questions.jsonl"


class Question(NamedTuple):
    """A question as text, for any tokenizer."""

    line: int
    options: list[tuple[str, str]]
    """For each choice, a context and the continuation to score after it. A lone option must be decoded."""
    answer: int
    """The index of the right option."""
    passages: list[str]
    """The question's own words, without the prompt's, to look for in the training text."""

    @property
    def as_shot(self) -> str:
        """The question with its right answer. Copies share this text, whatever their other choices and their order."""
        return "".join(self.options[self.answer])


class OverlapExample(BaseModel):
    """A training document that shares a passage with the question on line `question_line`."""

    source: str
    file: str
    line: int
    text: str
    question_line: int


class BenchmarkOverlap(BaseModel):
    """How many of a benchmark's questions are in the training text, and in how many documents or chunks."""

    questions: int = 0
    documents: int = 0
    examples: list[OverlapExample] = []


class PackedBenchmark(BaseModel):
    """A benchmark that a run scores or decontaminates. `folder` is the key of its questions in the cache."""

    folder: str
    config: JsonDict
    """Its entry in the recipe."""
    questions: int
    too_short: int
    """How many of them are too short to be looked for in the training text."""
    decontaminated: bool = False
    overlap: BenchmarkOverlap | None = None
    """None if it is decontaminated, or if the cleaned text was no longer there to search."""

    @property
    def identity(self) -> tuple[str, int, int]:
        """What two records share if their scores are comparable: the questions' cache key, the shots and the seed."""
        return self.folder.rpartition("-")[2], self.config["shots"], self.config["seed"]


def write_questions(folder: Path, questions: Iterable[Question]) -> None:
    with (folder / FILE).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(question, ensure_ascii=False) + "\n" for question in questions)


def read_questions(path: Path) -> list[Question]:
    with path.open("rb") as file:
        rows = map(json.loads, file)
        return [Question(line, list(map(tuple, options)), *rest) for line, options, *rest in rows]


def most_shots(questions: list[Question]) -> int:
    """Return how many shots each question can have, if none is a copy of it or of another shot."""
    return len({question.as_shot for question in questions}) - 1


def require_enough_questions(name: str, questions: list[Question], shots: int) -> None:
    """Raise an InputError if the benchmark has too few distinct questions to give each one so many shots."""
    if shots and shots > (most := most_shots(questions)):
        raise InputError(f"{name} has {most + 1:,} distinct question(s), too few for {shots} shots")


def in_sample_order(questions: list[Question]) -> list[int]:
    """Return the questions' indexes by a hash of their text, so that any first part is a fair and fixed sample."""
    hashes = [hashlib.blake2b(json.dumps(question.options).encode(), digest_size=8).digest() for question in questions]
    return sorted(range(len(questions)), key=hashes.__getitem__)
