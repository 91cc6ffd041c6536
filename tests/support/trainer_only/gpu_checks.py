"""The short runs of `make gpu-check`, and how it isolates and reports its checks."""

import json
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version

import psutil
import torch
from synthetic import launch, synthetic_run

from lmkiln import load
from lmkiln.tasks.evaluate.final_model import export_final_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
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


def report(results, races=()):
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else "a CPU, as a dry run"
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
    for name in races:
        ours, theirs = (results.get(f"{name}, {who}", {}).get("figures") for who in ("lmkiln", "transformers"))
        if ours and theirs:
            lines += ["", f"{name}: {ours['speed'] / theirs['speed']:.2f} times the speed of transformers."]
    return "\n".join([*lines, *details, ""])
