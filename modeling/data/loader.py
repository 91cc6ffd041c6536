"""From a rank's rows of a batch to micro-batches on its device, prefetched one step ahead."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..common import IGNORE_INDEX, ceil_div
from ..distributed.context import DistContext
from .batch import Array, Batch, BatchDataset

Inputs = dict[str, Tensor]
"""One micro-batch, as the keyword arguments of the model's `forward`."""


def micro_batches(batch: Batch, micro_batch_size: int, dist: DistContext) -> Iterator[Inputs]:
    """Split a rank's rows into micro-batches on its device, without their trailing padding.

    All ranks must make equally many forward passes, so one that runs out of rows gets a placeholder without targets.
    """
    max_rows = ceil_div(batch.global_rows, dist.world_size)  # on any rank
    if batch.row_length:  # shorter rows, so more of them fit a micro-batch
        context = batch.tokens.shape[1]
        max_rows *= ceil_div(context, batch.row_length)
        micro_batch_size = micro_batch_size * context // batch.row_length
        batch = batch.in_pieces(batch.row_length)
    count = ceil_div(max_rows, micro_batch_size)
    for index in range(count):
        part = batch.part(index, count)
        if not len(part.tokens):
            part = batch.of_ones(1, 1)
            part.targets[:] = IGNORE_INDEX
        yield {name: _to_device(array, dist.device) for name, array in part.trimmed().inputs().items()}


def _to_device(array: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class StepBatches(Protocol):
    """Gives a rank its batches. It is asked for a step's once the update of the step before has been made."""

    def get(self, step: int) -> tuple[Batch, list[Inputs]]:
        """Return the rank's rows of the step's batch, and their micro-batches."""

    def close(self) -> None: ...


class Prefetcher:
    """Reads the next step's batch in a thread, and on CUDA copies it on a side stream. It has no state to save."""

    def __init__(self, dataset: BatchDataset, micro_batch_size: int, dist: DistContext) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._dataset = dataset
        self._micro_batch_size = micro_batch_size
        self._dist = dist
        self._stream = torch.cuda.Stream(dist.device) if dist.device.type == "cuda" else None
        self._prefetched: dict[int, Future[tuple[Batch, list[Inputs]]]] = {}

    def _fetch(self, step: int) -> tuple[Batch, list[Inputs]]:
        batch = self._dataset.batch(step, self._dist.rank, self._dist.world_size)
        if self._stream is None:
            return batch, list(micro_batches(batch, self._micro_batch_size, self._dist))
        with torch.cuda.device(self._dist.device), torch.cuda.stream(self._stream):
            return batch, list(micro_batches(batch, self._micro_batch_size, self._dist))

    def close(self) -> None:
        """End without waiting for a batch that no step will take, which may be waiting for a bucket."""
        self._thread.shutdown(wait=False)

    def get(self, step: int) -> tuple[Batch, list[Inputs]]:
        batch, parts = self._prefetched.pop(step).result() if step in self._prefetched else self._fetch(step)
        if self._stream is not None:
            compute_stream = torch.cuda.current_stream()
            compute_stream.wait_stream(self._stream)
            for tensor in (tensor for inputs in parts for tensor in inputs.values()):
                tensor.record_stream(compute_stream)
        self._prefetched[step + 1] = self._thread.submit(self._fetch, step + 1)
        return batch, parts
