"""`lmkiln eval` beside lm-evaluation-harness, on the same model and files: `harness.py MODEL [QUESTIONS] [BATCH...]`.

MODEL is an export or a Hub name. Each set gives so many questions, evenly spread. Both are timed as whole commands.
"""

import gzip
import json
import math
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

from common import LMKILN, ROOT, corpus, peer_python, timed

from lmkiln.storage.formats.interface import max_positions

ASKED = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "answer"}
TASKS = {  # what differs from the harness's own task of that name, whose files have the Hub's columns
    "lambada": {
        "include": "lambada/lambada_openai.yaml",
        "doc_to_text": "{{context}}",
        "doc_to_target": "{{' ' + continuation}}",
    },
    "arc_easy": {"include": "arc/arc_easy.yaml", **ASKED},
    "piqa": {"include": "piqa/piqa.yaml", **ASKED},
    "hellaswag": {"include": "hellaswag/hellaswag.yaml"},
    "blimp": {"include": "blimp/_template_yaml"},
}


def harness():
    """Return its Python and its folder of tasks. It uses this environment's torch and transformers."""
    home = ROOT / ".venv-harness"
    packages = home / f"lib/python{sysconfig.get_python_version()}/site-packages"
    if not home.exists():
        venv.create(home, with_pip=True)
    (packages / "lmkiln.pth").write_text(sysconfig.get_path("purelib"))
    return peer_python("harness", ["lm-eval==0.4.13", "-c", ROOT / "constraints.txt"]), packages / "lm_eval/tasks"


def longest_choice(line):
    row = json.loads(line)
    return max(map(len, row.get("choices") or row.get("endings") or [""]))


def write_tasks(folder, tasks_dir, count, context):
    """The harness fails on a choice that is longer than the context, so those that may be are left out."""
    for name, task in TASKS.items():
        with gzip.open(corpus(f"benchmarks/{name}.jsonl.gz"), "rt", encoding="utf-8") as file:
            lines = [line for line in file if longest_choice(line) < 2 * context]
        path = folder / f"{name}.jsonl"
        path.write_text("".join(lines[:: max(1, len(lines) // count)][:count]), encoding="utf-8")
        local = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": {"test": str(path)}}}
        splits = {"training_split": None, "validation_split": None, "test_split": "test"}
        own = {"task": f"own_{name}", "tag": [], "include": str(tasks_dir / task["include"])}
        (folder / f"{name}.yaml").write_text(json.dumps(task | local | splits | own))


def run_harness(python, model, folder, batch_size):
    """Return the seconds, and each set's samples."""
    out = folder / f"out-{batch_size}"
    command = [python, "-m", "lm_eval", "--model_args", f"pretrained={model},dtype=float32", "--device", "cpu"]
    command += ["--tasks", ",".join(str(folder / f"{name}.yaml") for name in TASKS), "--batch_size", batch_size]
    began = time.perf_counter()
    done = subprocess.run([*command, "--log_samples", "--output_path", out], capture_output=True, check=False)
    seconds = time.perf_counter() - began
    if done.returncode:
        sys.exit(done.stderr.decode()[-4000:])
    paths = {name: next(out.rglob(f"samples_own_{name}_*.jsonl")) for name in TASKS}
    rows = {name: map(json.loads, path.read_bytes().splitlines()) for name, path in paths.items()}
    return seconds, {name: sorted(own, key=lambda sample: sample["doc_id"]) for name, own in rows.items()}


def agreement(answers, samples):
    pairs = list(zip(answers, samples, strict=True))
    gaps = [
        abs(ours - float(theirs[0]))
        for answer, sample in pairs
        for ours, theirs in zip(answer["log_likelihoods"], sample["filtered_resps"], strict=True)
    ]
    others = sum(
        (answer["right"], answer["right_norm"]) != (sample["acc"], sample.get("acc_norm", answer["right_norm"]))
        for answer, sample in pairs
    )
    return {"largest gap": max(gaps), "judged otherwise": others, "cut": sum(answer["cut"] for answer in answers)}


def main(model, count="100", *batch_sizes):
    python, tasks_dir = harness()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_tasks(folder, tasks_dir, int(count), max_positions(Path(model)) or math.inf)
        command = [LMKILN, "eval", model, "--device=cpu", "--json", f"--answers={folder}/answers", "--benchmark"]
        seconds, _ = timed([*command, *(folder / f"{name}.jsonl" for name in TASKS)])
        answers = list(map(json.loads, (folder / "answers").read_bytes().splitlines()))
        print(json.dumps({"lmkiln seconds": seconds}), flush=True)
        for batch_size in batch_sizes or ("1", "8", "32"):
            peer_seconds, samples = run_harness(python, model, folder, batch_size)
            own = {name: [answer for answer in answers if answer["benchmark"] == name] for name in TASKS}
            result = {"batch size": batch_size, "harness seconds": peer_seconds, "ratio": peer_seconds / seconds}
            print(json.dumps(result | {name: agreement(own[name], samples[name]) for name in TASKS}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
