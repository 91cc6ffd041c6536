"""What saving and resuming cost, and what a rank holds under FSDP."""

import statistics
import tempfile
import time
from pathlib import Path

from common import corpus, new_run

from lmkiln.storage.formats import manifest
from lmkiln.storage.run.attempts import Ending
from lmkiln.tasks.launch import supervisor

STOP = Ending("cancelled", "the benchmark has seen enough")
LARGE = {"width": 1024, "layers": 6, "context": 16}  # 101M parameters: 1.2 GB with the optimizer's state


def make(folder, name, model, steps, **sections):
    data = {"sources": [{"name": "plays", "files": str(corpus("shakespeare.txt"))}], "validation": 0}
    train = {"steps": steps, "batch_size": 4, "optimizer": {"kind": "adamw"}}
    tree = {
        "name": name,
        "data": data,
        "tokenizer": {"kind": "char"},
        "model": model,
        "train": train,
        "eval": {"prompts": []},
    }
    return new_run(folder, tree | sections)


def attempt(run, poll_stop=lambda: None):
    return supervisor.run_attempt(run, run.recipe().compute, poll_stop)


def pauses(folder, background):
    """How long each save but the first and the last held the loop."""
    run = make(folder, f"save {background}", LARGE, 50, checkpoint={"every": 8, "keep": 1, "background": background})
    seen = []

    def poll_stop():
        for rank in run.attempt(1).ranks():
            if rank.save_pause_seconds and rank.save_pause_seconds not in seen:
                seen.append(rank.save_pause_seconds)

    attempt(run, poll_stop)
    return statistics.median(seen[1:5])


def resume_seconds(folder, step):
    """From the launch to the first step's line in the journal. The far run has a journal of its full length."""
    run = make(folder, f"resume {step}", {"width": 64, "layers": 2}, 2_000_000, tracking={"log_every": 1})
    attempt(run, lambda: STOP if run.metrics.size() else None)
    saved = run.checkpoints.fetch(run.saved_step())
    manifest.amend(saved.rename(run.checkpoints.fetch(step)), step=step)
    for other in set(run.checkpoints.steps()) - {step}:
        run.checkpoints.fetch(other).rename(run.folder / f"aside-{other}")
    run.metrics.path.write_text(run.metrics.path.read_text().splitlines(keepends=True)[0] * (step // 10))
    times = []
    for _ in range(3):
        size, began = run.metrics.size(), time.time()
        attempt(run, lambda size=size: STOP if run.metrics.size() > size else None)
        times.append(next(run.metrics.read(size))[0]["time"] - began)
    return statistics.median(times)


def peak_megabytes(folder, name, model, strategy):
    """Rank 0's peak, over making the model, training, saving, resuming and saving again."""
    run = make(
        folder,
        name,
        model,
        6,
        compute={"devices": 4, "strategy": strategy},
        checkpoint={"background": False},
        tracking={"log_every": 1},
    )
    attempt(run, lambda: STOP if run.metrics.size() else None)
    attempt(run)
    return max(entry.get("system/peak_memory_megabytes", 0) for entry, _ in run.metrics.read())


def main(folder):
    blocking, background = pauses(folder, False), pauses(folder, True)
    print(f"a save holds the loop for {blocking:.2f} s, or {background:.2f} s in the background", flush=True)
    near, far = resume_seconds(folder, 10), resume_seconds(folder, 10**6)
    print(f"resuming takes {near:.2f} s at step 10, and {far:.2f} s at step 1,000,000", flush=True)
    idle = peak_megabytes(folder, "idle", {"width": 16, "layers": 1, "context": 16}, "fsdp")
    ddp, fsdp = (peak_megabytes(folder, strategy, LARGE, strategy) - idle for strategy in ("ddp", "fsdp"))
    print(f"of four ranks, one holds {fsdp:.0f} MB under FSDP and {ddp:.0f} MB under DDP, beyond {idle:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
