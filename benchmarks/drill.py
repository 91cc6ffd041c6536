"""Thirty seeded faults against one run, through the installed command: `drill.py [fixed|elastic] [SEED]`."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from common import LMKILN, corpus, write_recipe
from safetensors.numpy import load_file

from lmkiln.flows.server import processes
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs import status
from lmkiln.tasks.tracking import mlflow_store

FAULTS = 30
STEPS = 1500
# Each rank runs this first. It lets a signal stand in for a failing GPU, and for a failing file server in a save.
SITECUSTOMIZE = """
import errno, os, signal, sys

def ecc_error(*_):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

def stale_handle(*_):
    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

if "lmkiln.modeling.rank" in sys.orig_argv:
    signal.signal(signal.SIGUSR2, ecc_error)
    signal.signal(signal.SIGRTMIN, lambda *_: setattr(os, "fsync", stale_handle))
"""
MACHINE_FAULTS = {"ECC error": signal.SIGUSR2, "stale handle": signal.SIGRTMIN, "truncated shard": None}


def recipe(mode):
    return {
        "name": "drill",
        "data": {"sources": [{"name": "plays", "files": str(corpus("shakespeare.txt"))}]},
        "tokenizer": {"kind": "char"},
        # Dropout is drawn by rank, so it is on only where the layout stays.
        "model": {"width": 64, "layers": 2, "heads": 2, "context": 64, "dropout": 0.1 * (mode == "fixed")},
        # A gentle rate: at a high one, training itself blows rounding differences up.
        "train": {"steps": STEPS, "batch_size": 8, "optimizer": {"kind": "adamw", "lr": 3e-4}},
        "eval": {"every": 50, "max_tokens": 2000, "prompts": []},
        "checkpoint": {"every": 5},
        "tracking": {"log_every": 1},
        "compute": {"device": "cpu", "threads": 1, "micro_batch_size": 2, "max_retries": 10},
    }


def start(folder, devices, strategy="ddp"):
    settings = ["--set", f"compute.devices={devices}", "--set", f"compute.strategy={strategy}"]
    with (folder / "log").open("ab") as log:
        env = os.environ | {"PYTHONPATH": str(folder.parent / "site")}
        process = subprocess.Popen([LMKILN, "run", *settings], cwd=folder, env=env, stdout=log, stderr=log)
    process.log = folder / "log"
    return process


def wait_for(condition, process):
    while not (found := condition()):
        if process.poll() is not None:
            sys.exit(f"the command ended early, with {process.returncode}:\n{process.log.read_text()[-2000:]}")
        time.sleep(0.001)
    return found


def strike(run, process, number, dice):
    """Hit attempt `number` once it is training. Returns what was done."""
    attempt = run.attempt(number)
    victim, sign, in_save = (
        dice.choice(["rank", "agent", "flow"]),
        dice.choice([signal.SIGTERM, signal.SIGKILL]),
        dice.random() < 0.4,
    )
    wait_for(lambda: time.sleep(0.1) or any(r.layout and r.step > r.resumed_from for r in attempt.ranks()), process)
    pid = {"rank": dice.choice(attempt.ranks()).pid, "agent": attempt.read().agent, "flow": process.pid}[victim]
    time.sleep(dice.uniform(0.05, 0.3))
    if number % 3 == 0:
        name, sign = list(MACHINE_FAULTS.items())[number // 3 % len(MACHINE_FAULTS)]
        if sign:
            os.kill(dice.choice(attempt.ranks()).pid, sign)
        else:
            os.truncate(run.store.path(run.dataset().shards()[0].path), 0)
        return (name,)
    if in_save:
        wait_for(lambda: list(run.checkpoints.folder.glob(f".partial-*-{number}")), process)
    os.kill(pid, sign)
    return victim, sign.name, "in a save" if in_save else ""


def losses(run):
    return [(entry["step"], entry["train/loss"]) for entry, _ in run.metrics.read() if "train/loss" in entry]


def main(folder, mode, seed):
    dice = random.Random(seed)
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(SITECUSTOMIZE)
    runs = {}
    for name in ("unbroken", "drilled"):
        write_recipe(folder / name, recipe(mode))
        runs[name] = Workspace(folder / name / "workspace").run("drill")
    if start(folder / "unbroken", 2 if mode == "fixed" else 1).wait():
        sys.exit((folder / "unbroken/log").read_text())

    def restart():
        return start(
            folder / "drilled", *((2,) if mode == "fixed" else (dice.choice([1, 2, 3]), dice.choice(["ddp", "fsdp"])))
        )

    run, process, faults = runs["drilled"], restart(), Counter()
    for number in range(1, FAULTS + 1):
        fault = strike(run, process, number, dice)
        faults[" ".join(fault).strip()] += 1
        print(f"attempt {number}, from step {run.attempt(number).read().from_step}:", *fault, file=sys.stderr)
        if fault[0] == "flow":
            process.wait()
            process = restart()
    exit_status = process.wait()

    result, expected = status.describe(run).model_dump(), dict(losses(runs["unbroken"]))
    ours, theirs = (load_file(own.fetch_export() / "model.safetensors") for own in runs.values())
    history = mlflow_store.connect(Workspace(run.store.root)).get_metric_history(result["mlflow_run_id"], "train/loss")
    left = []
    for other in psutil.process_iter():
        with suppress(psutil.Error):
            if other.cwd().startswith(str(folder / "drilled")):
                left.append(other.pid)
    figures = {
        "faults": dict(sorted(faults.items())),
        "attempts": Counter(attempt["ended"] for attempt in result["attempts"]),
        "ranks": Counter(attempt["layout"]["ranks"] for attempt in result["attempts"]),
        "steps lost": sum(attempt["steps_lost"] for attempt in result["attempts"]),
        "weights equal bit for bit": all(ours[name].tobytes() == theirs[name].tobytes() for name in theirs),
        "largest difference in loss": max(abs(loss - expected[step]) for step, loss in losses(run)),
        "one MLflow value a step": sorted(metric.step for metric in history) == list(range(1, STEPS + 1)),
        "processes left": left,
    }
    print(json.dumps(figures, indent=1))
    same = figures["weights equal bit for bit"] if mode == "fixed" else figures["largest difference in loss"] < 1e-4
    sys.exit(not (same and figures["one MLflow value a step"] and not left and exit_status == 0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        port = processes.claim_port(processes.LOOPBACK, None)
        with processes.prefect_server(Workspace(scratch), processes.LOOPBACK, port, ui=False) as server:
            os.environ["PREFECT_API_URL"] = f"{server.url}/api"
            main(Path(scratch), (sys.argv[1:] or ["fixed"])[0], int((sys.argv[2:] or [0])[0]))
