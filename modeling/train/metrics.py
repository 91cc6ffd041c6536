"""Measuring the training loop: throughput, MFU, the machine's load, and profiler traces."""

import os
import resource
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch

from ...storage.run.attempts import ExecutionConfig
from ...storage.run.folder import Run
from ..common import cpu_count
from ..data.batch import Batch
from ..distributed.context import DistContext
from ..distributed.hardware import peak_flops
from ..models.base import FlopCosts

Phase = Literal["data", "logging", "excluded"]
"""Waiting for a batch; writing metrics; or evaluating, saving and profiling, which do not count as training time."""


class ThroughputMeter:
    """Gives the `speed/` and `system/` metrics of the time since its last reading."""

    def __init__(self, dist: DistContext, execution: ExecutionConfig, costs: FlopCosts, run_dir: Path) -> None:
        self._dist = dist
        self._costs = costs
        self._total_tokens = 0
        self._total_seconds = 0.0
        self._run_dir = run_dir
        self._peak_flops = peak_flops(dist.device, execution.precision, execution.threads) * dist.world_size
        self._reset()

    def _reset(self) -> None:
        self._tokens = 0
        self._flops = 0.0
        self._seconds: dict[Phase, float] = {"data": 0.0, "logging": 0.0, "excluded": 0.0}
        self._began = time.perf_counter()
        self._cpu_began = time.process_time()

    def add(self, batch: Batch) -> None:
        """Count a step's work: every token that went through the model, target or not, but no padding."""
        self._tokens += int(batch.lengths.sum() + batch.source_lengths.sum())
        self._flops += self._costs.of(batch.lengths, batch.source_lengths)

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        """Add the block's time to a phase."""
        began = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - began

    def read_and_reset(self) -> dict[str, float]:
        elapsed = time.perf_counter() - self._began
        training_seconds = elapsed - self._seconds["excluded"]
        self._total_tokens += self._tokens
        self._total_seconds += training_seconds
        cpu_seconds = time.process_time() - self._cpu_began
        peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        metrics = {
            "speed/tokens_per_second": self._tokens / training_seconds,
            "speed/mean_tokens_per_second": self._total_tokens / self._total_seconds,
            "speed/mfu": self._flops / training_seconds / self._peak_flops,
            "speed/data_wait_share": self._seconds["data"] / training_seconds,
            "speed/logging_share": self._seconds["logging"] / training_seconds,
            "system/cpu_utilization_percentage": 100 * cpu_seconds / elapsed / cpu_count(),
            "system/load_average": os.getloadavg()[0],
            "system/peak_memory_megabytes": peak_memory / 1e6,
            "system/disk_available_megabytes": shutil.disk_usage(self._run_dir).free / 1e6,
        }
        if self._dist.device.type == "cuda":
            metrics["system/gpu_peak_memory_megabytes"] = torch.cuda.max_memory_allocated() / 1e6
        self._reset()
        return metrics


def trace_file(run: Run, step: int, rank: int) -> Path:
    """Return the file of a rank's profiler trace that starts at this step."""
    return run.folder / "logs" / f"trace-step-{step}-rank-{rank}.json"


class Profiler:
    """Traces three steps from `first_step` into the run's logs, for Perfetto. With no `first_step` it does nothing."""

    def __init__(self, first_step: int | None, run: Run, rank: int) -> None:
        self._first_step = first_step
        self._path = trace_file(run, first_step or 0, rank)
        self._profile: torch.profiler.profile | None = None

    def before_step(self, step: int) -> None:
        if step == self._first_step:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
        elif self._first_step and step == self._first_step + 3:
            self.close()

    def close(self) -> None:
        """Write the trace, if one is being taken."""
        if self._profile:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._path))
            self._profile = None
