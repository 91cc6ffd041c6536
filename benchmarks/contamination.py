"""What `data.decontaminate` finds of questions planted in the novels, what else it drops, and its speed.

The documents are stretches of the English novels of about 4,000 characters. All five sets are looked for, whole.
"""

import gzip
import json
import random
import re
import tempfile
import textwrap
import time
from pathlib import Path

from common import corpus, documents, write_jsonl, write_recipe

from lmkiln import Recipe
from lmkiln.storage.formats import shards
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.data.workers import Workers

PLANTED = 200
QUESTION_AND_ANSWER = {
    "arc_easy": lambda row: (row["question"], row["choices"][row["answer"]]),
    "piqa": lambda row: (row["question"], row["choices"][row["answer"]]),
    "hellaswag": lambda row: (row["ctx"], row["endings"][int(row["label"])]),
    "lambada": lambda row: (row["context"], row["continuation"]),
    "blimp": lambda row: (row["sentence_good"], ""),
}


class TimedWorkers(Workers):
    seconds = 0.0

    def build(self, outputs):
        began = time.process_time()
        super().build(outputs)
        if outputs[0].job.stage == "overlap":
            self.seconds += time.process_time() - began


def disguised(text, dice):
    text = dice.choice([str.upper, str.lower, str.title])(text)
    text = re.sub(r"[,.?!:;]", lambda _: dice.choice(["", " ,", "…"]), text).replace("'", "’")
    return textwrap.fill(text, dice.randint(20, 70))


def main():
    dice = random.Random(0)
    texts = [part for text in documents("en-novels.jsonl.gz") for part in re.findall(r".{3000,5000}?\n", text, re.S)]
    lines = iter(dice.sample(range(len(texts)), 2 * len(QUESTION_AND_ANSWER) * PLANTED))
    planted = {}
    paths = {name: corpus(f"benchmarks/{name}.jsonl.gz") for name in QUESTION_AND_ANSWER}
    for name, parts_of in QUESTION_AND_ANSWER.items():
        with gzip.open(paths[name], "rt", encoding="utf-8") as file:
            rows = dice.sample(list(map(json.loads, file)), PLANTED)
        for kind, parts in (("with the answer", 2), ("alone", 1)):
            planted[f"{name}, {kind}"] = own = [next(lines) for _ in rows]
            for line, row in zip(own, rows, strict=True):
                at = texts[line].index(" ", 1000)
                texts[line] = f"{texts[line][:at]} {disguised(' '.join(parts_of(row)[:parts]), dice)}{texts[line][at:]}"

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_jsonl(folder / "novels.jsonl", texts)
        data = {"sources": [{"name": "novels", "files": "novels.jsonl"}], "validation": 0, "dedup": "none"}
        data["decontaminate"] = list(map(str, paths.values()))
        recipe = Recipe.load(write_recipe(folder, {"name": "novels", "data": data, "tokenizer": {"kind": "char"}}))
        workspace = Workspace(folder / "workspace")
        workers = TimedWorkers()
        source = prepare(recipe, workspace, workers).dataset.sources["novels"]
        tables = shards.read_each([shard.path for shard in source.train.shards], workspace.store)
        dropped = set(range(len(texts))) - {line - 1 for table in tables for line in table["line"].to_pylist()}
    clean = set(range(len(texts))).difference(*planted.values())
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    result = {
        f"found of {PLANTED}": {kind: len(dropped.intersection(own)) for kind, own in planted.items()},
        "clean documents: dropped, of": [len(dropped & clean), len(clean)],
        "MB": megabytes,
        "MB a CPU second, with building the index": megabytes / workers.seconds,
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
