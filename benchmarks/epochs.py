"""Whether more epochs over 1 MB of text give a better model, through the installed command.

python benchmarks/epochs.py [en|fr] [--width 64] [--epochs 4 8 16] [--unregularised]
"""

import argparse
import tempfile
from pathlib import Path

from common import LMKILN, last_json, pages, take, write_jsonl, write_recipe

UNREGULARISED = ["model.dropout=0", "train.optimizer={weight_decay: 0.01, embedding_decay: 0}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("language", choices=("en", "fr"), nargs="?", default="en")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--epochs", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--unregularised", action="store_true")
    args = parser.parse_args()
    pieces = pages(f"{args.language}-novels.jsonl.gz")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_jsonl(folder / "test.jsonl", take(pieces, 400_000))
        write_jsonl(folder / "text.jsonl", take(pieces, 1_000_000))
        model = {"width": args.width, "layers": 3, "context": 128}
        sections = {"tokenizer": {"vocab_size": 2048}, "model": model, "train": {"batch_size": 16}}
        write_recipe(folder, {"name": "any", "data": {"sources": [{"name": "text", "files": "text.jsonl"}]}} | sections)
        for epochs in args.epochs:
            name = f"epochs-{epochs}"
            settings = [f"name={name}", f"train.epochs={epochs}", *(UNREGULARISED if args.unregularised else ())]
            run = last_json([LMKILN, "run", "--json", *(f"--set={setting}" for setting in settings)], cwd=folder)
            scores = last_json([LMKILN, "eval", name, "--data", "test.jsonl", "--json"], cwd=folder)["metrics"]
            print(
                f"{epochs:2} epochs: {scores['val/bits_per_byte']:.4f} bits per byte. It ended at step {run['step']} "
                f"of {run['steps']}, and exported step {run['exported']['step']}. {run['exported']['reason']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
