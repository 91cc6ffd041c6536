"""Reading a pretrained model's weights straight into a rank's shards, so that no rank holds them all."""

import ctypes
import mmap
from pathlib import Path

import torch
from safetensors import safe_open

from ..common import ceil_div
from ..distributed.parallel_model import ParallelModel
from ..models.loading import read_pretrained
from ..models.pretrained import HFCausalLM
from .base_model import WEIGHTS, stored_dtype


def base_dtype(folder: Path) -> torch.dtype:
    """Return the type in which most of a pretrained model's weights are stored."""
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(stored_dtype(folder), torch.float32)


def _weights_of_other_types(folder: Path) -> dict[str, torch.Tensor]:
    """Return the few tensors, such as fp32 norms in a bf16 model, that `base_dtype` might round."""
    usual = stored_dtype(folder)
    weights: dict[str, torch.Tensor] = {}
    for path in folder.glob(WEIGHTS):
        with safe_open(path, framework="pt") as file:
            names = (name for name in list(file.keys()) if file.get_slice(name).get_dtype() != usual)
            weights |= {name: file.get_tensor(name) for name in names}
    return weights


def _release(weight: torch.Tensor) -> None:
    """Unmap the whole pages of a tensor that is never used again. The kernel maps many more than are read."""
    start = ceil_div(weight.data_ptr(), mmap.PAGESIZE) * mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if weight.is_contiguous() and size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


@torch.no_grad()
def read_base_into_shards(model: HFCausalLM, folder: Path, parallel: ParallelModel, *, frozen_only: bool) -> None:
    """Fill this rank's rows of a model that was built for shards. On a resume, only the frozen weights are needed.

    If transformers is asked for the weights in their stored type, it maps the files into memory. So it does the
    renaming, and only the rows that are copied are ever read.
    """
    stored = read_pretrained(folder, model.config, dtype=base_dtype(folder))
    unrounded = _weights_of_other_types(folder)
    for name, parameter in stored.named_parameters():
        if name in unrounded and unrounded[name].shape == parameter.shape:
            parameter.data = unrounded[name]
    tables = {layer.weight for layer in (stored.get_input_embeddings(), stored.get_output_embeddings())}
    new_ids = model.new_tokens.ids
    for name, parameter in model.named_parameters():
        if frozen_only and name in parallel.parameters:
            continue
        shard = parallel.shard_of(parameter)
        # peft starts a new token's own embedding as the base's row, and LoRA's B as zero.
        base_name = model.unread_weights.get(name.replace("trainable_tokens_delta.default", "base_layer.weight"))
        shard.tensor.zero_()
        if base_name is None:
            continue
        weight = stored.get_parameter(base_name)
        rows = weight[shard.first_row : shard.first_row + len(shard.tensor)]
        shard.tensor[: len(rows)] = rows
        if weight not in tables:  # an embedding may be read twice
            _release(weight)
        elif new_ids:  # the shard is of a whole table, or else of peft's own rows for the added tokens
            offset = (new_ids.start if name in model.unread_weights else 0) - shard.first_row
            for row, values in enumerate(model.new_tokens.first_rows(weight), offset):
                if 0 <= row < len(shard.tensor):
                    shard.tensor[row] = values
    persistent = stored.state_dict()
    for name, buffer in model.base.named_buffers():
        if name in persistent:
            buffer.copy_(persistent[name])
