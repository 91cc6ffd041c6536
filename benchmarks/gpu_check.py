"""Everything that a first GPU should try, within nine minutes and with no network: `gpu_check.py FOLDER`.

It leaves FOLDER/report.md. Each check has a process and a deadline of its own, so that one failure hides no other.
Without a GPU it rehearses the same steps on the CPU, with small models.
"""

import json
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil
import speed
import torch
from synthetic import launch, synthetic_run

from lmkiln.modeling.inference import load
from lmkiln.storage import files
from lmkiln.tasks.evaluate.final_model import export_final_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOTAL_SECONDS = 520
RUNS_SECONDS = 170  # of those, for the short runs; the races share what is left
STEPS = 12
GPT = {"width": 128, "layers": 2, "heads": 4, "kv_heads": 2, "context": 128}
BASE = {"kind": "pretrained", "path": "base", "context": 128}
RUNS = {
    "lm": {"model": GPT},
    "sft": {"task": "sft", "model": GPT},
    "translation": {"task": "translation", "model": {"width": 64, "layers": 1, "context": 128}},
    "sparse": {"model": GPT | {"moe": {"experts": 4}}},
    "cognet": {"model": {"kind": "cognet", "context": 128}},
    "lora": {"task": "sft", "model": BASE | {"lora": {}}},
    "ddp": {"model": GPT, "compute": {"strategy": "ddp", "micro_batch_size": 2}},
    "fsdp": {"model": GPT, "compute": {"strategy": "fsdp", "micro_batch_size": 2}},
}
RACES = {"cuda": ["gpt-1b", "german-moe"], "cpu": ["8k", "sparse"]}[DEVICE]


def short_run(name, folder):
    """Train with evaluation and samples, stop at a signal, resume, export, and use the export. Return its figures."""
    sections = RUNS[name]
    size = {"batch_tokens": 400} if sections.get("task") == "translation" else {"batch_size": 4}
    run = synthetic_run(
        folder,
        name,
        512,
        held_out=4,
        base={"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
        task=sections.get("task", "lm"),
        model=sections["model"],
        train={"steps": STEPS, **size},
        eval={"every": STEPS // 3, "prompts": ["Hello"], "sampling": {"max_new_tokens": 8}},
        tracking={"log_every": 1},
        compute={"device": DEVICE, "devices": 1, "threads": 1} | sections.get("compute", {}),
    )
    launch(run, stop_after_first_step=True)
    stopped_at = run.checkpoints.steps()[-1]
    lines = launch(run)
    losses = [line["val/loss"] for line in lines if "val/loss" in line]
    assert 0 < stopped_at < STEPS, f"it stopped at step {stopped_at}"
    assert losses[-1] < losses[0], f"the validation losses are {losses}"
    assert run.samples.size(), "it made no samples"
    export_final_model(run)
    model = load(run.fetch_export(), device=DEVICE)
    model.generate("Hello", max_new_tokens=8)
    loaded = model.evaluate(run.dataset().validation(), run.store, run.recipe().eval.max_tokens)["val/loss"]
    assert min(abs(loaded - loss) for loss in losses) < 0.1, f"the export's loss is {loaded}, and the run's {losses}"
    layout = run.attempts()[-1].ranks()[0].layout
    return {"layout": str(layout), "stopped at": stopped_at, "loss": losses[-1], "the export's": loaded}


def our_speed(name, folder):
    """Also return where the time of three later steps went."""
    figures = speed.ours(*speed.CASES[DEVICE][name], DEVICE, trace=folder / "trace.json")
    kind = "kernel" if DEVICE == "cuda" else "cpu_op"
    microseconds = {}
    for event in files.read_json(folder / "trace.json")["traceEvents"]:
        if event.get("cat") == kind:
            microseconds[event["name"][:100]] = microseconds.get(event["name"][:100], 0) + event["dur"]
    longest = sorted(microseconds, key=microseconds.get, reverse=True)[:25]
    lines = [f"{sum(microseconds.values()) / 3000:9.2f}  all"] * (kind == "kernel")
    return figures | {"profile": lines + [f"{microseconds[name] / 3000:9.2f}  {name}" for name in longest]}


def their_speed(name, folder):
    return speed.theirs("transformers", *speed.CASES[DEVICE][name], DEVICE)


CHECKS = {name: partial(short_run, name) for name in RUNS}
CHECKS |= {f"{name}, lmkiln": partial(our_speed, name) for name in RACES}
CHECKS |= {f"{name}, transformers": partial(their_speed, name) for name in RACES}


def isolated(command, deadline):
    """Run a command until the deadline at most. Return whether it passed, its seconds, and its figures or output."""
    began = time.monotonic()
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(command, stdout=log, stderr=log) as process:
        try:
            passed = process.wait(max(0, deadline - began)) == 0
            ending = ""
        except psutil.TimeoutExpired:
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
            passed = False
            ending = "\nIt ran out of time."
        log.seek(0)
        output = log.read()
    figures = [
        json.loads(line.removeprefix("figures: ")) for line in output.splitlines() if line.startswith("figures: ")
    ]
    result = {"passed": passed, "seconds": time.monotonic() - began}
    return result | ({"figures": figures[-1]} if passed else {"output": output[-4000:] + ending})


def report(results):
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else "a CPU, as a rehearsal"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    lines = [f"# lmkiln on {machine}", "", f"Python {sys.version.split()[0]}, {versions}", ""]
    lines += ["| check | result | seconds | figures |", "|---|---|---|---|"]
    details = []
    for name, result in results.items():
        figures = dict(result.get("figures", {}))
        if profile := figures.pop("profile", None):
            details += ["", f"## {name}: milliseconds a step", "", "```", *profile, "```"]
        if not result["passed"]:
            details += ["", f"## {name} failed", "", "```", result["output"], "```"]
        shown = "; ".join(
            f"{key} {round(value, 3) if isinstance(value, float) else value}" for key, value in figures.items()
        )
        lines.append(f"| {name} | {'passed' if result['passed'] else 'FAILED'} | {result['seconds']:.0f} | {shown} |")
    for name in RACES:
        ours, theirs = (results.get(f"{name}, {who}", {}).get("figures") for who in ("lmkiln", "transformers"))
        if ours and theirs:
            lines += ["", f"{name}: {ours['speed'] / theirs['speed']:.2f} times the speed of transformers."]
    return "\n".join([*lines, *details, ""])


def main(folder):
    """The short runs go side by side, and then each race has the device to itself."""
    began = time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    results = {}

    def check(name, deadline):
        return isolated([sys.executable, __file__, "--check", name], deadline)

    def record(name, result):
        results[name] = result
        (folder / "report.md").write_text(report(results))

    runs_deadline = began + (RUNS_SECONDS if DEVICE == "cuda" else TOTAL_SECONDS)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for name, result in zip(RUNS, pool.map(partial(check, deadline=runs_deadline), RUNS), strict=True):
            record(name, result)
    races = [name for name in CHECKS if name not in RUNS]
    for number, name in enumerate(races):
        left = began + TOTAL_SECONDS - time.monotonic()
        record(name, check(name, time.monotonic() + min(left, 1.5 * left / (len(races) - number))))
    print(report(results))
    return 0 if all(result["passed"] for result in results.values()) else 1


if __name__ == "__main__":
    if sys.argv[1] == "--check":
        with tempfile.TemporaryDirectory() as scratch:
            print("\nfigures:", json.dumps(CHECKS[sys.argv[2]](Path(scratch))))
    else:
        sys.exit(main(Path(sys.argv[1])))
