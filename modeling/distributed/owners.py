"""Sharing out work on whole matrices: each goes to one rank, its owner, and the result comes back to all."""

from collections.abc import Callable

import torch.distributed
from torch import Tensor

from .parallel_model import ParallelModel


def map_on_owners(model: ParallelModel, stack: Tensor, function: Callable[[Tensor], Tensor], *, sharded: bool) -> None:
    """Replace each matrix of `stack` (count, rows, N) by its image under `function`, which takes such stacks too.

    If `sharded`, these are this rank's rows of each matrix, padded to the same number on all ranks.
    The replicas of the model divide the matrices, and the shards of each replica divide its part.
    """
    replica = model.dist.rank // model.shard_count
    parts = stack.tensor_split(model.replica_count)
    if len(replica_part := parts[replica]):
        if sharded and model.shard_count > 1:
            _map_across_shards(model, replica_part, function)
        else:
            replica_part.copy_(function(replica_part))
    for index, part in enumerate(parts):
        if len(part) and len(parts) > 1:
            torch.distributed.broadcast(part, group=model.replica_group, group_src=index)


def _map_across_shards(model: ParallelModel, stack: Tensor, function: Callable[[Tensor], Tensor]) -> None:
    shards = model.shard_count
    counts = [len(part) for part in stack.tensor_split(shards)]
    owned = counts[model.dist.rank % shards]
    _, rows, columns = stack.shape
    pieces = stack.new_empty(shards * owned, rows, columns)  # by sender, and then by matrix
    torch.distributed.all_to_all_single(pieces, stack, [owned] * shards, counts, model.shard_group)
    if owned:
        by_matrix = pieces.view(shards, owned, rows, columns).transpose(0, 1)
        by_matrix.copy_(function(by_matrix.flatten(1, 2)).reshape(by_matrix.shape))
    torch.distributed.all_to_all_single(stack, pieces, counts, [owned] * shards, model.shard_group)
