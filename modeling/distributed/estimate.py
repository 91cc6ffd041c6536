"""Estimates of whether a recipe fits some machines, how it would run there, and for how long."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from ...errors import InputError
from ...recipes.schema import Recipe
from ..common import ceil_div
from ..models.base import TrainableModel
from . import hardware
from .machines import GPUS_PER_NODE, Machines
from .memory import USABLE_SHARE, MemoryModel

_MAX_NODES = 128


class Range(BaseModel):
    """A lower and an upper estimate."""

    low: float
    high: float


# On GPUs, the published MFU of models of about 1B parameters on H100s in bf16: from nanochat's sparse model to
# OLMo-core. On CPUs, the span that benchmarks/speed.py gives on different machines.
_MFU = {"cuda": Range(low=0.35, high=0.48), "cpu": Range(low=0.6, high=0.9)}


class Estimate(BaseModel):
    """The `estimate` of `lmkiln plan`."""

    on: str
    fits: bool
    strategy: str
    shards: int
    micro_batch_size: int
    peak_gb: float
    hours: Range | None
    """The time of training alone. None if the amount of data is still unknown."""
    mfu: Range
    """The MFU that `hours` assumes."""
    least: str | None
    """If it does not fit: the smallest setup that would, with room to spare."""


class Workload(NamedTuple):
    """How many rows a run trains on, and their mean number of tokens."""

    rows: float
    row_length: float


def usual_flops(machines: Machines) -> float:
    """Estimate the FLOP/s of training on the machines. It takes the low MFU, since `init` sizes small models by it."""
    return _MFU[machines.device].low * hardware.total_peak_flops(machines, machines.default_precision)


class Fit:
    """A recipe's model on some machines: the ExecutionConfig that it would get, and its bytes on each rank."""

    def __init__(self, recipe: Recipe, model: TrainableModel, machines: Machines) -> None:
        self._recipe = recipe
        self._model = model
        self._machines = machines
        memory = MemoryModel(recipe, model)
        self.execution = hardware.expected_execution(recipe, machines, memory)
        self.needed = memory.peak(self.execution)
        self.available = machines.memory_under(self.execution)
        self.fits = self.needed <= self.available
        self.is_tight = not memory.leaves_room(self.execution, machines)
        self.supposes_full_rows = recipe.task in ("sft", "dpo")
        """Whether the rows may be far shorter than the context, which makes `needed` only an upper bound."""
        # The state is known exactly. Compilation, or an unusual architecture, may save much of the rest.
        state = memory.state(self.execution)
        least_activations = 0 if self.supposes_full_rows else (self.needed - state) / 2
        self.surely_overflows = state + least_activations > self.available

    def problem(self) -> str:
        """Return the message for a model that does not fit, with a setup that would."""
        sizes = f"a rank needs about {self.needed / 1e9:.1f} GB and has {self.available / 1e9:.1f} on {self._machines}"
        if self.supposes_full_rows:
            sizes += ", if its rows fill the context"
        least = self._smallest_setup()
        return f"{sizes}. It would fit {least}" if least else f"{sizes}. Take a smaller model or a shorter context"

    def warnings(self) -> list[str]:
        """Return what is unwise about running on these machines."""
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
            least=None if self.fits else self._smallest_setup(),
        )

    def _hours(self, workload: Workload | None) -> Range | None:
        if minutes := self._recipe.train.minutes:
            return Range(low=minutes / 60, high=minutes / 60)
        if workload is None:
            return None
        machines = self._machines
        lengths = np.array([workload.row_length])  # also of the source sentence, for a model that has one
        flops = workload.rows * self._model.flop_costs().of(lengths, lengths)
        if self.execution.recompute:  # a second forward pass
            flops *= 4 / 3
        peak = hardware.total_peak_flops(machines, self.execution.precision) * self._busy_ranks() / machines.ranks
        mfu = _MFU[machines.device]
        return Range(low=flops / peak / mfu.high / 3600, high=flops / peak / mfu.low / 3600)

    def _busy_ranks(self) -> float:
        """Return how many ranks' worth of work a step has. It lasts as long as the rank with the most rows."""
        ranks = self._machines.ranks
        rows = self._recipe.train.batch_size
        return ranks if self._recipe.task == "translation" else rows / ceil_div(rows, ranks)

    def _smallest_setup(self) -> str | None:
        """Name the fewest such devices that would leave room to spare, and then the fewest changes to the recipe."""
        savings = self._memory_savings()
        for machines in _same_or_more(self._machines):
            for count in range(len(savings) + 1):
                changes = dict(savings[:count])
                with suppress(InputError):  # a setting that does not go with these machines
                    if not Fit(self._recipe.with_values(changes), self._model, machines).is_tight:
                        settings = " and ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
                        return f"on {machines} with {settings}" if changes else f"on {machines}"
        return None

    def _memory_savings(self) -> list[tuple[str, object]]:
        """Return the settings that would save memory and change no batch, in the order in which to try them."""
        compute = self._recipe.compute
        savings: list[tuple[str, object]] = []
        if self.execution.micro_batch_size > 1:
            savings.append(("compute.micro_batch_size", 1))
        if compute.strategy == "ddp":
            savings.append(("compute.strategy", "auto"))
        if compute.shards != "auto":
            savings.append(("compute.shards", "auto"))
        if not compute.activation_checkpointing:
            savings.append(("compute.activation_checkpointing", True))
        return savings


def _same_or_more(machines: Machines) -> Iterator[Machines]:
    """Yield these machines, and then ever more of their GPUs: first a full node, and then more nodes."""
    yield machines
    while machines.device == "cuda" and machines.nodes < _MAX_NODES:
        if machines.nodes == 1 and machines.local_ranks < GPUS_PER_NODE:
            machines = replace(machines, local_ranks=min(GPUS_PER_NODE, 2 * machines.local_ranks))
        else:
            machines = replace(machines, nodes=machines.nodes + max(1, machines.nodes // 4))
        yield machines
