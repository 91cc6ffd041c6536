"""An estimate of one rank's peak memory in a training step. The tests hold it to that of a simulated GPU."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from ...recipes.schema import Recipe
from ...storage.run.attempts import ExecutionConfig
from ..common import ceil_div
from ..models.base import TrainableModel
from .machines import Machines
from .parallel_model import DTYPES

USABLE_SHARE = 0.85
"""The share of its memory that a rank plans to fill. The rest is for fragmentation and for libraries' workspaces."""

_NF4_BYTES = 0.52  # four bits, and their scales


class _Counts(NamedTuple):
    """The numbers of trained and of frozen parameters."""

    trained: int
    frozen: int

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter], shards: int = 1) -> "_Counts":
        """Count the parameters of one shard. FSDP pads the first dimension to a multiple of the shards."""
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
        self._largest_block = max(blocks, key=sum, default=self._all)
        self._outside_blocks = _Counts(
            self._all.trained - sum(block.trained for block in blocks),
            self._all.frozen - sum(block.frozen for block in blocks),
        )
        self._is_quantised = bool(getattr(model.config, "quantize", None))

    def state(self, execution: ExecutionConfig) -> float:
        """Return the bytes of the weights, the optimizer's state and the gradients. No batch size changes them."""
        return self._resident(execution) + self._gradients(execution)

    def _resident(self, execution: ExecutionConfig) -> float:
        """Return the bytes of the weights and the optimizer's state, which are there between steps too."""
        model = self._model
        shards = execution.shards
        rank_counts = _Counts.of(model.parameters(), shards)
        moments = 8 * rank_counts.trained
        if self._recipe.optimizer_kind == "muon":  # it keeps one moment, where AdamW keeps two
            matrices = (p for name, p in model.named_parameters() if model.parameter_role(name, p) == "matrix")
            moments -= 4 * _Counts.of(matrices, shards).trained
        elif self._recipe.optimizer_kind == "adamw8bit":
            moments = 2 * rank_counts.trained
        frozen: float = rank_counts.frozen * DTYPES[execution.precision].itemsize
        if self._is_quantised:  # its four-bit weights are not sharded, and the others are fp32
            unquantised = self._outside_blocks.frozen
            frozen = _NF4_BYTES * (self._all.frozen - unquantised) + 4 * unquantised / shards
        return 4 * rank_counts.trained + moments + frozen

    def _gradients(self, execution: ExecutionConfig) -> int:
        return 4 * _Counts.of(self._model.parameters(), execution.shards).trained

    def peak(self, execution: ExecutionConfig) -> int:
        """Return the most bytes at any time of a step: at the loss, or at the start or the end of the backward pass."""
        train = self._recipe.train
        itemsize = DTYPES[execution.precision].itemsize
        if self._recipe.task == "translation":
            tokens = ceil_div(train.batch_tokens, execution.ranks)
            accumulates = False
        else:
            tokens = execution.micro_batch_size * self._recipe.row_length
            accumulates = execution.micro_batch_size * execution.ranks < train.batch_size

        width, _ = self._model.widths()
        block_activations = tokens * self._model.activation_bytes(itemsize)
        saved_by_block = tokens * 4 * width if execution.recompute else block_activations
        saved = self._layers * saved_by_block + tokens * 12 * width
        gradients = self._gradients(execution)
        block = self._largest_block
        outside = self._outside_blocks
        if execution.shards > 1:
            # FSDP gathers what lies outside the blocks, the block at work, and the next block.
            copies = itemsize * (outside.total + (0 if self._is_quantised else 2 * block.total))
            copies_at_end = copies
            # Each unit's whole gradient is copied to fp32 for its reduction.
            block_gradient = (itemsize + 4) * block.trained
            last_gradient = max(block_gradient, (itemsize + 4) * outside.trained + 4 * block.trained)
            earlier_gradients = gradients if accumulates else 0
        else:
            copies = itemsize * self._all.trained if itemsize < 4 else 0  # autocast's half-precision weights
            copies_at_end = 0
            block_gradient = 4 * block.trained
            last_gradient = 4 * outside.trained
            earlier_gradients = gradients if accumulates or execution.ranks > 1 else 0  # DDP keeps its buckets

        at_loss = earlier_gradients + copies + saved + self._model.loss_bytes(tokens, itemsize, execution.device)
        # A block's backward pass takes about 40% of its activations again, and all of them if it recomputes them.
        block_backward = block_activations * (1.4 if execution.recompute else 0.4) + block_gradient
        at_start = earlier_gradients + (copies_at_end if execution.recompute else copies) + saved + block_backward
        at_end = gradients + copies_at_end + max(last_gradient, block_backward)
        return int(self._resident(execution) + max(at_loss, at_start, at_end))

    def leaves_room(self, execution: ExecutionConfig, machines: Machines) -> bool:
        """Whether the peak stays within the usable share of a rank's memory."""
        return self.peak(execution) <= USABLE_SHARE * machines.memory_under(execution)
