"""Scheduled nights on a real Prefect server: new examples are promoted, wrong ones declined, and `promote` goes back.

    python benchmarks/scheduled.py chat|translator

`chat` tunes adapters over SmolLM2-135M-Instruct, and `translator` trains on a part of Multi30k. It needs PostgreSQL.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

from common import LMKILN, corpus, disk_bytes, last_json, write_recipe
from mlflow import MlflowClient

from support import stack, wait_for, write_jsonl


def chat():
    """Return the recipe's sections, the examples, the column of the answers, and each night's number of examples."""
    rows = [json.loads(line) for line in corpus("instructions.jsonl").read_text().splitlines()]
    model = {"kind": "pretrained", "path": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {}}
    return {"task": "sft", "model": model}, {}, rows, "output", (400, 300, 100, 150)


def translator():
    sides = (corpus(f"multi30k/train.{language}").read_text().splitlines() for language in ("en", "de"))
    rows = [{"en": english, "de": german} for english, german in zip(*sides, strict=True)]
    sections = {"task": "translation", "train": {"epochs": 6}}
    return sections, {"source": "en", "target": "de"}, rows, "de", (3000, 1500, 600, 1000)


def main():
    sections, columns, rows, answer, sizes = {"chat": chat, "translator": translator}[sys.argv[1]]()
    random.Random(0).shuffle(rows)
    first, second, spoilt, last = ([rows.pop() for _ in range(size)] for size in sizes)
    wrong = [row | {answer: other[answer]} for row, other in zip(spoilt, spoilt[1:] + spoilt[:1], strict=True)]
    with tempfile.TemporaryDirectory() as scratch, stack.stack(Path(scratch)) as servers:
        os.environ.update(servers.environment)
        folder = Path(scratch, "project")
        source = {"name": "s", "files": "inbox", **columns}
        write_recipe(folder, {"name": "model", "data": {"sources": [source]}} | sections)

        def lmkiln(*arguments):
            return last_json([LMKILN, *arguments, "--json"], cwd=folder)

        def last_refresh():
            return lmkiln("status")["refreshes"].get("model")

        def night(name, examples):
            write_jsonl(folder / f"inbox/{name}.jsonl", examples)
            known = {run["id"] for run in servers.runs(deployment) if run["end_time"]}
            servers.make_schedule_due(deployment)
            wait_for(lambda: {run["id"] for run in servers.runs(deployment) if run["end_time"]} - known, 3600, every=2)
            report(f"{name}: {last_refresh()['summary']}")

        def report(what):
            alias = MlflowClient().get_model_version_by_alias("model", "champion")
            champion = lmkiln("status", "model@champion")
            size = disk_bytes(folder / "workspace")
            metrics = champion["exported"]["metrics"]
            scores = ", ".join(f"{name} {metrics[name]:.3f}" for name in ("val/loss", "test/bleu") if name in metrics)
            print(f"{what}\n  champion: {champion['name']} ({scores}); in the registry: {alias.tags['lmkiln.run']}")
            print(f"  the workspace takes {size / 1e6:.1f} MB", flush=True)

        write_jsonl(folder / "inbox/first.jsonl", first)
        deployment = lmkiln("deploy", "--pool", "gpu", "--cron", "0 2 29 2 *")["deployments"]["refresh"]
        with stack.running_worker(Path(scratch, "worker.log"), "gpu", env={}):
            night("first", first)
            night("second", second)
            night("wrong", wrong)
            report(f"promote model: {lmkiln('promote', 'model')}")
            night("last", last)
        print(json.dumps({run["name"]: run["message"] or run["state"] for run in lmkiln("status")["runs"]}, indent=1))


if __name__ == "__main__":
    main()
