"""Learning rates for fine-tuning bases of several sizes: `base_rates.py BASE` prints JSON.

BASE is a Hub name, or `WIDTHxLAYERS` for a model that is first trained on the English novels.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from common import corpus, new_run

from support import journal
from support.training import train
from support.ways_out import finish

STEPS = 40
QUIET = {"eval": {"every": 9999, "max_tokens": 8000}, "checkpoint": {"every": 9999}}


def source(name):
    return {"sources": [{"name": "text", "files": str(corpus(name))}]}


def measure(folder, base):
    if shape := re.fullmatch(r"(\d+)x(\d+)", base):
        tree = {"name": base, "data": source("en-novels.jsonl.gz"), "tokenizer": {"vocab_size": 2048}}
        tree |= {"model": {"width": int(shape[1]), "layers": int(shape[2])}, "train": {"steps": 500, "batch_size": 8}}
        finish(new_run(folder, tree | QUIET))
    result = {}
    for method, lora, large_lr in (("in full", None, 2e-5), ("LoRA", {}, 2e-4)):
        for lr in (large_lr, "auto"):
            tree = {
                "name": f"{method} {lr}",
                "task": "sft",
                "data": source("instructions.jsonl") | {"validation": 0.15},
            }
            tree["model"] = {"kind": "pretrained", "path": base, "lora": lora, "context": 256}
            tree["train"] = {"steps": STEPS, "batch_size": 8, "optimizer": {"lr": lr}}
            run = new_run(folder, tree | QUIET)
            train(run)
            scores = journal(run, "val/bits_per_byte")
            result[run.name] = {"lr": run.recipe().train.optimizer.lr, "before": scores[0], "after": scores[STEPS]}
    return result


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(Path(scratch), sys.argv[1])))
