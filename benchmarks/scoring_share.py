"""What the five sets cost a run by default: their parts beside 200 steps of training, and all of them at the end."""

import json
import tempfile
from pathlib import Path

from common import corpus, new_run
from harness import TASKS
from synthetic import launch

if __name__ == "__main__":
    tree = {
        "name": "scored",
        "data": {"sources": [{"name": "novels", "files": str(corpus("en-novels.jsonl.gz"))}], "validation": 0},
        "tokenizer": {"vocab_size": 2048, "sample_bytes": 5_000_000},
        "model": {"width": 96, "layers": 2, "heads": 2, "context": 128},
        "train": {"steps": 410, "batch_size": 16},
        "eval": {"prompts": [], "benchmarks": [str(corpus(f"benchmarks/{name}.jsonl.gz")) for name in TASKS]},
        "compute": {"device": "cpu"},
    }
    with tempfile.TemporaryDirectory() as folder:
        run = new_run(Path(folder), tree)
        launch(run)
        times = {(entry["step"], "train/loss" in entry): entry["time"] for entry, _ in run.metrics.read()}
    first, part, whole = (times[step, False] - times[step, True] for step in (200, 400, 410))
    training = times[400, True] - times[200, False]
    share = part / (part + training) + (first - part + whole) / 3600
    seconds = {"200 steps": training, "the first parts": first, "later parts": part, "all questions": whole}
    print(json.dumps({"seconds": seconds, "share of an hour, from those": share}))
