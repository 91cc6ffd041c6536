"""The default recipe on half the tokens, against a Llama-style model under AdamW: `quality.py [SIZE...]`."""

import sys
import tempfile
from pathlib import Path

from common import corpus, new_run
from synthetic import launch

STEPS = 600
# Each size, with the learning rates that the baseline may choose from.
SIZES = {
    "small": ({"width": 64, "layers": 2, "heads": 2}, (2e-3, 4e-3, 8e-3, 16e-3)),
    "medium": ({"width": 128, "layers": 4}, (1e-3, 2e-3, 4e-3, 8e-3)),
}


def measure(folder, name, model, train):
    tree = {
        "name": name,
        "data": {"sources": [{"name": "novels", "files": str(corpus("en-novels.jsonl.gz"))}]},
        "tokenizer": {"vocab_size": 2048},
        "model": model | {"context": 128},
        "train": train | {"batch_size": 16},
        "eval": {"every": STEPS, "max_tokens": 100_000, "prompts": []},
        "compute": {"threads": 1},
    }
    *steps, last = launch(new_run(folder, tree))
    seconds = steps[-1]["time"] - steps[0]["time"]
    print(
        f"{name}: {last['val/bits_per_byte']:.3f} bits per byte after {last['step']} steps, {seconds:.0f} s", flush=True
    )


def main(folder, sizes):
    for size in sizes or SIZES:
        model, rates = SIZES[size]
        measure(folder, f"{size}, default", model, {"steps": STEPS // 2})
        for lr in rates:
            adamw = {"optimizer": {"kind": "adamw", "lr": lr}, "schedule": {"kind": "cosine", "floor": 0.1}}
            measure(folder, f"{size}, AdamW at {lr}", model | {"qk_norm": False}, {"steps": STEPS, **adamw})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
