"""The optimizer step: loss scaling, clipping, skipping and the update. None of it makes the host wait for a GPU."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from ...recipes.training import OptimizerConfig, TrainConfig
from ..distributed.parallel_model import ParallelModel, TensorShard, to_local
from ..nn.loss import LossSums
from .adamw import AdamW, AdamW8bit
from .muon import Muon
from .spike_guard import SpikeGuard

GroupOptimizer = AdamW | AdamW8bit | Muon
"""The optimizer of one group of parameters.

Its `step` divides this rank's gradients by `grad_divisor`, and may overwrite them. If `skip` is true, it changes
neither the weights nor its state. Both are scalars on the device, so that the host need not wait for them.
"""


class GradScaler:
    """The dynamic loss scale of fp16: halved after an overflow, and doubled after 2,000 steps without one."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.tensor(2.0**16, device=device)
        self.steps_since_change = torch.zeros((), device=device)

    def update(self, overflowed: Tensor) -> None:
        self.steps_since_change.copy_(torch.where(overflowed, 0, self.steps_since_change + 1))
        grow = self.steps_since_change >= 2000
        self.scale.mul_(torch.where(overflowed, 0.5, torch.where(grow, 2.0, 1.0)))
        self.steps_since_change.mul_(~grow)


def _adamw_lr_scale(role: str, width: int) -> float:
    """Return AdamW's learning rate for a parameter role that Muon does not update, as a multiple of Muon's.

    A run stores only Muon's rate, so a change here would change how stored runs train. That is why the rate at which
    these were tuned is written out, and not taken from the defaults.
    """
    tuned_at = 0.02 * math.sqrt(256 / min(256, max(64, width)))
    head = 0.008 * math.sqrt(128 / width)
    return {"embedding": 0.2, "head": head, "router": head / 4, "other": 0.008}[role] / tuned_at


def _muon_groups(model: ParallelModel, config: OptimizerConfig) -> list[GroupOptimizer]:
    """Return Muon for the blocks' matrices, and an AdamW with its own rate for each other parameter role."""
    names_by_role: defaultdict[str, list[str]] = defaultdict(list)
    for name, parameter in model.parameters.items():
        names_by_role[model.model.parameter_role(name, parameter)].append(name)
    width, _ = model.model.widths()
    groups: list[GroupOptimizer] = []
    for role, names in names_by_role.items():
        if role == "matrix":
            groups.append(Muon(model, names, config))
        else:
            weight_decay = float(config.embedding_decay) if role in ("embedding", "head") else 0
            groups.append(AdamW(model, names, config, _adamw_lr_scale(role, width), weight_decay))
    return groups


def _adamw_groups(model: ParallelModel, config: OptimizerConfig) -> list[GroupOptimizer]:
    """Return one AdamW with weight decay for the matrices, and one without for gains and biases."""
    names_by_decay: defaultdict[bool, list[str]] = defaultdict(list)
    for name, parameter in model.parameters.items():
        names_by_decay[parameter.dim() > 1].append(name)
    kind = AdamW8bit if config.kind == "adamw8bit" else AdamW
    weight_decay = float(config.weight_decay)
    return [kind(model, names, config, 1, weight_decay if decays else 0.0) for decays, names in names_by_decay.items()]


class Optimizer:
    """All parameter groups' optimizers, with gradient clipping, the spike guard and, for fp16, a loss scale."""

    def __init__(self, model: ParallelModel, train: TrainConfig, *, scale_loss: bool) -> None:
        self._model = model
        self._max_grad_norm = train.clip
        self._groups = (_muon_groups if train.optimizer.kind == "muon" else _adamw_groups)(model, train.optimizer)
        self._scaler = GradScaler(model.dist.device) if scale_loss else None
        self.spike_guard = SpikeGuard(train.guard, model.dist)

    def state(self) -> dict[str, TensorShard]:
        """Return the state of the optimizers, the loss scale and the spike guard, under their names in a checkpoint."""
        shards = {f"optimizer/{name}": shard for group in self._groups for name, shard in group.state().items()}
        if self._scaler:
            shards["loss_scale/scale"] = TensorShard.replicated(self._scaler.scale, self._model.dist)
            shards["loss_scale/calm_steps"] = TensorShard.replicated(self._scaler.steps_since_change, self._model.dist)
        return shards | self.spike_guard.state()

    def backward(self, loss: Tensor) -> None:
        """Accumulate the gradient of one micro-batch's share of the global batch's loss."""
        loss = loss * self._model.dist.world_size  # DDP and FSDP average over ranks, and the sum is wanted
        (loss * self._scaler.scale if self._scaler else loss).backward()

    def step(self, local_metrics: LossSums, lr: float) -> LossSums:
        """Clip and apply the gradients; or skip them on all ranks, if the step is not finite or is a loss spike.

        `local_metrics` is this rank's share of `loss` and the model's other metrics. Returns their totals over all
        ranks, with `grad_norm`, `skipped` (not finite) and `guard/spike`: all scalars on the device.
        """
        model = self._model
        grads = {name: to_local(p.grad) for name, p in model.parameters.items() if p.grad is not None}
        # Divided by the number of replicas, so that the sum over all ranks counts each gradient once.
        squared_norm = (
            torch.nn.utils.get_total_norm(grads.values()).square() * model.shard_count / model.dist.world_size
        )
        *reduced, total_squared_norm = model.dist.all_reduce_sum(torch.stack([*local_metrics.values(), squared_norm]))
        totals = dict(zip(local_metrics, reduced, strict=True))
        loss_scale = self._scaler.scale if self._scaler else torch.ones_like(squared_norm)
        grad_norm = total_squared_norm.sqrt() / loss_scale

        loss = totals["loss"]
        non_finite = ~(loss + grad_norm).isfinite()
        is_spike = self.spike_guard.check_and_update(loss)
        divisor = loss_scale * (grad_norm / self._max_grad_norm).clamp(min=1) if self._max_grad_norm else loss_scale
        skip = non_finite | is_spike
        for group in self._groups:
            group.step(grads, lr, divisor, skip)
        model.zero_grad()
        if self._scaler:
            self._scaler.update(non_finite)
        return totals | {"grad_norm": grad_norm, "skipped": non_finite.float(), "guard/spike": is_spike.float()}
