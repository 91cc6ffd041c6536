import base64
import gzip
import json
import random
import string
from collections import defaultdict

import pytest

from lmkiln.storage.run.documents import Document
from lmkiln.tasks.refresh.noise import find_noise
from support import ROOT, corpus, prose


def documents(texts):
    return [Document(text, 0, 0, line) for line, text in enumerate(texts, 1)]


def noises(seed):
    dice = random.Random(seed)
    words = " ".join(prose(100, seed)).split()
    return {
        "letters": ["".join(dice.choices(string.ascii_lowercase + " ", k=200)) for _ in range(dice.randint(5, 99))],
        "no spaces": ["".join(dice.choices("QXZ#%&0189", k=5000))],
        "ideographs": ["".join(chr(0x4E00 + dice.randrange(3000)) for _ in range(3000))],
        "base64": [base64.encodebytes(dice.randbytes(9000)).decode()],
        "words": [" ".join(dice.sample(words, 50)) for _ in range(100)],
    }


@pytest.mark.parametrize("seed", range(5))
def test_noise_of_any_kind_is_found(seed):
    samples = {name: documents(texts) for name, texts in noises(seed).items()}
    assert find_noise(samples, documents(prose(100))).keys() == samples.keys()


@pytest.mark.parametrize("sentences", [8, 40, 300])
def test_no_language_and_no_code_is_noise(sentences):
    by_language = defaultdict(list, code=(ROOT / "tasks/data/clean.py").read_text().splitlines())
    with gzip.open(corpus("languages.jsonl.gz"), "rt") as file:
        for row in map(json.loads, file):
            by_language[row["language"]].append(row["text"])
    samples = {language: documents(texts[:sentences]) for language, texts in by_language.items()}
    assert (len(samples), find_noise(samples, documents(prose(100)))) == (31, {})


def test_a_model_of_text_without_order_takes_more_of_it():
    assert find_noise({"more": documents(noises(0)["no spaces"])}, documents(noises(1)["no spaces"])) == {}
