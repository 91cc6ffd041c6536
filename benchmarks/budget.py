"""Timed runs, sweeps and forecasts, through the installed command: `budget.py WHAT [ARGUMENT...]`.

WHAT is the name of a function below. Each prints JSON.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import LMKILN, corpus, documents, last_json, timed, write_jsonl, write_recipe

from lmkiln import Recipe
from lmkiln.modeling.optim.defaults import muon_lr
from lmkiln.storage.workspace import Workspace

NOVELS = ("en-novels.jsonl.gz", "fr-novels.jsonl.gz", "de-novels.jsonl.gz")
FORECASTS = {  # corpus, vocabulary, width, layers, steps
    "english": ("en-novels.jsonl.gz", 2048, 128, 4, 1500),
    "german": ("de-wikipedia.jsonl.gz", 1024, 64, 3, 1000),
    "french": ("fr-novels.jsonl.gz", 2048, 96, 4, 1000),
    "arabic": ("ar-wikipedia.jsonl.gz", 1024, 80, 2, 800),
    "dialogue": ("de-dialogue.jsonl.gz", 1024, 112, 3, 800),
}

MUON_SIZES = {"narrow": (32, 2, 1200, 8), "middle": (64, 2, 150, 32), "wide": (128, 2, 300, 8)}  # …, steps, batch


def lmkiln(folder, *arguments):
    return last_json([LMKILN, *arguments, "--json"], cwd=folder)


def recipe(files, vocab_size, width, layers, steps, batch_size):
    return {
        "name": "run",
        "data": {"sources": [{"name": "text", "files": str(files)}], "validation": 0.04},
        "tokenizer": {"vocab_size": vocab_size},
        "model": {"width": width, "layers": layers, "context": 128},
        "train": {"steps": steps, "batch_size": batch_size},
        "eval": {"every": steps, "max_tokens": 30_000, "prompts": []},
    }


def on_time(folder, minutes, kill=None):
    """The seconds from the rank's being ready to the run's last evaluation, less what a SIGKILL half way cost."""
    lmkiln(folder, "init", *map(corpus, NOVELS), "--name", "run", "--minutes", minutes)
    run = Workspace(folder / "workspace").run("run")
    process = subprocess.Popen([LMKILN, "run"], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def ready(attempt):
        while not any(rank.layout for rank in run.attempt(attempt).ranks()):
            assert process.poll() is None
            time.sleep(0.1)
        return time.time()

    began = ready(1)
    if kill:
        time.sleep(30 * float(minutes))
        os.kill(run.attempt(1).ranks()[0].pid, signal.SIGKILL)
        resumed = ready(2)
    process.wait()
    entries = [entry for entry, _ in run.metrics.read()]
    seconds = entries[-1]["time"] - began
    if kill:
        step = run.attempt(2).ranks()[0].resumed_from
        seconds -= resumed - max(entry["time"] for entry in entries if entry["step"] <= step)
    return {"steps": run.total_steps, "seconds": seconds, "of the time": seconds / 60 / float(minutes)}


def sizes(folder, minutes="5"):
    """The model that `init` picks beside half and twice its width, one at a time on all cores."""
    lmkiln(folder, "init", *map(corpus, NOVELS), "--name", "run", "--minutes", minutes)
    width = Recipe.load(folder / "recipe.yaml").model.width
    over = f"model.width={width // 2},{width},{2 * width}"
    report = lmkiln(folder, "sweep", "--over", over)
    return {"picked": width, **{own["setting"]["model.width"]: own["bits_per_byte"] for own in report["runs"]}}


def junk(folder):
    """A filter over novels of which a third is junk, and a setting that changes only the rounding."""
    dice = random.Random(0)
    text = "\n\n".join(documents(NOVELS[0])[:150])
    good = [text[start : start + 2000] for start in range(0, len(text), 2000)]
    bad = [" ".join(f"#{dice.getrandbits(28):x}" for _ in range(250))[:2000] for _ in range(len(good) // 2)]
    write_jsonl(folder / "mixed.jsonl", dice.sample(good + bad, len(good + bad)))
    write_recipe(folder, recipe("mixed.jsonl", 1024, 32, 2, 150, 8))
    overs = ("data.sources.text.quality=true,false", "compute.micro_batch_size=4,8")
    reports = [lmkiln(folder, "sweep", "--over", over, "--seeds", "3") for over in overs]
    return [{key: report[key] for key in ("best", "decisive", "ranking")} for report in reports]


def overhead(folder):
    """Eight tiny runs as a sweep, and as eight commands in another workspace."""
    rates = [f"0.0{digit}" for digit in range(1, 9)]
    write_recipe(folder, recipe(corpus("shakespeare.txt"), 512, 32, 2, 20, 8))
    swept, _ = timed([LMKILN, "sweep", "--over", f"train.optimizer.lr={','.join(rates)}", "--json"], cwd=folder)
    alone = [LMKILN, "run", "--workspace", "other", "--json", "--set"]
    apart = sum(timed([*alone, f"name=r{lr}", "--set", f"train.optimizer.lr={lr}"], cwd=folder)[0] for lr in rates)
    return {"sweep seconds": swept, "commands seconds": apart, "ratio": swept / apart}


def forecast(folder, name):
    """The forecasts for a quarter and a tenth of the FLOPs, and then the real run."""
    files, *dimensions = FORECASTS[name]
    write_recipe(folder, recipe(corpus(files), *dimensions, 16))
    reports = {share: lmkiln(folder, "forecast", "--share", share) for share in ("0.25", "0.1")}
    real = lmkiln(folder, "run")["metrics"]["val/bits_per_byte"]
    result = {"real": real}
    for share, report in reports.items():
        predicted = report["bits_per_byte"]
        ladder = [(own["width"], own["tokens"], own["flops"], own["bits_per_byte"]) for own in report["ladder"]]
        result[share] = predicted | {"error": predicted["value"] / real - 1, "share": report["share"], "ladder": ladder}
    return result


def muon_fit(folder, size):
    """Muon's rate, as a multiple of that of a long run, and its weight decay, on the English novels."""
    width, *dimensions = MUON_SIZES[size]
    write_recipe(folder, recipe(corpus(NOVELS[0]), 1024, width, *dimensions))
    rates = ",".join(f"{factor * muon_lr(width):.3f}" for factor in (1, 2, 3))
    overs = [f"train.optimizer.lr={rates}", "train.optimizer.weight_decay=0.01,0.05"]
    report = lmkiln(folder, "sweep", "--over", *overs)
    return [[*own["setting"].values(), own["bits_per_byte"]] for own in report["runs"]]


def muon_check(folder):
    """A size and a language that the fit never saw: the defaults on 90% of the steps, against a long run's on all."""
    write_recipe(folder, recipe(corpus(NOVELS[2]), 1024, 96, 2, 300, 16))
    fixed = json.dumps({"lr": muon_lr(96), "betas": [0.9, 0.95]})
    settings = {"fixed, 300 steps": f"train.optimizer={fixed}", "auto, 270 steps": "train.steps=270"}
    reports = {name: lmkiln(folder, "sweep", "--over", over, "--seeds", "3") for name, over in settings.items()}
    return {name: report["ranking"][0]["by_seed"] for name, report in reports.items()}


if __name__ == "__main__":
    what = {own.__name__: own for own in (on_time, sizes, junk, overhead, forecast, muon_fit, muon_check)}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(what(Path(scratch), *sys.argv[2:])))
