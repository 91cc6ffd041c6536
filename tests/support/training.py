"""Driving the real trainer: in this process, or on several ranks with many runs in one launch."""

import json
import os
import subprocess
import sys
import uuid
from importlib import import_module
from pathlib import Path

import torch

from lmkiln.modeling.distributed.context import DistContext
from lmkiln.modeling.distributed.machines import resolve_devices
from lmkiln.modeling.inference import TrainedModel
from lmkiln.modeling.train.heartbeat import Heartbeat
from lmkiln.modeling.train.timing_run import build_trainer
from lmkiln.modeling.train.trainer import Diverged
from lmkiln.storage.run.attempts import Ending, RankRecord
from lmkiln.storage.run.folder import Run


class Crash(Exception):
    pass


def trainer(run, dist=None, attempt=None):
    recipe = run.recipe()
    dist = dist or DistContext(torch.device(resolve_devices(recipe.compute)[0]))
    attempt = attempt or run.new_attempt()
    return build_trainer(run, attempt, recipe, dist, Heartbeat(attempt, RankRecord(rank=dist.rank, host="", pid=0)))


def train(run, dist=None, attempt=None, *, stop_at=None, crash_at=None, poison=(), poisoned_rank=0):
    """`crash_at` strikes inside that step's first micro-batch. `poison` lists steps whose loss is NaN on one rank."""
    own = trainer(run, dist, attempt)

    def meddle(model, inputs, sums):
        if not model.training:
            return sums
        if own.step == crash_at:
            own.checkpoint_writer.wait()
            raise Crash
        if own.step == stop_at:
            own.heartbeat.stop_reason = "asked"
        poisoned = own.step in poison and own.dist.rank == poisoned_rank
        return sums | {"loss": sums["loss"] * torch.nan} if poisoned else sums

    own.model.model.register_forward_hook(meddle)
    cause = "killed"
    try:
        cause = "finished" if own.train() else "preempted"
    finally:
        own.heartbeat.end(Ending(cause))
    return own


def weights(run, checkpoint="latest"):
    return {name: p.detach() for name, p in TrainedModel.from_run(run, str(checkpoint)).parallel.parameters.items()}


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def on_ranks(ranks, cases, folder, nodes=1):
    """Each case is a run, recipe overrides for this attempt, and the keywords of `train`.

    With several `nodes`, the ranks are laid out as if they were on so many.
    """
    layout = [f"compute.nodes={nodes}", f"compute.devices={ranks // nodes}"]
    listed = [[str(run.folder), [*overrides, *layout], options] for run, overrides, options in cases]
    meeting = folder / f"meeting-{uuid.uuid4().hex}"
    subprocess.run([sys.executable, __file__, str(ranks), json.dumps(listed), meeting], check=True)


def _rank(rank, ranks, cases, meeting):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    dist = DistContext.from_torchrun(Run.at(Path(cases[0][0])).recipe().compute.device, meeting)
    for folder, overrides, options in cases:
        run = Run.at(Path(folder))
        if dist.rank == 0:
            run.write_recipe(run.recipe().with_overrides(overrides))
            run.new_attempt()
        dist.all_gather_object(None)
        try:
            train(run, dist, run.attempts()[-1], **options)
        except Diverged:
            (run.folder / f"diverged-{dist.rank}").touch()
        dist.all_gather_object(None)
    os._exit(0)


if __name__ == "__main__":
    # The ranks are forks of this process, so the slow imports are made once.
    ranks, cases = int(sys.argv[1]), json.loads(sys.argv[2])
    slow_imports = ["torch._dynamo", "torch.distributed.fsdp"]
    if any(Run.at(Path(folder)).recipe().model.kind == "pretrained" for folder, _, _ in cases):
        slow_imports += ["peft", "transformers.models.llama.modeling_llama"]
    for name in slow_imports:
        import_module(name)
    torch.multiprocessing.start_processes(_rank, (ranks, cases, Path(sys.argv[3])), ranks, start_method="fork")
