"""Setting up this process for its device, and what each `auto` of `compute` becomes."""

import ctypes
import os
import platform
import re
import time
from functools import cache
from importlib import import_module

import torch

from ...errors import InputError, how_to_install
from ...recipes.model import GPTConfig, ModelConfig, masks_documents
from ...recipes.schema import Recipe
from ...recipes.training import ComputeConfig, Precision
from ...storage.run.attempts import ExecutionConfig
from ..common import ceil_div, cpu_count
from ..nn.moe import can_group
from .machines import Machines, data_sheet_teraflops
from .memory import MemoryModel
from .parallel_model import DTYPES

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_MAX_UNSHARDED_SHARE = 0.4


@cache
def peak_flops(device: torch.device, precision: Precision, threads: int) -> float:
    """Return the device's peak FLOP/s, for MFU: from its data sheet, or else measured on a large matmul.

    `threads` is only part of the cache's key.
    """
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu and precision != "fp32" else ""
    if teraflops := data_sheet_teraflops(name):
        return teraflops * 1e12
    size = 4096 if on_gpu else 1024
    square = torch.ones(size, size, device=device, dtype=DTYPES[precision] if on_gpu else torch.float32)
    seconds: list[float] = []
    while sum(seconds) < 0.3 or len(seconds) < 3:
        began = time.perf_counter()
        (square @ square)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def configure_torch(compute: ComputeConfig, execution: ExecutionConfig) -> None:
    """Set this process's threads, TF32 and cap on GPU memory."""
    torch.set_num_threads(execution.threads)
    if execution.device == "cuda":
        torch.set_float32_matmul_precision("high" if compute.tf32 else "highest")
        torch.cuda.set_per_process_memory_fraction(compute.memory_share)


