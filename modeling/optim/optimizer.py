"""AdamW, and the optimizer step: loss scaling, clipping, skipping and the update, without waiting for the GPU."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ...recipes.training import OptimizerConfig, TrainConfig
from ..common import import_bitsandbytes_offline
from ..distributed.parallel_model import ParallelModel, TensorShard, to_local
from ..nn.loss import LossSums
from .muon import Muon
from .spike_guard import SpikeGuard


class AdamW:
    """Fused AdamW on this rank's rows of the named parameters, at `lr_scale` times the schedule's learning rate."""

    def __init__(
        self, model: ParallelModel, names: Iterable[str], config: OptimizerConfig, lr_scale: float, weight_decay: float
    ) -> None:
        self._model = model
        self._config = config
        self._lr_scale = lr_scale
        self._weight_decay = weight_decay
        self._weights = {name: to_local(model.parameters[name]) for name in names}
        self._exp_avgs = {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
        self._exp_avg_sqs = {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
        self._step_counts = {name: weight.new_zeros(()) for name, weight in self._weights.items()}

    def state(self) -> dict[str, TensorShard]:
        shards = {}
        for name in self._weights:
            shards[f"{name}/mean"] = self._model.shard(name, self._exp_avgs[name])
            shards[f"{name}/square"] = self._model.shard(name, self._exp_avg_sqs[name])
            shards[f"{name}/updates"] = TensorShard.replicated(self._step_counts[name], self._model.dist)
        return shards

    def step(self, grads: dict[str, Tensor], lr: float, grad_divisor: Tensor, skip: Tensor) -> None:
        names = [name for name in self._weights if name in grads and grads[name].numel()]
        adamw(
            [self._weights[name] for name in names],
            [grads[name] for name in names],
            [self._exp_avgs[name] for name in names],
            [self._exp_avg_sqs[name] for name in names],
            [],
            [self._step_counts[name] for name in names],
            fused=True,
            grad_scale=grad_divisor,
            found_inf=skip.float(),
            amsgrad=False,
            beta1=self._config.resolved_betas[0],
            beta2=self._config.resolved_betas[1],
            lr=lr * self._lr_scale,
            weight_decay=self._weight_decay,
            eps=self._config.eps,
            maximize=False,
        )
        # A rank that holds no rows of a parameter still counts its steps, since it may be the one that saves the count.
        for name in self._weights.keys() - names:
            self._step_counts[name] += ~skip


class AdamW8bit:
    """bitsandbytes' AdamW with 8-bit moments. It counts steps on the host, so it waits for the device at each step."""

    def __init__(
        self, model: ParallelModel, names: Iterable[str], config: OptimizerConfig, lr_scale: float, weight_decay: float
    ) -> None:
        import_bitsandbytes_offline()
        from bitsandbytes import optim

        self._dist = model.dist
        self._lr_scale = lr_scale
        self._parameters = {name: model.parameters[name] for name in names}
        kind: Any = optim.PagedAdamW8bit if config.paged and model.dist.device.type == "cuda" else optim.AdamW8bit
        self._inner = kind(
            self._parameters.values(), betas=config.resolved_betas, eps=config.eps, weight_decay=weight_decay
        )
        for index, parameter in enumerate(self._parameters.values()):  # now, so that a checkpoint can load into it
            self._inner.init_state(self._inner.param_groups[0], parameter, 0, index)
        self._step_counts = {name: torch.zeros((), dtype=torch.int64) for name in self._parameters}

    def state(self) -> dict[str, TensorShard]:
        """Return the state without the quantisation maps, which are constants. `updates` is the step count."""
        return {
            f"{name}/{key}": TensorShard.replicated(value, self._dist)
            for name, parameter in self._parameters.items()
            for key, value in (self._inner.state[parameter] | {"updates": self._step_counts[name]}).items()
            if key not in ("step", "qmap1", "qmap2")
        }

    def step(self, grads: dict[str, Tensor], lr: float, grad_divisor: Tensor, skip: Tensor) -> None:
        if skip:
            return
        for name in self._parameters.keys() & grads:
            grads[name].div_(grad_divisor)
            self._inner.state[self._parameters[name]]["step"] = int(self._step_counts[name])
            self._step_counts[name] += 1
        self._inner.param_groups[0]["lr"] = lr * self._lr_scale
        self._inner.step()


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
