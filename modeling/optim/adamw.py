"""AdamW: PyTorch's fused kernel, and bitsandbytes' 8-bit version."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ...recipes.training import OptimizerConfig
from ..distributed.parallel_model import ParallelModel, TensorShard, to_local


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
