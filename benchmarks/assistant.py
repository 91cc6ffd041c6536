"""Stages and DPO, through the installed command: `assistant.py WHAT`. WHAT is a function below, and prints JSON."""

import gzip
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import LMKILN, corpus, last_json, timed, write_recipe

from lmkiln.storage.workspace import Workspace

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_FILES = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


def source(name):
    return {"sources": [{"name": name.partition(".")[0], "files": str(corpus(name))}]}


def three_stages():
    return {
        "name": "helper",
        "data": source("en-novels.jsonl.gz"),
        "tokenizer": {"vocab_size": 2048},
        "model": {"width": 64, "layers": 3, "context": 128},
        "train": {"steps": 600, "batch_size": 16},
        "eval": {"every": 300, "max_tokens": 30_000},
        "checkpoint": {"every": 10},
        "then": [
            {"name": "chat", "task": "sft", "data": source("instructions.jsonl"), "train": {"epochs": 6}},
            {"name": "polite", "task": "dpo", "data": source("preferences.jsonl.gz"), "train": {"sft_weight": 1}},
        ],
    }


def weights_hash(result):
    return json.loads(Path(result["export"], "manifest.json").read_text())["files"]["model.safetensors"]["sha256"]


def stages(folder):
    """From the English novels through instructions to preferences, and then a conversation."""
    write_recipe(folder, three_stages())
    seconds, result = timed([LMKILN, "run", "--json"], cwd=folder)
    questions = "What is the capital of France?\nName a synonym for 'happy'.\n"
    chat = subprocess.run(
        [LMKILN, "chat", "helper.polite"], cwd=folder, input=questions, capture_output=True, text=True
    )
    accuracy = result["metrics"]["val/preference_accuracy"]
    replies = {"replies": chat.stdout, "notes": chat.stderr}
    return {"seconds": seconds, "preference accuracy": accuracy, "weights": weights_hash(result), **replies}


def killed(folder):
    """The same, with SIGKILL for the command and its rank in each stage. It must end with the same `weights`."""
    write_recipe(folder, three_stages())
    for name in ("helper", "helper.chat", "helper.polite"):
        attempt = Workspace(folder / "workspace").run(name).attempt(1)
        process = subprocess.Popen([LMKILN, "run"], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while not any(rank.step > 15 for rank in attempt.ranks()):
            assert process.poll() is None
            time.sleep(0.1)
        for pid in (attempt.ranks()[0].pid, process.pid):
            os.kill(pid, signal.SIGKILL)
        process.wait()
    result = last_json([LMKILN, "run", "--json"], cwd=folder)
    attempts = [[own["ended"] for own in run["attempts"]] for run in (*result["earlier"], result)]
    return {"attempts": attempts, "weights": weights_hash(result)}


def write_pairs(path, rows):
    """In TRL's conversational shape, which both sides read."""
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            prompt = [{"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()}]
            replies = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
            print(json.dumps({"prompt": prompt, **replies}), file=file)


def dpo(folder, pairs="96", held_out="48"):
    """Three epochs of LoRA on SmolLM2, as whole commands, with lmkiln and then with TRL."""
    from huggingface_hub import hf_hub_download

    rows = map(json.loads, gzip.decompress(corpus("preferences.jsonl.gz").read_bytes()).splitlines())
    rows = [row for row in rows if row["chosen"].strip() != row["rejected"].strip()]
    random.Random(0).shuffle(rows)
    write_pairs(folder / "train.jsonl", rows[: int(pairs)])
    write_pairs(folder / "validation.jsonl", rows[-int(held_out) :])
    cached = [hf_hub_download(BASE, name) for name in BASE_FILES]  # now, so that neither side waits for it
    base = str(Path(cached[0]).parent)
    sources = [{"name": split, "files": f"{split}.jsonl", "split": split} for split in ("train", "validation")]
    recipe = {
        "name": "polite",
        "task": "dpo",
        "data": {"sources": sources},
        "model": {"kind": "pretrained", "path": base, "context": 256, "lora": {}},
        "train": {"epochs": 3, "batch_size": 8, "optimizer": {"lr": 1e-4}},
        "eval": {"prompts": []},
    }
    write_recipe(folder, recipe)
    ours, result = timed([LMKILN, "run", "--json"], cwd=folder)
    theirs, peer = timed([sys.executable, Path(__file__).with_name("assistant_peer.py"), base], cwd=folder)
    own = {"seconds": ours, "steps": result["steps"], "accuracy": result["metrics"]["val/preference_accuracy"]}
    return {"lmkiln": own, "TRL": {"seconds": theirs, **peer}, "times": theirs / ours}


if __name__ == "__main__":
    what = {own.__name__: own for own in (stages, killed, dpo)}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(what(Path(scratch), *sys.argv[2:])))