def configure_allocator(strategy: str) -> None:
    """Tune glibc's malloc for large CPU tensors, unless the user has done so through its variables.

    By default it hands each one back to the kernel, and faults its pages in again at every step, so under DDP it
    keeps them. FSDP's gathered weights come and go, and would fragment a heap that is never handed back.
    """
    if platform.libc_ver()[0] == "glibc" and not any(re.match("MALLOC_(MMAP|TRIM)", name) for name in os.environ):
        settings = {_M_MMAP_THRESHOLD: 2**17} if strategy == "fsdp" else {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
        for parameter, value in settings.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def _why_no_flash(machines: Machines, precision: Precision, recipe: Recipe) -> str | None:
    """Return why flash-attn cannot be used here, or None if it can."""
    config = recipe.model
    assert isinstance(config, GPTConfig)
    if not machines.has_bf16:
        return "flash-attn needs an Ampere GPU or a later one"
    if precision == "fp32" or config.head_dim > 256:
        return "flash-attn needs bf16 or fp16, and heads of a width up to 256"
    if machines.is_named and recipe.compute.attention == "flash":
        return None
    try:  # flash-attn 4 installs under the same name, without this function
        import_module("flash_attn").flash_attn_func  # noqa: B018
    except (ImportError, AttributeError):
        return f"flash-attn 2 is not installed: {how_to_install('flash')}"
    return None


def resolve_precision(compute: ComputeConfig, machines: Machines) -> Precision:
    if machines.device == "cpu":
        return "fp32" if compute.precision == "auto" else compute.precision
    if compute.precision == "bf16" and not machines.has_bf16:
        raise InputError("compute.precision: this GPU has no bf16; set it to `fp16` or `auto`")
    return ("bf16" if machines.has_bf16 else "fp16") if compute.precision == "auto" else compute.precision


def _compiles_whole(config: ModelConfig, precision: Precision) -> bool:
    """Whether each block makes one graph. Experts do only through grouped matmuls."""
    if isinstance(config, GPTConfig):
        return not config.moe or can_group(DTYPES[precision], config.width, config.expert_width)
    return config.kind == "cognet"


def resolve_execution(recipe: Recipe, machines: Machines, memory: MemoryModel) -> ExecutionConfig:
    """Resolve each `auto`. The same recipe on the same machines always gives the same choices."""
    compute = recipe.compute
    config = recipe.model
    device = machines.device
    ranks = machines.ranks
    precision = resolve_precision(compute, machines)
    compilable = _compiles_whole(config, precision) and recipe.task_spec.static_shapes
    choices = {
        "precision": precision,
        # A larger one falls out of a CPU's cache. On a GPU, the trainer searches upwards from 1.
        "micro_batch_size": max(1, 2048 // config.context) if device == "cpu" else 1,
        "threads": max(1, cpu_count() // machines.local_ranks),
        "compile": device == "cuda" and compilable and (recipe.train.steps or 200) >= 200,
        # SDPA's own flash kernels take no mask.
        "attention": "flash" if masks_documents(config) and not _why_no_flash(machines, precision, recipe) else "sdpa",
    }
    max_rows = recipe.train.batch_size
    if recipe.task_spec.sample_unit == "batch":  # its budget of tokens already bounds the memory
        max_rows = choices["micro_batch_size"] = recipe.train.batch_tokens
    resources = {
        "device": device,
        "ranks": ranks,
        "strategy": "ddp",
        "recompute": compute.activation_checkpointing,
        "gpu_bytes": int(machines.memory * compute.memory_share) if device == "cuda" else 0,
    }
    choices |= {key: getattr(compute, key) for key in choices if getattr(compute, key) != "auto"}
    execution = ExecutionConfig.model_validate(resources | choices)
    execution.micro_batch_size = min(execution.micro_batch_size, ceil_div(max_rows, ranks))

    if execution.attention == "flash" and (problem := _why_no_flash(machines, execution.precision, recipe)):
        raise InputError(f"compute.attention: {problem}; or set it to `sdpa`")
    if not _should_shard(recipe, machines, memory, execution):
        return execution
    options = [execution.model_copy(update={"strategy": "fsdp", "shards": n}) for n in _shard_counts(compute, machines)]
    return next((option for option in options if memory.fits(option, machines.memory)), options[-1])


def _should_shard(recipe: Recipe, machines: Machines, memory: MemoryModel, unsharded: ExecutionConfig) -> bool:
    """`auto` shards if the weights, gradients and optimizer take over 40% of a device, or a step would not fit."""
    compute = recipe.compute
    is_asked = compute.strategy == "fsdp" or compute.shards not in ("auto", 1)
    if recipe.train.optimizer.kind == "adamw8bit":
        if is_asked:
            raise InputError(
                "train.optimizer.kind: `adamw8bit` cannot be sharded; use `adamw`, or compute.strategy: ddp"
            )
        return False
    if is_asked or compute.strategy == "ddp" or compute.shards == 1 or machines.ranks == 1:
        return is_asked
    state = memory.resident(unsharded) + memory.gradients(unsharded)
    return state > _MAX_UNSHARDED_SHARE * machines.memory or not memory.fits(unsharded, machines.memory)


def _shard_counts(compute: ComputeConfig, machines: Machines) -> list[int]:
    """Return the numbers of shards to choose from, fewest first: whole nodes, since their own links are fast."""
    if compute.shards == "auto":
        counts = range(machines.local_ranks, machines.ranks + 1, machines.local_ranks)
        return [count for count in counts if count > 1 and machines.ranks % count == 0] or [1]
    if machines.ranks % compute.shards:
        raise InputError(f"compute.shards: {compute.shards} does not divide the {machines.ranks} rank(s)")
    return [compute.shards]


def searches_micro_batch(recipe: Recipe, execution: ExecutionConfig) -> bool:
    """Whether the micro-batch is the largest that fits the device, and not the one that `resolve_execution` gives."""
    is_free = recipe.compute.micro_batch_size == "auto" and recipe.task_spec.sample_unit != "batch"
    return is_free and execution.device == "cuda"
