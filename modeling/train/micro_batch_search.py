"""Finding the largest micro-batch that fits a GPU, by measuring dry runs."""

from collections.abc import Callable

import torch

from ..common import ceil_div
from ..data.batch import Batch
from ..data.loader import micro_batches
from ..distributed.context import DistContext
from ..distributed.memory import USABLE_SHARE
from ..distributed.parallel_model import ParallelModel
from ..objectives.base import Objective


def largest_fitting(measure_peak: Callable[[int], float], idle: float, budget: float, max_size: int) -> int:
    """Return the largest size up to `max_size` whose peak memory is within `budget`, and at least 1.

    It tries only sizes that should fit, by extrapolating from the last two trials, since a rank that ran out of
    memory would leave the others hanging. `idle` is the memory in use before any trial.
    """
    best = 1
    peak = measure_peak(1)
    per_row = peak - idle
    size = min(max_size, 2)
    while size > best and peak + per_row * (size - best) <= budget:
        previous_peak = peak
        peak = measure_peak(size)
        if peak > budget:
            break
        per_row = max(1e-9, (peak - previous_peak) / (size - best))
        best = size
        size = min(max_size, 2 * best, best + int((budget - peak) / per_row))
    return best


def dry_run_step(model: ParallelModel, objective: Objective, template: Batch, rows: int, length: int) -> None:
    """Run forward and backward on two full micro-batches with the inputs of `template`, and change no state."""
    device = model.dist.device
    batch = template.of_ones(2 * rows, length)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for index, inputs in enumerate(micro_batches(batch, rows, DistContext(device))):
            with model.micro_batch(is_last=index == 1, has_fixed_shapes=False):
                objective.loss(model, inputs, batch)[0].backward()
    model.zero_grad()


def find_micro_batch_size(
    model: ParallelModel, objective: Objective, template: Batch, length: int, gpu_bytes: int
) -> int:
    """Return the most rows that fit every rank's GPU at once. All ranks must call it."""
    dist = model.dist

    def measure_peak(rows: int) -> float:
        torch.cuda.reset_peak_memory_stats()
        dry_run_step(model, objective, template, rows, length)
        return max(dist.all_gather_object(torch.cuda.max_memory_allocated() / gpu_bytes))

    max_rows = ceil_div(template.global_rows, dist.world_size)
    if max_rows == 1:
        return 1
    idle = min(dist.all_gather_object(torch.cuda.memory_allocated() / gpu_bytes))
    size = largest_fitting(measure_peak, idle, USABLE_SHARE, max_rows)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return size
