"""What this machine has, what a model needs of it, and the choices that `auto` makes from the two."""

import os

import torch

from ..errors import InputError
from ..recipes.model import Gpt
from ..recipes.schema import Recipe
from ..recipes.training import Compute, Precision
from ..storage.attempts import Layout
from .decoder import skeleton
from .machine import cores

# Dense bf16 TFLOP/s from the makers' data sheets. The first name that matches counts.
_PEAKS = {"B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_STATE_BYTES = 16  # for each parameter: itself, its gradient and two moments, all in fp32


def devices(compute: Compute) -> tuple[str, int]:
    """The kind of device, and how many ranks this node starts."""
    gpus = torch.cuda.device_count()
    if compute.device == "cpu" or (compute.device == "auto" and not gpus):
        return "cpu", 1 if compute.devices == "auto" else compute.devices
    if not gpus:
        raise InputError(f"compute.device: torch {torch.__version__} finds no GPU here; set it to `cpu` or `auto`")
    if compute.devices != "auto" and compute.devices > gpus:
        raise InputError(f"compute.devices: {compute.devices} GPUs are asked for, and this machine has {gpus}")
    return "cuda", gpus if compute.devices == "auto" else compute.devices


def memory_per_rank(device: str, local_ranks: int) -> int:
    if device == "cuda":
        return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // local_ranks


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((teraflops * 1e12 for model, teraflops in _PEAKS.items() if model in name), None)


def _precision(compute: Compute, device: str) -> Precision:
    if device == "cpu":
        return "fp32" if compute.precision == "auto" else compute.precision
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if compute.precision == "bf16" and not has_bf16:
        raise InputError("compute.precision: this GPU has no bf16; set it to `fp16` or `auto`")
    return ("bf16" if has_bf16 else "fp16") if compute.precision == "auto" else compute.precision


def _row_bytes(spec: Gpt, precision: Precision, recompute: bool) -> int:
    """A rough count of the activations that one sequence keeps for the backward pass."""
    block = (12 * spec.width + 4 * spec.hidden_width) * (4 if precision == "fp32" else 2) + 16 * spec.width
    return spec.context * (block + spec.layers * 4 * spec.width if recompute else spec.layers * block)


def _state_bytes(parameters: int, strategy: str, local_ranks: int) -> int:
    return parameters * _STATE_BYTES // (local_ranks if strategy == "fsdp" else 1)


def memory_needed(recipe: Recipe, spec: Gpt, layout: Layout) -> int:
    """An estimate, for one rank."""
    state = _state_bytes(skeleton(spec).parameter_count(), layout.strategy, layout.ranks // recipe.compute.nodes)
    return state + layout.micro_batch_size * _row_bytes(spec, layout.precision, recipe.compute.activation_checkpointing)


def choose_layout(recipe: Recipe, spec: Gpt, before: Layout | None = None) -> Layout:
    """Decide each `auto`. On the same devices as `before` its choices stand, since they affect the rounding."""
    compute = recipe.compute
    device, local_ranks = devices(compute)
    ranks = local_ranks * compute.nodes
    parameters, memory = skeleton(spec).parameter_count(), memory_per_rank(device, local_ranks)
    strategy = "fsdp" if local_ranks > 1 and parameters * _STATE_BYTES > 0.4 * memory else "ddp"
    strategy = strategy if compute.strategy == "auto" else compute.strategy
    precision = _precision(compute, device)

    room = 0.7 * memory - _state_bytes(parameters, strategy, local_ranks)
    fitting = int(room // _row_bytes(spec, precision, compute.activation_checkpointing))
    if device == "cpu":  # beyond this, activations only fall out of the cache
        fitting = min(fitting, 2048 // spec.context)
    chosen = {
        "strategy": strategy,
        "precision": precision,
        "micro_batch_size": max(1, fitting),
        "threads": max(1, cores() // local_ranks),
    }
    if before and (before.device, before.ranks) == (device, ranks):
        chosen = {key: getattr(before, key) for key in chosen}
        if device == "cuda" and chosen["precision"] == "bf16":  # as many GPUs may be older ones
            chosen["precision"] = precision
    chosen |= {key: getattr(compute, key) for key in chosen if getattr(compute, key) != "auto"}
    layout = Layout.model_validate({"device": device, "ranks": ranks, **chosen})
    layout.micro_batch_size = min(layout.micro_batch_size, -(-recipe.train.batch_size // ranks))
    return layout
