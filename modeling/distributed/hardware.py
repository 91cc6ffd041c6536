"""What each `auto` of `compute` becomes, setting up a process for it, and the peak speed of its device."""

import ctypes
import os
import platform
import re
import time
from functools import cache
from importlib import import_module
from typing import Literal

import torch

from ...errors import InputError, how_to_install
from ...recipes.model import GPTConfig, masks_documents
from ...recipes.schema import Recipe
from ...recipes.training import ComputeConfig, Precision
from ...storage.run.attempts import ExecutionConfig
from ..common import ceil_div, cpu_count
from ..nn.moe import can_group
from .machines import Machines, data_sheet_teraflops
from .memory import MemoryModel
from .parallel_model import DTYPES

_CPU_MICRO_BATCH_TOKENS = 2048  # a larger micro-batch falls out of the cache
_MIN_STEPS_TO_COMPILE = 200
_MAX_UNSHARDED_SHARE = 0.4
# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


def resolve_execution(recipe: Recipe, machines: Machines, memory: MemoryModel) -> ExecutionConfig:
    """Resolve each `auto`. The same recipe on the same machines always gives the same choices."""
    compute = recipe.compute
    precision = machines.default_precision if compute.precision == "auto" else compute.precision
    if precision == "bf16" and machines.device == "cuda" and not machines.has_bf16:
        raise InputError("compute.precision: this GPU has no bf16; set it to `fp16` or `auto`")
    unsharded = ExecutionConfig(
        device=machines.device,
        ranks=machines.ranks,
        strategy="ddp",
        precision=precision,
        micro_batch_size=_micro_batch_size(recipe, machines),
        threads=max(1, cpu_count() // machines.local_ranks) if compute.threads == "auto" else compute.threads,
        compile=_is_worth_compiling(recipe, machines, precision) if compute.compile == "auto" else compute.compile,
        attention=_attention(recipe, machines, precision),
        recompute=compute.activation_checkpointing,
        gpu_bytes=int(machines.memory * compute.memory_share) if machines.device == "cuda" else 0,
    )
    if not _should_shard(recipe, machines, memory, unsharded):
        return unsharded
    options = [unsharded.model_copy(update={"strategy": "fsdp", "shards": n}) for n in _shard_counts(compute, machines)]
    return next((option for option in options if memory.leaves_room(option, machines)), options[-1])


def searches_micro_batch(recipe: Recipe, execution: ExecutionConfig) -> bool:
    """Whether the trainer replaces the micro-batch of `resolve_execution` by the largest that fits the GPU."""
    return recipe.compute.micro_batch_size == "auto" and recipe.task != "translation" and execution.device == "cuda"


def expected_execution(recipe: Recipe, machines: Machines, memory: MemoryModel) -> ExecutionConfig:
    """Resolve each `auto`, and predict the trainer's search: the fewest micro-batches whose rows fit."""
    execution = resolve_execution(recipe, machines, memory)
    if not searches_micro_batch(recipe, execution):
        return execution
    rows = ceil_div(recipe.train.batch_size, execution.ranks)
    sizes = sorted({ceil_div(rows, count) for count in range(1, min(rows, 4096) + 1)}, reverse=True)
    options = (execution.model_copy(update={"micro_batch_size": size}) for size in sizes)
    return next((option for option in options if memory.leaves_room(option, machines)), execution)


def _micro_batch_size(recipe: Recipe, machines: Machines) -> int:
    """Return the rows of a micro-batch. For `auto` on a GPU it is 1, from which the trainer searches upwards."""
    is_translation = recipe.task == "translation"
    all_rows = ceil_div(recipe.train.batch_tokens if is_translation else recipe.train.batch_size, machines.ranks)
    if recipe.compute.micro_batch_size != "auto":
        return min(all_rows, recipe.compute.micro_batch_size)
    if is_translation:  # `batch_tokens` already bounds the memory
        return all_rows
    return min(all_rows, max(1, _CPU_MICRO_BATCH_TOKENS // recipe.model.context)) if machines.device == "cpu" else 1


def _is_worth_compiling(recipe: Recipe, machines: Machines, precision: Precision) -> bool:
    """`auto` compiles a long run of fixed shapes on a GPU, if each block makes one graph."""
    config = recipe.model
    is_short = (recipe.train.steps or _MIN_STEPS_TO_COMPILE) < _MIN_STEPS_TO_COMPILE
    if machines.device == "cpu" or is_short or not recipe.task_spec.static_shapes:
        return False
    if isinstance(config, GPTConfig):  # a loop over the experts would break the graph
        return not config.moe or can_group(DTYPES[precision], config.width, config.expert_width)
    return config.kind == "cognet"


def _attention(recipe: Recipe, machines: Machines, precision: Precision) -> Literal["sdpa", "flash"]:
    """`auto` takes flash-attn only to mask documents, since SDPA's own flash kernels take no mask."""
    asked = recipe.compute.attention
    if asked == "auto":
        return "flash" if masks_documents(recipe.model) and not _why_no_flash(recipe, machines, precision) else "sdpa"
    if asked == "flash" and (problem := _why_no_flash(recipe, machines, precision)):
        raise InputError(f"compute.attention: {problem}; or set it to `sdpa`")
    return asked


def _why_no_flash(recipe: Recipe, machines: Machines, precision: Precision) -> str | None:
    """Return why flash-attn cannot be used here, or None if it can."""
    assert isinstance(recipe.model, GPTConfig)
    if not machines.has_bf16:
        return "flash-attn needs an Ampere GPU or a later one"
    if precision == "fp32" or recipe.model.head_dim > 256:
        return "flash-attn needs bf16 or fp16, and heads of a width up to 256"
    if machines.is_named and recipe.compute.attention == "flash":
        return None
    try:  # flash-attn 4 installs under the same name, without this function
        import_module("flash_attn").flash_attn_func  # noqa: B018
    except (ImportError, AttributeError):
        return f"flash-attn 2 is not installed: {how_to_install('flash')}"
    return None


def _should_shard(recipe: Recipe, machines: Machines, memory: MemoryModel, unsharded: ExecutionConfig) -> bool:
    """`auto` shards if the weights, gradients and optimizer take over 40% of a device, or a step would not fit."""
    compute = recipe.compute
    is_8_bit = recipe.train.optimizer.kind == "adamw8bit"
    is_asked = compute.strategy == "fsdp" or compute.shards not in ("auto", 1)
    if is_asked and is_8_bit:
        raise InputError("train.optimizer.kind: `adamw8bit` cannot be sharded; use `adamw`, or compute.strategy: ddp")
    if is_asked or is_8_bit or compute.strategy == "ddp" or compute.shards == 1 or machines.ranks == 1:
        return is_asked
    is_large = memory.state(unsharded) > _MAX_UNSHARDED_SHARE * machines.memory
    return is_large or not memory.leaves_room(unsharded, machines)


def _shard_counts(compute: ComputeConfig, machines: Machines) -> list[int]:
    """Return the numbers of shards to choose from, fewest first: whole nodes, since links inside a node are fast."""
    if compute.shards == "auto":
        counts = range(machines.local_ranks, machines.ranks + 1, machines.local_ranks)
        return [count for count in counts if count > 1 and machines.ranks % count == 0] or [1]
    if machines.ranks % compute.shards:
        raise InputError(f"compute.shards: {compute.shards} does not divide the {machines.ranks} rank(s)")
    return [compute.shards]


def configure_torch(compute: ComputeConfig, execution: ExecutionConfig) -> None:
    """Set this process's threads, TF32 and cap on GPU memory."""
    torch.set_num_threads(execution.threads)
    if execution.device == "cuda":
        torch.set_float32_matmul_precision("high" if compute.tf32 else "highest")
        torch.cuda.set_per_process_memory_fraction(compute.memory_share)


def configure_allocator(strategy: str) -> None:
    """Tune glibc's malloc for large CPU tensors, unless the user has done so through its variables.

    By default malloc returns each large block to the kernel, so every step faults its pages in again. Under DDP we
    keep them. Under FSDP we do not: its gathered weights come and go, and would fragment a heap that never shrinks.
    """
    if platform.libc_ver()[0] == "glibc" and not any(re.match("MALLOC_(MMAP|TRIM)", name) for name in os.environ):
        settings = {_M_MMAP_THRESHOLD: 2**17} if strategy == "fsdp" else {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
        for parameter, value in settings.items():
            ctypes.CDLL(None).mallopt(parameter, value)


@cache
def peak_flops(device: torch.device, precision: Precision, threads: int) -> float:
    """Return a device's peak FLOP/s: from its data sheet, or else measured on a large matmul.

    `threads` is only part of the cache's key.
    """
    on_gpu = device.type == "cuda"
    if on_gpu and precision != "fp32" and (teraflops := data_sheet_teraflops(torch.cuda.get_device_name(device))):
        return teraflops * 1e12
    size = 4096 if on_gpu else 1024
    square = torch.ones(size, size, device=device, dtype=DTYPES[precision] if on_gpu else torch.float32)
    seconds: list[float] = []
    while sum(seconds) < 0.3 or len(seconds) < 3:
        began = time.perf_counter()
        (square @ square)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def total_peak_flops(machines: Machines, precision: Precision) -> float:
    """Return the peak FLOP/s of all the machines together. Only this machine can be measured."""
    if machines.teraflops:  # TF32 has half the speed of bf16
        return machines.ranks * machines.teraflops * 1e12 / (2 if precision == "fp32" else 1)
    devices = machines.ranks if machines.device == "cuda" else machines.nodes  # a CPU is measured on all its cores
    return devices * peak_flops(torch.device(machines.device), precision, cpu_count())
