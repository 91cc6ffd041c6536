"""The first of some simulated H100s. Its tensors have shapes and types, and every value that is read back is 1.

It rests on private parts of torch, and `pretend_cuda.cpp` must have been loaded before torch was.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses import fake_tensor
from torch.distributed import device_mesh
from torch.distributed._tools.fake_collectives import CollectiveOp, collective_ops
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from lmkiln.modeling.distributed.machines import GPUS

aten = torch.ops.aten


def gpu_tensors(tree):
    fakes = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, fake_tensor.FakeTensor))
    return [fake for fake in fakes if fake.fake_device.type == "cuda"]  # `is_cuda` would go through the dispatcher


def bytes_sent(op, args):
    """What this rank sends in a collective, if the ranks pass the data round a ring."""
    ranks = CollectiveOp.get_process_group(op, args).size()
    sizes = [sum(tensor.nbytes for tensor in gpu_tensors(arg)) for arg in args]
    size = sizes[1] if "alltoall" in op.__name__ else max(sizes)
    return size * (ranks - 1) // ranks * (2 if "allreduce" in op.__name__ else 1)


class Meter(TorchDispatchMode):
    """Follows the bytes that are allocated, and counts `flops`, `sent` (bytes) and `waits` (of the host)."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.attention_calls = set()
        self.allocated = 0
        self.peak = 0
        self._sizes = {}

    def reset_peak(self):
        self.peak = self.allocated

    def track(self, storage):
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._resize, key, None)
        self._resize(key, storage.nbytes())

    def _resize(self, key, size):
        self.allocated += (size or 0) - self._sizes.pop(key, 0)
        self.peak = max(self.peak, self.allocated)
        if size is not None:
            self._sizes[key] = size

    def read_back(self, tensor):
        self.counts["waits"] += tensor.is_cuda
        return np.ones(tuple(tensor.shape), float if tensor.is_floating_point() else int).tolist()

    def attention(
        self, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
    ):
        """SDPA, supposing that a fused kernel takes the call. It notes what the kernel would have to offer."""
        if torch.is_autocast_enabled("cuda"):
            query, key, value = (tensor.to(torch.get_autocast_dtype("cuda")) for tensor in (query, key, value))
        flags = {"cudnn": torch.backends.cuda.cudnn_sdp_enabled(), "grouped": enable_gqa, "mask": attn_mask is not None}
        self.attention_calls.add(" ".join(name for name, is_set in flags.items() if is_set))
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.prim.device.default:  # over half of all calls
            return op(*args)
        if DTensor in types:  # it calls again, with the local tensors
            return NotImplemented
        kwargs = kwargs or {}
        packet = op.overloadpacket
        if packet is aten._local_scalar_dense and gpu_tensors(args):
            return self.read_back(args[0].reshape(()))
        result = op(*args, **kwargs)
        for tensor in gpu_tensors(result):
            self.track(tensor.untyped_storage())
        is_counted = packet in (aten._to_copy, aten.copy_, aten._grouped_mm) or packet in flop_registry
        if not ((is_counted or op in collective_ops) and gpu_tensors(args)):
            return result
        if packet in (aten._to_copy, aten.copy_):
            self.counts["waits"] += not result.is_cuda
        elif op in collective_ops:
            self.counts["sent"] += bytes_sent(op, args)
        elif packet is aten._grouped_mm:
            self.counts["flops"] += 2 * args[0].numel() * args[1].shape[-1]
        elif packet in flop_registry:
            self.counts["flops"] += flop_registry[packet](*args, **kwargs, out_val=result)
        return result


class Inert:
    """A stream or an event."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return Inert


def answering(value):
    return lambda *args, **kwargs: value


@contextmanager
def simulated_h100s(ranks, local_ranks):
    """Make this thread rank 0 of so many, and yield its Meter."""
    meter = Meter()
    gpu = SimpleNamespace(name="NVIDIA H100 80GB HBM3", total_memory=GPUS["H100"].memory, major=9, minor=0)
    stream = Inert()
    facts = {
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        **dict.fromkeys(["_lazy_init", "empty_cache", "manual_seed", "set_device", "set_rng_state"]),
        **dict.fromkeys(["stream", "device"], nullcontext()),
        "set_per_process_memory_fraction": None,
        "current_device": 0,
        "current_stream": stream,
        "device_count": local_ranks,
        "get_device_properties": gpu,
        "get_device_name": gpu.name,
        "get_device_capability": (gpu.major, gpu.minor),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    }
    real_resize = torch.UntypedStorage.resize_

    def resize(storage, size):  # FSDP frees its gathered weights so, without the dispatcher
        real_resize(storage, size)
        meter.track(storage)

    real_mesh = fake_tensor.unset_fake_temporarily()(device_mesh.init_device_mesh)
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(fake_tensor.FakeTensorMode(allow_non_fake_inputs=True))  # before CUDA seems to be there
        replacements = {
            torch.cuda: {name: answering(value) for name, value in facts.items()}
            | {"Stream": Inert, "Event": Inert, "reset_peak_memory_stats": meter.reset_peak}
            | {"memory_allocated": lambda: meter.allocated, "max_memory_allocated": lambda: meter.peak},
            torch.accelerator: {"is_available": answering(False), "current_stream": answering(stream)},
            torch.nn.functional: {"scaled_dot_product_attention": meter.attention},
            torch.UntypedStorage: {"resize_": resize},
            device_mesh: {"init_device_mesh": real_mesh},
            fake_tensor: {"init_gpu_context": answering(None)},
            fake_tensor.FakeTensor: {
                "tolist": lambda tensor: meter.read_back(tensor),
                "pin_memory": lambda tensor: tensor,
                "record_stream": answering(None),
            },
        }
        for owner, attributes in replacements.items():
            stack.enter_context(mock.patch.multiple(owner, **attributes))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield stack.enter_context(meter)
