"""The guard against loss spikes. It decides on the device whether to skip a step; the host hears of it later."""

import torch
from torch import Tensor

from ...recipes.training import GuardConfig
from ...storage.run.checkpoints import Checkpoints
from ..distributed.context import DistContext
from ..distributed.parallel_model import TensorShard

REVIEW_EVERY = 10
"""Steps between the host's decisions on a loss that stays high. Fixed, so that logging and stops cannot move them."""
TARGETS = 2
"""How many checkpoints a rollback chooses from. These are never pruned, so stops cannot change the choice."""

_WINDOW = 20  # steps
_MIN_RISE = 0.2  # a smaller rise of the loss is never a spike


class SpikeGuard:
    """Keeps a moving mean and variance of the loss over about 20 steps, and flags a loss far above them."""

    def __init__(self, config: GuardConfig, dist: DistContext) -> None:
        self._config = config
        self._dist = dist
        self._count_mean_variance = torch.zeros(3, device=dist.device)

    def state(self) -> dict[str, TensorShard]:
        return {"guard/count_mean_variance": TensorShard.replicated(self._count_mean_variance, self._dist)}

    def reset(self) -> None:
        """Forget the statistics, so that the next losses set a new normal level."""
        self._count_mean_variance.zero_()

    def check_and_update(self, loss: Tensor) -> Tensor:
        """Return whether the loss is a spike, as a scalar tensor. Any other finite loss enters the statistics."""
        count, mean, variance = self._count_mean_variance
        rise = loss - mean
        rate = 1 / (count + 1).clamp(max=_WINDOW)
        threshold = (self._config.deviations * variance.sqrt()).clamp(min=_MIN_RISE)
        is_spike: Tensor = (rise > threshold) & (count >= _WINDOW) & loss.isfinite() & bool(self._config.enabled)
        updated = torch.stack((count + 1, mean + rate * rise, (1 - rate) * (variance + rate * rise.square())))
        self._count_mean_variance.copy_(torch.where(is_spike | ~loss.isfinite(), self._count_mean_variance, updated))
        return is_spike


def rollback_step(checkpoints: Checkpoints, first_spike: int) -> int | None:
    """Return the latest intact checkpoint before the spikes that is fit to be restored, if there is one.

    The step just before the first spike is passed over, since its update is their likeliest cause.
    """
    earlier = (step for step in reversed(checkpoints.rollback_targets()[-TARGETS:]) if step < first_spike - 1)
    return next((step for step in earlier if not checkpoints.find_corruption(step)), None)
