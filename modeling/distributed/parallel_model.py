"""DDP or FSDP, autocast and compilation, applied to a model from outside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn

from ...storage.run.attempts import ExecutionConfig
from ..common import ceil_div, derive_seed
from ..models.base import TrainableModel
from .context import DistContext

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class TensorShard:
    """The rows of a tensor that this rank holds: a slice of dimension 0 under FSDP, and else all of them."""

    tensor: Tensor
    first_row: int
    total_rows: int
    replica: int
    """This rank's index among those that hold the same rows."""
    replicas: int

    @classmethod
    def replicated(cls, tensor: Tensor, dist: DistContext) -> "TensorShard":
        """Describe a tensor that every rank holds whole."""
        tensor = torch.atleast_1d(tensor.detach())
        return cls(tensor, 0, len(tensor), dist.rank, dist.world_size)

    def copy_from_full(self, full: Tensor) -> None:
        """Fill this shard with its rows of the full tensor."""
        self.tensor.copy_(full[self.first_row : self.first_row + len(self.tensor)])


def to_local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor whole: detached, and on the same memory."""
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard.detach()


@contextmanager
def _cudnn_attention(allowed: bool) -> Iterator[None]:
    """Keep SDPA from cuDNN unless `allowed`. It is the fastest on an H100, but makes a plan for each new shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(was_enabled and allowed)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class ParallelModel:
    """A model as this rank runs it. Calling it calls the model under autocast, through DDP when it trains.

    Parameters on the meta device get their memory here, after any sharding, and are still uninitialised.
    `wrap_one_rank` applies DDP or FSDP even to a single rank, which needs neither.
    """

    def __init__(
        self, model: TrainableModel, dist: DistContext, execution: ExecutionConfig, *, wrap_one_rank: bool = False
    ) -> None:
        self.model = model
        self.dist = dist
        self.shard_count = execution.shards
        self.replica_count = dist.world_size // execution.shards
        self.shard_group: Any = None
        self.replica_group: Any = None  # None is all ranks
        self._dtype = DTYPES[execution.precision]
        self._compiled = False
        self._has_fixed_shapes = False
        is_wrapped = dist.world_size > 1 or wrap_one_rank
        self._uses_fsdp = is_wrapped and execution.strategy == "fsdp"
        model.use_flash = execution.attention == "flash"
        if self._uses_fsdp:
            self._apply_fsdp()
        if next(model.parameters()).is_meta:
            self._allocate()
        # The trainable parameters. They are looked up once, since during a step FSDP swaps in the gathered tensors.
        self.parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._wrapped: nn.Module = model
        if is_wrapped and not self._uses_fsdp:
            # Looking for unused parameters stops DDP from regrouping its buckets after the first step. That
            # would change the order of its sums, and a resume on three or more ranks would not be bit-exact.
            deterministic = dist.device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
            self._wrapped = nn.parallel.DistributedDataParallel(
                model,
                init_sync=False,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=deterministic and dist.world_size > 2,
            )

    def _apply_fsdp(self) -> None:
        """Shard within each group of `shard_count` ranks, and replicate across groups. Four-bit weights stay whole."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        dims = {"replica": self.replica_count, "shard": self.shard_count}
        if self.replica_count == 1:
            del dims["replica"]
        mesh = init_device_mesh(self.dist.device.type, tuple(dims.values()), mesh_dim_names=tuple(dims))
        policy = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        quantised = {parameter for parameter in self.model.parameters() if not parameter.is_floating_point()}
        for module in (*self.model.get_blocks(), self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=quantised)
        self.shard_group = mesh.get_group("shard")
        self.replica_group = mesh.get_group("replica") if self.replica_count > 1 else None

    def _allocate(self) -> None:
        """Give the parameters memory on the device. Buffers, such as a pretrained model's RoPE, keep their values."""
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        device = self.dist.device
        if self._uses_fsdp:
            self.model.to_empty(device=device)
        else:  # the same, but `empty_like` of a meta tensor would import sympy, which takes a second
            module: Any = self.model
            module._apply(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=device))
        for name, values in buffers.items():
            if not values.is_meta:  # peft's copy of the rows that it trains is meta, and only unmerging reads it
                self.model.get_buffer(name).copy_(values)

    def init_weights(self, seed: int) -> None:
        """Draw each parameter whole, from a generator seeded by its name, so that sharding changes no weight."""
        for name, parameter in self.parameters.items():
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            full = self.model.init_weight(name, parameter.shape, generator)
            if full is not None:
                self.shard(name).copy_from_full(full)

    def compile(self) -> None:
        """Compile the loss and each block's `forward`. Parameters keep their names, and FSDP's hooks stay eager.

        A block gets one graph for the run's fixed shape, and one for all others.
        """
        from torch.fx.experimental import _config as shape_config

        shape_config.use_duck_shape = False  # or sizes that happen to be equal at first would have to stay so

        def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
            variants = {is_fixed: torch.compile(function, dynamic=not is_fixed) for is_fixed in (True, False)}
            return lambda *args, **kwargs: variants[self._has_fixed_shapes](*args, **kwargs)

        for block in self.model.get_blocks():
            block.forward = compiled(block.forward)
        self.model.compiles_loss = True
        self._compiled = True

    def shard(self, name: str, state: Tensor | None = None) -> TensorShard:
        """Describe this rank's rows of a trainable parameter, or of optimizer `state` that is sharded like it."""
        return self.shard_of(self.parameters[name], state)

    def shard_of(self, parameter: Tensor, state: Tensor | None = None) -> TensorShard:
        replica, index = divmod(self.dist.rank, self.shard_count)
        first_row = min(len(parameter), index * ceil_div(len(parameter), self.shard_count))
        tensor = to_local(parameter) if state is None else state
        return TensorShard(tensor, first_row, len(parameter), replica, self.replica_count)

    def model_state(self) -> dict[str, TensorShard]:
        """Return the trainable parameters under their names in a checkpoint."""
        return {f"model/{name}": self.shard(name) for name in self.parameters}

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._wrapped if self.model.training else self.model
        autocast = torch.autocast(self.dist.device.type, self._dtype, enabled=self._dtype != torch.float32)
        with autocast, _cudnn_attention(self._has_fixed_shapes):
            return module(*args, **kwargs)

    @contextmanager
    def micro_batch(self, *, is_last: bool, has_fixed_shapes: bool) -> Iterator[None]:
        """Wrap a micro-batch's forward and backward passes. The replicas exchange gradients only in the last one.

        FSDP's shards exchange theirs each time, since holding them back would take the whole gradient's memory.
        """
        wrapped: Any = self._wrapped
        if self._uses_fsdp:
            wrapped.set_requires_all_reduce(is_last)
        self._has_fixed_shapes = has_fixed_shapes
        try:
            skips_ddp_sync = not is_last and wrapped is not self.model
            with wrapped.no_sync() if skips_ddp_sync else nullcontext(), _cudnn_attention(has_fixed_shapes):
                yield
        finally:
            self._has_fixed_shapes = False

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to eval mode without gradients. It runs uncompiled, or generating would compile for each length."""
        self.model.eval()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager") if self._compiled else nullcontext():
                yield
        finally:
            self.model.train()
            if self._uses_fsdp:  # or the root would keep its gathered weights, and miss any that are loaded next
                root: Any = self.model
                root.reshard()
