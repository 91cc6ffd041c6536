"""Whether a recipe fits some machines, how it would run there, and for how long. All of it is estimated."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel

from ...errors import InputError
from ...recipes.schema import Recipe
from ...recipes.training import ComputeConfig, Precision
from ...storage.run.attempts import ExecutionConfig
from ..common import ceil_div, cpu_count
from ..models.base import TrainableModel
from . import hardware
from .machines import GPUS_PER_NODE, Machines
from .memory import USABLE_SHARE, MemoryModel

_MAX_NODES = 128


class Range(BaseModel):
    """The ends of a range."""

    low: float
    high: float


# On GPUs, the published MFU of models of about 1B parameters on H100s in bf16: from nanochat's sparse model to
# OLMo-core. On CPUs, the span that benchmarks/speed.py gives on different machines.
_MFU = {"cuda": Range(low=0.35, high=0.48), "cpu": Range(low=0.6, high=0.9)}


class Estimate(BaseModel):
    """The `estimate` of `lmkiln plan --json`."""

    on: str
    fits: bool
    strategy: str
    shards: int
    micro_batch_size: int
    peak_gb: float
    hours: Range | None
    """Of training alone. None if the amount of data is still unknown."""
    mfu: Range
    """What `hours` supposes."""
    least: str | None
    """If it does not fit: the least that would, with room to spare."""


class Workload(NamedTuple):
    """How many rows a run trains on, and their mean number of tokens."""

    rows: float
    row_length: float


class Fit:
    """A recipe's model on some machines: the ExecutionConfig that it would get, and its bytes on each rank."""

    def __init__(self, recipe: Recipe, model: TrainableModel, machines: Machines) -> None:
        self._recipe = recipe
        self._model = model
        self._machines = machines
        memory = MemoryModel(recipe, model)
        execution = hardware.resolve_execution(recipe, machines, memory)
        if hardware.searches_micro_batch(recipe, execution):
            execution = _with_largest_micro_batch(execution, recipe.train.batch_size, memory)
        self.execution = execution
        self.needed = memory.peak(execution)
        self.available = execution.gpu_bytes or machines.memory
        self.fits = self.needed <= self.available
        self.is_tight = not memory.fits(execution, machines.memory)
        self.supposes_full_rows = recipe.task_spec.sample_unit == "row"
        """Whether the rows may be far shorter than the context, and the need with them."""
        # The state is known exactly. Compilation, or an unusual architecture, may save much of the rest.
        state = memory.resident(execution) + memory.gradients(execution)
        self.surely_overflows = state + (0 if self.supposes_full_rows else (self.needed - state) / 2) > self.available

    def problem(self) -> str:
        """Say that it does not fit, and what would."""
        sizes = f"a rank needs about {self.needed / 1e9:.1f} GB and has {self.available / 1e9:.1f} on {self._machines}"
        sizes += ", if its rows fill the context" if self.supposes_full_rows else ""
        least = self.least()
        return f"{sizes}. It would fit {least}" if least else f"{sizes}. Take a smaller model or a shorter context"

    def warnings(self) -> list[str]:
        """Say what would be unwise on these machines, though it may run."""
        machines = self._machines
        compute = self._recipe.compute
        warnings = []
        if self.fits and self.is_tight:
            warnings.append(f"it is a tight fit: under {1 - USABLE_SHARE:.0%} of the memory is left on {machines}")
        if self._busy_ranks() < machines.ranks:
            warnings.append(
                f"train.batch_size: {self._recipe.train.batch_size} rows a step keep "
                f"{self._busy_ranks():.3g} of the {machines.ranks} ranks at work; take a multiple of {machines.ranks}"
            )
        if machines.is_named and (compute.device == "cpu" or compute.devices not in ("auto", machines.local_ranks)):
            warnings.append(f"to use all of {machines}, set compute.device and compute.devices to `auto`")
        return warnings

    def _busy_ranks(self) -> float:
        """Return how many ranks' worth of work a step has. It lasts as long as the rank with the most rows."""
        ranks = self._machines.ranks
        rows = self._recipe.train.batch_size
        return ranks if self._recipe.task_spec.sample_unit == "batch" else rows / ceil_div(rows, ranks)

    def least(self) -> str | None:
        """Return the fewest such devices that would do with room to spare, with the fewest changes to the recipe."""
        for machines in self._same_or_more():
            for changes in self._changes():
                try:
                    fit = Fit(self._recipe.with_overrides(changes), self._model, machines)
                except InputError:  # a setting that does not go with these machines
                    continue
                if not fit.is_tight:
                    return f"on {machines}" + (f" with {' and '.join(changes)}" if changes else "")
        return None

    def _same_or_more(self) -> Iterator[Machines]:
        machines = self._machines
        yield machines
        while machines.device == "cuda" and machines.nodes < _MAX_NODES:
            if machines.nodes == 1 and machines.local_ranks < GPUS_PER_NODE:
                machines = replace(machines, local_ranks=min(GPUS_PER_NODE, 2 * machines.local_ranks))
            else:
                machines = replace(machines, nodes=machines.nodes + max(1, machines.nodes // 4))
            yield machines

    def _changes(self) -> Iterator[list[str]]:
        """Yield ever longer lists of settings that save memory and change no batch."""
        compute = self._recipe.compute
        wanted = {
            "compute.micro_batch_size=1": self.execution.micro_batch_size > 1,
            "compute.strategy=auto": compute.strategy == "ddp",
            "compute.shards=auto": compute.shards != "auto",
            "compute.activation_checkpointing=true": not compute.activation_checkpointing,
        }
        changes = [change for change, is_wanted in wanted.items() if is_wanted]
        return (changes[:count] for count in range(len(changes) + 1))

    def estimate(self, workload: Workload | None) -> Estimate:
        return Estimate(
            on=str(self._machines),
            fits=self.fits,
            strategy=self.execution.strategy,
            shards=self.execution.shards,
            micro_batch_size=self.execution.micro_batch_size,
            peak_gb=self.needed / 1e9,
            hours=self._hours(workload),
            mfu=_MFU[self._machines.device],
            least=None if self.fits else self.least(),
        )

    def _hours(self, workload: Workload | None) -> Range | None:
        if minutes := self._recipe.train.minutes:
            return Range(low=minutes / 60, high=minutes / 60)
        if workload is None:
            return None
        machines = self._machines
        lengths = np.array([workload.row_length])  # of a source too, for a model that has one
        flops = workload.rows * self._model.flop_costs().of(lengths, lengths)
        flops *= 4 / 3 if self.execution.recompute else 1  # a second forward pass
        peak = _peak_flops(machines, self.execution.precision) * self._busy_ranks() / machines.ranks
        mfu = _MFU[machines.device]
        return Range(low=flops / peak / mfu.high / 3600, high=flops / peak / mfu.low / 3600)


def _peak_flops(machines: Machines, precision: Precision) -> float:
    """Return the FLOP/s of all the machines together."""
    if machines.teraflops:  # TF32 has half the speed of bf16
        return machines.ranks * machines.teraflops * 1e12 / (2 if precision == "fp32" else 1)
    # A measurement takes one GPU, or all of a machine's cores.
    devices = machines.ranks if machines.device == "cuda" else machines.nodes
    return devices * hardware.peak_flops(torch.device(machines.device), precision, cpu_count())


def usual_flops(machines: Machines) -> float:
    """Estimate the FLOP/s of training on the machines, cautiously: a run that is sized for them has a small model."""
    precision = hardware.resolve_precision(ComputeConfig(), machines)
    return _MFU[machines.device].low * _peak_flops(machines, precision)


def _with_largest_micro_batch(execution: ExecutionConfig, batch_size: int, memory: MemoryModel) -> ExecutionConfig:
    """Foresee the trainer's search: the fewest micro-batches whose rows fit."""
    rows = ceil_div(batch_size, execution.ranks)
    sizes = sorted({ceil_div(rows, count) for count in range(1, min(rows, 4096) + 1)}, reverse=True)
    options = (execution.model_copy(update={"micro_batch_size": size}) for size in sizes)
    return next((option for option in options if memory.fits(option, execution.gpu_bytes)), execution)
