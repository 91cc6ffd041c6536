"""The machines that a run may have: this one, or ones that `plan --on` names."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from ...errors import InputError
from ...recipes.training import ComputeConfig, Precision
from ...storage.run.attempts import ExecutionConfig
from ..common import host_memory

GPUS_PER_NODE = 8
_MIB = 2**20


class GPU(NamedTuple):
    """A GPU's memory as its driver reports it, and its dense half-precision speed from the maker's data sheet."""

    memory: int
    teraflops: float
    has_bf16: bool = True


GPUS = {
    "B200": GPU(183_359 * _MIB, 2250),
    "H200": GPU(143_771 * _MIB, 989),
    "H100": GPU(81_559 * _MIB, 989),
    "A100-80GB": GPU(81_920 * _MIB, 312),
    "A100-40GB": GPU(40_960 * _MIB, 312),
    "L40S": GPU(46_068 * _MIB, 362),
    "RTX4090": GPU(24_564 * _MIB, 165),
    "A10G": GPU(23_028 * _MIB, 70),
    "L4": GPU(23_034 * _MIB, 121),
    "T4": GPU(15_360 * _MIB, 65, has_bf16=False),
}
_TERAFLOPS_BY_DEVICE_NAME = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "RTX 4090": 165} | {
    name.partition("-")[0]: gpu.teraflops for name, gpu in GPUS.items()
}
_ALIASES = {"A100": "A100-80GB", "4090": "RTX4090"}
_MEMORY_AND_SPEED = re.compile(r"(\d{1,4}(?:\.\d+)?)GB,(\d{1,6}(?:\.\d+)?)TFLOPS")


@dataclass(frozen=True)
class Machines:
    """A run's nodes, which are all alike."""

    device: Literal["cpu", "cuda"]
    name: str
    """The GPU's name, or `CPU`."""
    nodes: int
    local_ranks: int
    memory: int
    """The bytes of one GPU, or of one CPU rank's share of its host."""
    has_bf16: bool = False
    """Whether it is a GPU of Ampere's generation or a later one."""
    teraflops: float | None = None
    """The speed of one GPU, if its data sheet is known."""
    is_named: bool = False
    """Whether `--on` named them. Then nothing is known of the packages that they have."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.local_ranks

    @property
    def default_precision(self) -> Precision:
        if self.device == "cpu":
            return "fp32"
        return "bf16" if self.has_bf16 else "fp16"

    def memory_under(self, execution: ExecutionConfig) -> int:
        """Return the bytes that one rank may use."""
        return execution.gpu_bytes or self.memory

    def __str__(self) -> str:
        return f"{self.ranks}x{self.name}" if self.device == "cuda" else "this machine's CPU"


def resolve_devices(compute: ComputeConfig) -> tuple[str, int]:
    """Return the device type, and how many ranks this node starts."""
    gpus = torch.cuda.device_count()
    if compute.device == "cpu" or (compute.device == "auto" and not gpus):
        return "cpu", 1 if compute.devices == "auto" else compute.devices
    if not gpus:
        raise InputError(f"compute.device: torch {torch.__version__} finds no GPU here; set it to `cpu` or `auto`")
    if compute.devices != "auto" and compute.devices > gpus:
        raise InputError(f"compute.devices: {compute.devices} GPUs are asked for, and this machine has {gpus}")
    return "cuda", gpus if compute.devices == "auto" else compute.devices


def data_sheet_teraflops(device_name: str) -> float | None:
    """Return the speed of a GPU that CUDA calls, say, `NVIDIA A100-SXM4-80GB`."""
    known = _TERAFLOPS_BY_DEVICE_NAME.items()
    return next((teraflops for name, teraflops in known if re.search(rf"\b{name}\b", device_name)), None)


def gpu_has_bf16() -> bool:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).major >= 8


def these_machines(compute: ComputeConfig) -> Machines:
    """Describe `compute.nodes` machines like this one."""
    device, local_ranks = resolve_devices(compute)
    if device == "cpu":
        return Machines("cpu", "CPU", compute.nodes, local_ranks, host_memory() // local_ranks)
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    teraflops = data_sheet_teraflops(gpu.name)
    return Machines("cuda", gpu.name, compute.nodes, local_ranks, gpu.total_memory, gpu_has_bf16(), teraflops)


def named_machines(text: str, nodes: int) -> Machines:
    """Parse each node's GPUs, such as `8xH100` or `2x48GB,360TFLOPS`. If `nodes` is 1, `64xH100` is eight nodes."""
    match = re.fullmatch(r"(?:([1-9]\d{0,3})X)?(.*)", re.sub(r"\s", "", text.upper()))
    assert match is not None
    count = int(match[1] or 1)
    spellings = {name.replace("-", ""): name for name in GPUS} | _ALIASES
    name = spellings.get(match[2].replace("-", ""), match[2])
    figures = _MEMORY_AND_SPEED.fullmatch(name)
    gpu = GPU(int(float(figures[1]) * 1e9), float(figures[2])) if figures else GPUS.get(name)
    if not (gpu and gpu.memory and gpu.teraflops):
        raise InputError(
            f"--on: give a number of GPUs and one of {', '.join(GPUS)}, as in 8xH100; "
            "or each one's memory and bf16 speed, as in 2x48GB,360TFLOPS"
        )
    if nodes == 1 and count % GPUS_PER_NODE == 0:
        nodes = count // GPUS_PER_NODE
        count = GPUS_PER_NODE
    return Machines("cuda", name, nodes, count, gpu.memory, gpu.has_bf16, gpu.teraflops, is_named=True)
