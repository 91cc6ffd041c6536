"""Sharing one machine's cores or GPUs among a study's runs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...errors import InputError
from ...modeling.common import cpu_count, host_memory
from ...modeling.distributed.estimate import Fit
from ...modeling.distributed.machines import Machines, these_machines
from ...modeling.models import build_model
from ...recipes.schema import Recipe
from ...recipes.training import ComputeConfig
from .trials import TrialRun

_MAX_QUEUED_JOBS = 32
_PROCESS_BYTES = 500_000_000  # of a rank that holds no model


class Share(NamedTuple):
    """How many runs go at once, and what each gets where its recipe says `auto`."""

    slots: Sequence[str | None]
    """For each run that goes at once: its CUDA_VISIBLE_DEVICES, if it has GPUs of its own."""
    compute: dict[str, int]

    def apply(self, recipe: Recipe) -> Recipe:
        left_open = [key for key in self.compute if getattr(recipe.compute, key) == "auto"]
        return recipe.with_values({f"compute.{key}": self.compute[key] for key in left_open})


def share_this_machine(trials: Sequence[TrialRun]) -> Share:
    """Divide the machine by all of a study's runs, done or not, so that a resumed study trains as it began."""
    recipes = [trial.spec.recipe for trial in trials]
    computes = [recipe.compute for recipe in recipes]
    if any(compute.slurm for compute in computes):
        return Share([None] * _MAX_QUEUED_JOBS, {})
    if any(compute.nodes > 1 for compute in computes):
        raise InputError("compute.nodes: without Slurm, each run of a study has one machine; set it to 1")
    if any(recipe.train.minutes for recipe in recipes):  # what they learn in that time depends on their share
        return Share([None], {})
    models = [build_model(trial.spec.recipe.model, trial.run.fetch_base()) for trial in trials]

    def fits(machines: Machines) -> list[Fit]:
        return [Fit(recipe, model, machines) for recipe, model in zip(recipes, models, strict=True)]

    machines = these_machines(computes[0].replace(devices="auto"))
    if machines.device == "cuda":
        return share_gpus(computes, machines, lambda part: not any(fit.is_tight for fit in fits(part)))
    rank_bytes = _PROCESS_BYTES + max(fit.needed for fit in fits(machines))
    return share_cores(computes, cpu_count(), host_memory() // rank_bytes)


def _largest(computes: Sequence[ComputeConfig], key: str, auto: int) -> int:
    """Return the largest value of a key among the runs, counting `auto` as the given number."""
    return max(auto if (value := getattr(compute, key)) == "auto" else int(value) for compute in computes)


def share_cores(computes: Sequence[ComputeConfig], cores: int, ranks_in_memory: int) -> Share:
    """Give each run as few threads as keep all cores busy, since two runs gain more from two cores than one does."""
    ranks = _largest(computes, "devices", 1)
    at_once = max(1, min(len(computes), min(cores, ranks_in_memory) // ranks))
    threads = max(1, cores // (at_once * ranks))
    at_once = max(1, min(at_once, cores // (ranks * _largest(computes, "threads", threads))))
    return Share([None] * at_once, {"threads": threads})


def share_gpus(computes: Sequence[ComputeConfig], machines: Machines, all_fit: Callable[[Machines], bool]) -> Share:
    """Give each run the fewest GPUs that hold it, or more if some would be left idle."""
    gpus = machines.local_ranks
    counts = range(max(1, gpus // len(computes)), gpus)
    devices = next((count for count in counts if all_fit(replace(machines, local_ranks=count))), gpus)
    size = min(gpus, _largest(computes, "devices", devices))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = visible.split(",") if visible else [str(index) for index in range(gpus)]
    slots = [",".join(ids[first : first + size]) for first in range(0, gpus - size + 1, size)]
    return Share(slots, {"devices": devices, "threads": max(1, cpu_count() // gpus)})
