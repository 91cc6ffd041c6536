"""A month of scheduled nights, through the installed command with default settings, against training anew.

    python benchmarks/month.py [en|de] [--kill]

Each night adds 1.5% to the corpus. Two nights bring nothing, two bring garbage beside good text, one file arrives
half written, and in the third week all files so far are moved away. With `--kill`, a second workspace goes through
the same month with each night's command killed once, and must end with the same champion.
"""

import argparse
import gzip
import json
import os
import random
import shutil
import signal
import string
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import LMKILN, disk_bytes, last_json, pages, take, write_jsonl, write_recipe

CASES = {  # the corpus, its first bytes, and the model's width, layers, vocabulary, context and batch size
    "en": ("en-novels.jsonl.gz", 2_000_000, 64, 3, 2048, 128, 16),
    "de": ("de-wikipedia.jsonl.gz", 4_000_000, 128, 4, 4096, 256, 8),
}
NIGHTS = 30
EMPTY_NIGHTS = (4, 19)
GARBAGE_NIGHTS = (8, 24)
HALF_WRITTEN_NIGHT = 12
MOVING_NIGHT = 17
TEST_BYTES = 400_000


def garbage(night, like):
    """Random letters on the first such night, and on the second the words of real text in a random order."""
    dice = random.Random(night)
    if night == GARBAGE_NIGHTS[0]:
        return ["".join(dice.choices(string.ascii_lowercase + "     ", k=len(text))) for text in like]
    words = " ".join(like).split()
    return [" ".join(dice.sample(words, len(text.split()))) for text in like]


class Month:
    """The text of a month, and the recipe that learns it."""

    def __init__(self, corpus, size, width, layers, vocab_size, context, batch_size):
        pieces = pages(corpus)
        self.test = take(pieces, TEST_BYTES)
        self.first = take(pieces, size)
        nights = (night for night in range(1, NIGHTS + 1) if night not in EMPTY_NIGHTS)
        self.added = {night: take(pieces, 0.015 * size) for night in nights}
        self.recipe = {
            "name": "news",
            "data": {"sources": [{"name": "news", "files": "inbox"}]},
            "tokenizer": {"vocab_size": vocab_size},
            "model": {"width": width, "layers": layers, "context": context},
            "train": {"batch_size": batch_size},
        }

    def begin(self, folder, *, with_all_nights=False):
        write_recipe(folder, self.recipe)
        write_jsonl(folder / "inbox/00.jsonl", self.first)
        write_jsonl(folder / "test.jsonl", self.test)
        for night, texts in self.added.items() if with_all_nights else ():
            write_jsonl(folder / f"inbox/{night:02}.jsonl", texts)

    def deliver(self, folder, night):
        """Make the inbox what it is on this night."""
        inbox = folder / "inbox"
        if night == MOVING_NIGHT:
            inbox.rename(folder / "done")
            inbox.mkdir()
        if night in (HALF_WRITTEN_NIGHT, HALF_WRITTEN_NIGHT + 1):
            lines = "".join(json.dumps({"text": text}) + "\n" for text in self.added[HALF_WRITTEN_NIGHT])
            whole = gzip.compress(lines.encode(), mtime=0)
            size = len(whole) // 2 if night == HALF_WRITTEN_NIGHT else len(whole)
            (inbox / f"{HALF_WRITTEN_NIGHT}.jsonl.gz").write_bytes(whole[:size])
        if night in self.added and night != HALF_WRITTEN_NIGHT:
            write_jsonl(inbox / f"{night:02}.jsonl", self.added[night])
        if night in GARBAGE_NIGHTS:
            write_jsonl(inbox / f"{night:02}-garbage.jsonl", garbage(night, self.added[night]))


def lmkiln(folder, *arguments):
    return last_json([LMKILN, *arguments, "--json"], cwd=folder)


def bits_per_byte(folder, run):
    return lmkiln(folder, "eval", run, "--data", "test.jsonl")["metrics"]["val/bits_per_byte"]


def other_bytes(workspace):
    """The size of the runs and the cache, less the exports and the checkpoints."""
    models = [*workspace.glob("runs/*/export"), *workspace.glob("runs/*/checkpoints")]
    return disk_bytes(workspace / "runs", workspace / "cache") - disk_bytes(*models)


def kill_once(folder, seconds):
    """Start a refresh, and after so many seconds kill it with all that it has started."""
    process = subprocess.Popen([LMKILN, "refresh"], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    was_running = process.poll() is None
    with suppress(psutil.NoSuchProcess):
        for own in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(ProcessLookupError):
                os.kill(own.pid, signal.SIGKILL)
    process.wait()
    return was_running


def live_through(month, folder, kill_within=None):
    """Run the first night and all others. Return their results."""
    month.begin(folder)
    dice = random.Random(0)
    results = []
    for night in range(NIGHTS + 1):
        if night:
            month.deliver(folder, night)
        was_killed = kill_within and kill_once(folder, dice.uniform(0.1, 0.9) * kill_within[night])
        began = time.perf_counter()
        result = lmkiln(folder, "refresh") | {"seconds": time.perf_counter() - began, "killed": was_killed}
        outcome = result["refresh"]
        print(
            f"night {night:2}: {result['seconds']:4.1f} s  {result['name']} {outcome['outcome']}: {outcome['reason']}",
            flush=True,
        )
        results.append(result | {"other bytes": other_bytes(folder / "workspace")})
    return results


def report(month, folder, anew_folder, results):
    month.begin(anew_folder, with_all_nights=True)
    anew = lmkiln(anew_folder, "run")
    anew_score = bits_per_byte(anew_folder, "news")
    runs = sorted(lmkiln(folder, "status")["runs"], key=lambda run: run["attempts"][0]["started_at"])
    champions = {run["name"]: bits_per_byte(folder, run["name"]) for run in runs if not run["declined"]}
    first, *_, last = champions.values()
    promotions = [result["refresh"] for result in results if result["refresh"]["outcome"] == "promoted"]

    def growth(until):
        new_bytes = sum(len("".join(texts).encode()) for night, texts in month.added.items() if night <= until)
        return round((results[until]["other bytes"] - results[0]["other bytes"]) / new_bytes, 2)

    return {
        "champions' bits per byte": {name: round(score, 4) for name, score in champions.items()},
        "trained anew": round(anew_score, 4),
        "share of the gain": round((first - last) / (first - anew_score), 3),
        "share of the training FLOPs": round(sum(run["step"] for run in runs[1:]) / anew["step"], 3),
        "declined runs": sum(run["declined"] for run in runs),
        "garbage learnt": [name for outcome in promotions for name in outcome["new_files"] if "garbage" in name],
        "runs with checkpoints": [run["name"] for run in runs if run["checkpoints"]],
        "other growth, in times the new text": {"before the move": growth(MOVING_NIGHT - 1), "in all": growth(NIGHTS)},
    }


def champion_weights(folder):
    return (Path(lmkiln(folder, "status", "news@champion")["export"]) / "model.safetensors").read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES, nargs="?", default="en")
    parser.add_argument("--kill", action="store_true")
    args = parser.parse_args()
    month = Month(*CASES[args.case])
    root = Path(tempfile.mkdtemp(prefix="month-"))
    results = live_through(month, root / "month")
    summary = report(month, root / "month", root / "anew", results)
    if args.kill:
        killed = live_through(month, root / "killed", [result["seconds"] for result in results])
        summary["nights killed"] = sum(result["killed"] for result in killed)
        summary["same champion"] = champion_weights(root / "killed") == champion_weights(root / "month")
    print(json.dumps(summary, indent=1))
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
