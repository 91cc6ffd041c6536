"""A rank's place among the processes of a run, and the collectives through which the ranks agree."""

import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_TIMEOUT = timedelta(days=1)  # ending a hang is the supervisor's job, since it can name the rank


@dataclass(frozen=True)
class DistContext:
    """The rank, its device and its process groups. The defaults describe a single process on CPU."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    """The number of ranks on this node."""
    cpu_group: Any = None
    """A gloo group, through which the ranks agree without waiting for their GPUs."""
    checkpoint_group: Any = None
    """A second gloo group, for the thread that writes checkpoints."""

    @classmethod
    def from_torchrun(cls, device_type: str, rendezvous_file: Path | None) -> "DistContext":
        """Join the ranks that torchrun started. With `rendezvous_file` they meet there, and open no TCP store."""
        rank = int(os.environ["RANK"])
        world_size = int(os.environ["WORLD_SIZE"])
        device = torch.device("cpu")
        if device_type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        store = dist.FileStore(str(rendezvous_file), world_size) if rendezvous_file else None  # type: ignore[attr-defined]
        backend = "nccl" if device_type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_TIMEOUT)
        cpu_group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        checkpoint_group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        return cls(device, rank, world_size, int(os.environ["LOCAL_WORLD_SIZE"]), cpu_group, checkpoint_group)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor on the device over all ranks, in place, and return it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any_rank(self, flag: bool) -> bool:
        """Return whether the flag is set on any rank. All ranks must call it."""
        if self.world_size == 1:
            return flag
        votes = torch.tensor([flag], dtype=torch.int32)
        dist.all_reduce(votes, group=self.cpu_group)
        return bool(votes)

    def all_gather_object(self, value: T, group: Any = None) -> list[T]:
        """Return every rank's value, in rank order. It is also a barrier."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=group or self.cpu_group)
        return values

    def from_rank_0(self, value: T) -> T:
        """Return rank 0's value on every rank."""
        return self.all_gather_object(value)[0]
