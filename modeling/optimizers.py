"""The update of the weights, on each rank's plain local tensors, without waiting for the device."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ..recipes.training import Train
from .parallel import Part, Replica, local


class LossScale:
    """Keeps fp16 gradients in range: halved after an overflow, doubled after a long run without one."""

    _PATIENCE = 2000

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.tensor(2.0**16, device=device)
        self.calm_steps = torch.zeros((), device=device)

    def update(self, overflowed: Tensor) -> None:
        self.calm_steps.copy_(torch.where(overflowed, 0, self.calm_steps + 1))
        grow = self.calm_steps >= self._PATIENCE
        self.scale.mul_(torch.where(overflowed, 0.5, torch.where(grow, 2.0, 1.0)))
        self.calm_steps.mul_(~grow)


class Optimizer:
    def __init__(self, replica: Replica, train: Train, *, scaled: bool) -> None:
        self._replica, self._train = replica, train
        device = replica.world.device
        self._loss_scale = LossScale(device) if scaled else None
        self._moments = {
            name: (torch.zeros_like(local(parameter)), torch.zeros_like(local(parameter)))
            for name, parameter in replica.parameters.items()
        }
        self._updates = {name: torch.zeros((), device=device) for name in replica.parameters}

    def state(self) -> dict[str, Part]:
        """All that a checkpoint must hold, by parameter name."""
        replica = self._replica
        parts = {}
        for name, (mean, square) in self._moments.items():
            parts[f"optimizer/{name}/mean"] = replica.part(name, mean)
            parts[f"optimizer/{name}/square"] = replica.part(name, square)
            parts[f"optimizer/{name}/updates"] = Part.whole(self._updates[name], replica.world)
        if self._loss_scale:
            parts["loss_scale/scale"] = Part.whole(self._loss_scale.scale, replica.world)
            parts["loss_scale/calm_steps"] = Part.whole(self._loss_scale.calm_steps, replica.world)
        return parts

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this rank's share of the step's loss."""
        loss = loss * self._replica.world.size  # DDP and FSDP average over ranks, and the sum is wanted
        (loss * self._loss_scale.scale if self._loss_scale else loss).backward()

    def step(self, loss: Tensor, lr: float) -> Tensor:
        """Clip and apply the gradient, or on all ranks skip it. Returns the global loss and gradient norm."""
        replica, world = self._replica, self._replica.world
        grads = {name: local(p.grad) for name, p in replica.parameters.items() if p.grad is not None}
        squares = torch.stack([torch.linalg.vector_norm(grad) for grad in grads.values()]).square().sum()
        loss, squares = world.sum(torch.stack((loss, squares * replica.shards / world.size)))
        scale = self._loss_scale.scale if self._loss_scale else torch.ones_like(loss)
        norm = squares.sqrt() / scale
        skip = ~(loss + norm).isfinite()
        divisor = scale * (norm / self._train.clip).clamp(min=1) if self._train.clip else scale

        settings = self._train.optimizer
        for matrices in (True, False):
            names = [name for name, grad in grads.items() if (grad.dim() > 1) == matrices and grad.numel()]
            adamw(
                [local(replica.parameters[name]) for name in names],
                [grads[name] for name in names],
                [self._moments[name][0] for name in names],
                [self._moments[name][1] for name in names],
                [],
                [self._updates[name] for name in names],
                fused=True,
                grad_scale=divisor,
                found_inf=skip.float(),
                amsgrad=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=lr,
                weight_decay=settings.weight_decay if matrices else 0.0,
                eps=settings.eps,
                maximize=False,
            )
        for parameter in replica.parameters.values():
            parameter.grad = None
        if self._loss_scale:
            self._loss_scale.update(skip)
        return torch.stack((loss, norm))
