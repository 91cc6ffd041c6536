"""Count one step of the real trainer on simulated H100s: `step.py LIBRARY`, with the cases as JSON on standard input.

LIBRARY is `pretend_cuda.cpp`, compiled. It prints each case's counts, and what `plan` estimates for it.
"""

import ctypes
import gc
import sys

gc.set_threshold(50_000)  # as the command does

ctypes.CDLL(sys.argv[1])

# ruff: noqa: E402
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
from device import simulated_h100s
from synthetic import synthetic_run
from torch._subclasses.fake_tensor import unset_fake_temporarily

from lmkiln.modeling.data.loader import micro_batches
from lmkiln.modeling.distributed.context import DistContext
from lmkiln.modeling.distributed.estimate import Fit
from lmkiln.modeling.distributed.machines import named_machines
from lmkiln.modeling.models import build_model
from lmkiln.modeling.train import trainer as trainer_module
from lmkiln.modeling.train.heartbeat import Heartbeat
from lmkiln.storage.run.attempts import RankRecord


class Unanimous(DistContext):
    """All ranks say what this one says."""

    def all_gather_object(self, value, group=None):
        return [value] * self.world_size


def build_without_weights(config, base_dir=None, loading=None):
    """Fake tensors cannot be read from a file, so a pretrained model is built as it is for shards."""
    with unset_fake_temporarily():
        model = build_model(config, base_dir, loading and loading._replace(purpose="shards"))
    for module in model.modules() if loading else ():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype, device=loading.device))
    return model


def simulate(folder, ranks, vocab_size, base=None, **sections):
    local_ranks = min(ranks, 8)
    compute = {"nodes": ranks // local_ranks, "compile": False} | sections.pop("compute", {})
    run = synthetic_run(folder, "run", vocab_size, base_config=base, compute=compute, **sections)
    recipe = run.recipe()
    fit = Fit(recipe, build_model(recipe.model, run.fetch_base()), named_machines(f"{ranks}xH100", 1))
    attempt = run.new_attempt()
    heartbeat = Heartbeat(attempt, RankRecord(rank=0, host="", pid=0))
    dist = Unanimous(torch.device("cuda", 0), 0, ranks, local_ranks)
    with (
        simulated_h100s(ranks, local_ranks) as meter,
        mock.patch.object(trainer_module, "build_model", build_without_weights),
        mock.patch.object(trainer_module.Trainer, "_load_or_init_weights"),
    ):
        trainer = trainer_module.Trainer(run, attempt, recipe, dist, heartbeat)
        optimizer_step = trainer.optimizer.step

        def counted_step(*arguments):
            before = meter.counts["flops"]
            metrics = optimizer_step(*arguments)
            meter.counts["optimizer_flops"] = meter.counts["flops"] - before
            return metrics

        trainer.optimizer.step = counted_step
        trainer.step = 1
        batch = trainer.data.batches.batch(1, 0, ranks)
        meter.counts.clear()
        meter.attention_calls.clear()
        meter.reset_peak()
        trainer.train_step(batch, list(micro_batches(batch, trainer.execution.micro_batch_size, dist)))
        counts = {name: meter.counts[name] for name in ("flops", "optimizer_flops", "sent", "waits")}
        trainer.flush_metrics()
        return counts | {
            "peak": meter.peak,
            "waits_with_logging": meter.counts["waits"],
            "attention": sorted(meter.attention_calls),
            "parameters": trainer.model.model.parameter_counts().total,
            "execution": trainer.execution.model_dump(),
            "estimate": fit.estimate(None).model_dump(),
        }


if __name__ == "__main__":
    for name, case in json.load(sys.stdin).items():
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({"name": name} | simulate(Path(scratch), **case)), flush=True)
