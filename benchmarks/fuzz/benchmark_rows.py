"""A benchmark's file, as JSON Lines or CSV, up to the index of its passages."""

import io
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from lmkiln.recipes.source import SourceConfig
from lmkiln.storage.formats import benchmark
from lmkiln.tasks.data.benchmarks import questions
from lmkiln.tasks.data.benchmarks.instructions import own_passages
from lmkiln.tasks.data.benchmarks.letters import PassageFinder
from lmkiln.tasks.data.read.streams import FileSlice

SOURCE = SourceConfig(name="lambada", files=["a"])  # under this name a lone `text` is a shape too
FOLDER = tempfile.TemporaryDirectory()
INSTRUCTION = "Think about the following question, and then pick one of the answers below."
FILES = [
    [{"question": f"{INSTRUCTION} {n} + 1?", "choices": ["1", "2", "3"], "answer": "ABC"[n]} for n in range(3)],
    [{"context": "a\n ", "choices": [" b", 2.5], "answer": 1}, {"context": "", "continuation": "c"}],
    [{"sentence_good": "It is.", "sentence_bad": "It are."}, {"text": "The last word"}],
    [{"question": "Why?", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "B"}],
    [{"goal": "Dry it", "sol1": "sun", "sol2": "rain", "label": 0}],
    [{"activity_label": "Tea", "ctx_a": "[header] Boil [title]", "ctx_b": "he", "endings": ["a", "b"], "label": "1"}],
    [{"sentence": "The _ sank.", "option1": "boat", "option2": "gull", "answer": "1"}],
    [{"turns": [{"a": [INSTRUCTION]}], "subject": "boats"}],
]
SEEDS = ["".join(f"{json.dumps(row)}\n" for row in rows).encode() for rows in FILES]
SEEDS += [b"question,choices,answer\nWhy?,\"['a' 'b']\",a\n", b'context,choices,answer\nSo,"array([1, 2])",TRUE\n']
WORDS = [
    "null",
    "true",
    "NaN",
    "1e999",
    "9" * 400,
    "\\ud800",
    "\\u00a0",
    "\\n",
    "[" * 200,
    "]" * 200,
    "{}",
    '""',
    "ß",
    "海",
]


def run(data):
    file = FileSlice("a", "", "", "jsonl", "", len(data), stream=io.BytesIO(data))
    folder = Path(FOLDER.name)
    questions._make(SOURCE, [file if data.lstrip()[:1] in b"[{" else replace(file, format="csv")], folder)
    stored = benchmark.read_questions(folder / benchmark.FILE)
    assert all(0 <= question.answer < max(1, len(question.options)) for question in stored)
    benchmark.in_sample_order(stored)
    PassageFinder([passage for own in own_passages(stored) for passage in own])
