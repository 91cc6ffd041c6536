"""An estimate of one rank's peak memory in a training step. The tests hold it to that of a simulated GPU."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from ...recipes.schema import Recipe
from ...storage.run.attempts import ExecutionConfig
from ..common import ceil_div
from ..models.base import TrainableModel
from .parallel_model import DTYPES

USABLE_SHARE = 0.85
"""The share of its memory that a rank plans to fill. The rest is for fragmentation and for libraries' workspaces."""

_NF4_BYTES = 0.52  # four bits, and their scales


class _Counts(NamedTuple):
    """Numbers of parameters."""

    trained: int
    frozen: int

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter], shards: int = 1) -> "_Counts":
        """Count one shard's. FSDP pads the first dimension to a multiple of the shards."""
        sizes = [(p.requires_grad, ceil_div(len(p), shards) * p.shape[1:].numel()) for p in parameters]
        return cls(sum(size for trained, size in sizes if trained), sum(size for trained, size in sizes if not trained))

    @property
    def total(self) -> int:
        return self.trained + self.frozen


class MemoryModel:
    """The bytes that a recipe's model needs, under any ExecutionConfig. `model` is on the meta device."""

    def __init__(self, recipe: Recipe, model: TrainableModel) -> None:
        self._recipe = recipe
        self._model = model
        blocks = [_Counts.of(block.parameters()) for block in model.get_blocks()]
        self._all = _Counts.of(model.parameters())
        self._layers = len(blocks)
        self._block = max(blocks, key=sum, default=self._all)
        self._outside_blocks = _Counts(
            self._all.trained - sum(block.trained for block in blocks),
            self._all.frozen - sum(block.frozen for block in blocks),
        )
        self._is_quantised = bool(getattr(model.config, "quantize", None))

    def resident(self, execution: ExecutionConfig) -> float:
        """Return the bytes of the weights and the optimizer's state, which are there between steps too."""
        model = self._model
        shards = execution.shards
        rank_counts = _Counts.of(model.parameters(), shards)
        moments = 8 * rank_counts.trained
        if self._recipe.optimizer_kind == "muon":
            matrices = (p for name, p in model.named_parameters() if model.parameter_role(name, p) == "matrix")
            moments -= 4 * _Counts.of(matrices, shards).trained
        elif self._recipe.optimizer_kind == "adamw8bit":
            moments = 2 * rank_counts.trained
        frozen: float = rank_counts.frozen * DTYPES[execution.precision].itemsize
        if self._is_quantised:  # its four-bit weights are not sharded, and the others are fp32
            unquantised = self._outside_blocks.frozen
            frozen = _NF4_BYTES * (self._all.frozen - unquantised) + 4 * unquantised / shards
        return 4 * rank_counts.trained + moments + frozen

    def gradients(self, execution: ExecutionConfig) -> int:
        return 4 * _Counts.of(self._model.parameters(), execution.shards).trained

    def peak(self, execution: ExecutionConfig) -> int:
        """Return the most at any time: at the loss, or at the start or the end of the backward pass."""
        recipe = self._recipe
        model = self._model
        itemsize = DTYPES[execution.precision].itemsize
        tokens = execution.micro_batch_size * recipe.row_length
        accumulates = execution.micro_batch_size * execution.ranks < recipe.train.batch_size
        if recipe.task_spec.sample_unit == "batch":
            tokens = ceil_div(recipe.train.batch_tokens, execution.ranks)
            accumulates = False

        width = model.widths()[0]
        in_a_block = tokens * model.activation_bytes(itemsize)
        saved = self._layers * (tokens * 4 * width if execution.recompute else in_a_block) + tokens * 12 * width
        gradients = self.gradients(execution)
        block = self._block
        outside = self._outside_blocks
        if execution.shards > 1:
            # Gathered: what lies outside the blocks, the block at work, and the next.
            copies = itemsize * (outside.total + 2 * block.total * (not self._is_quantised))
            # Each unit's whole gradient is copied to fp32 for its reduction.
            block_gradient = (itemsize + 4) * block.trained
            last_gradient = max(block_gradient, (itemsize + 4) * outside.trained + 4 * block.trained)
            earlier_gradients = gradients * accumulates
        else:
            copies = itemsize * self._all.trained * (itemsize < 4)  # autocast's
            block_gradient = 4 * block.trained
            last_gradient = 4 * outside.trained
            earlier_gradients = gradients * (accumulates or execution.ranks > 1)  # DDP keeps its buckets

        at_the_loss = earlier_gradients + copies + saved + model.loss_bytes(tokens, itemsize, execution.device)
        block_backward = in_a_block * (execution.recompute + 0.4) + block_gradient
        copies_left = copies if execution.shards > 1 else 0
        first_block = earlier_gradients + (copies_left if execution.recompute else copies) + saved + block_backward
        at_the_end = gradients + copies_left + max(last_gradient, block_backward)
        return int(self.resident(execution) + max(at_the_loss, first_block, at_the_end))

    def fits(self, execution: ExecutionConfig, memory: int) -> bool:
        """Whether the peak leaves a margin in a rank's `memory`."""
        return self.peak(execution) <= USABLE_SHARE * (execution.gpu_bytes or memory)
