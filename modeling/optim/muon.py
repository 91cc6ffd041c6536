"""Muon (Jordan and others, 2024): Nesterov momentum, orthogonalised by a Newton-Schulz iteration."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed
from torch import Tensor

from ...recipes.training import OptimizerConfig
from ..common import ceil_div
from ..distributed.machines import gpu_has_bf16
from ..distributed.parallel_model import ParallelModel, TensorShard, to_local

# The elements that a rank orthogonalises at once: on CPU few enough to stay near the cache.
_BATCH_ELEMENTS = {"cpu": 2**18, "cuda": 2**25}


def newton_schulz(matrices: Tensor) -> Tensor:
    """Return `matrices` (..., M, N) with their singular values brought near 1, by five quintic steps."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if tall else matrices).reshape(-1, *sorted(matrices.shape[-2:]))  # wide, for a small Gram matrix
    x = (x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32) + 1e-7)).to(x.dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).reshape(matrices.shape)


class Muon:
    """Muon on the named matrices, with decoupled weight decay. A stack of experts (E, M, N) counts as E matrices.

    Momentum is sharded like the weights. Updates of one shape are batched, and each is orthogonalised by one owner.
    """

    def __init__(self, model: ParallelModel, names: Iterable[str], config: OptimizerConfig) -> None:
        self._model = model
        self._config = config
        self._momenta = {name: torch.zeros_like(to_local(model.parameters[name])) for name in names}
        device_type = model.dist.device.type
        # Most CPUs take far longer in bf16.
        self._dtype = torch.bfloat16 if device_type == "cuda" and gpu_has_bf16() else torch.float32
        names_by_shape: defaultdict[torch.Size, list[str]] = defaultdict(list)
        for name in self._momenta:
            names_by_shape[model.parameters[name].shape].append(name)
        self._batches: list[list[str]] = []
        for shape, alike in names_by_shape.items():
            size = max(1, _BATCH_ELEMENTS[device_type] * model.dist.world_size // shape.numel())
            if len(shape) == 2:  # so that every rank owns as many
                size = ceil_div(size, model.dist.world_size) * model.dist.world_size
            self._batches += [alike[start : start + size] for start in range(0, len(alike), size)]

    def state(self) -> dict[str, TensorShard]:
        return {f"{name}/momentum": self._model.shard(name, momentum) for name, momentum in self._momenta.items()}

    def step(self, grads: dict[str, Tensor], lr: float, grad_divisor: Tensor, skip: Tensor) -> None:
        beta = float(self._config.momentum)
        active = (~skip).float()  # a factor of 0 skips the step without a branch on the host
        kept_share = 1 - lr * float(self._config.weight_decay) * active
        for names in self._batches:
            shape = self._model.parameters[names[0]].shape
            # FSDP cuts a matrix into rows, but leaves each expert of a stack whole. Rows of zeros change no result.
            is_cut = len(shape) == 2
            rows = len(self._momenta[names[0]])
            padded_rows = ceil_div(shape[0], self._model.shard_count) if is_cut else rows
            stack = active.new_zeros(len(names), padded_rows, *shape[1:], dtype=self._dtype)
            updates = stack[:, :rows]
            for name, update in zip(names, updates, strict=True):
                grad = grads[name].div_(grad_divisor).masked_fill_(skip, 0)
                momentum = self._momenta[name].lerp_(grad, (1 - beta) * active)
                update.copy_(grad.lerp_(momentum, beta))  # Nesterov's look-ahead
            self._orthogonalise(stack.flatten(0, -3), is_cut)
            for name, update in zip(names, updates, strict=True):
                weight = to_local(self._model.parameters[name]).mul_(kept_share)
                weight.addcmul_(update, active, value=-lr * max(1, shape[-2] / shape[-1]) ** 0.5)

    def _orthogonalise(self, stack: Tensor, is_cut: bool) -> None:
        """Orthogonalise `stack` (count, rows, N) in place. If `is_cut`, it has only this rank's rows of each matrix.

        The replicas of the model divide the matrices, and the shards of each replica divide its part.
        """
        model = self._model
        parts = stack.tensor_split(model.replica_count)
        own_part = parts[model.dist.rank // model.shard_count]
        if len(own_part) and is_cut and model.shard_count > 1:
            self._orthogonalise_across_shards(own_part)
        elif len(own_part):
            own_part.copy_(newton_schulz(own_part))
        for replica, part in enumerate(parts):
            if len(part) and len(parts) > 1:
                torch.distributed.broadcast(part, group=model.replica_group, group_src=replica)

    def _orthogonalise_across_shards(self, stack: Tensor) -> None:
        """Send each matrix's rows to its owner, orthogonalise the whole matrix there, and send the rows back."""
        model = self._model
        shards = model.shard_count
        counts = [len(part) for part in stack.tensor_split(shards)]
        owned = counts[model.dist.rank % shards]
        _, rows, columns = stack.shape
        pieces = stack.new_empty(shards * owned, rows, columns)  # by sender, and then by matrix
        torch.distributed.all_to_all_single(pieces, stack, [owned] * shards, counts, model.shard_group)
        if owned:
            by_matrix = pieces.view(shards, owned, rows, columns).transpose(0, 1)  # (owned, shards, rows, N)
            by_matrix.copy_(newton_schulz(by_matrix.flatten(1, 2)).reshape(by_matrix.shape))
        torch.distributed.all_to_all_single(stack, pieces, counts, [owned] * shards, model.shard_group)
