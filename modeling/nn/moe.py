"""A mixture-of-experts feed-forward layer. K is `top_k`.

Capacity and the balance loss are computed within each row, so neither the micro-batch size nor the ranks change them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...recipes.model import GPTConfig, MoEConfig
from .layers import FeedForward, compute_dtype, empty_parameter
from .loss import LossSums


def can_group(dtype: torch.dtype, width: int, expert_width: int) -> bool:
    """Whether `grouped_mm` can run the experts. It takes bf16, in rows that are a multiple of 16 bytes."""
    return dtype == torch.bfloat16 and width % 8 == 0 and expert_width % 8 == 0


class MoE(FeedForward):
    """A top-k router and its experts.

    The experts' weights are stacked in two 3-D tensors, so that an idle expert has a gradient, as DDP and FSDP need.
    """

    def __init__(self, config: GPTConfig) -> None:
        assert config.moe is not None
        super().__init__(config.width, config.expert_width, config.activation, (config.moe.experts,))
        self.config = config.moe
        self.router = empty_parameter(config.moe.experts, config.width)
        self.noise = empty_parameter(config.moe.experts, config.width) if config.moe.noisy else None
        self.draws_noise = True  # if false it draws zeros, since `noise` must still get a gradient

    def forward(self, x: Tensor, token_mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        """Route each token of `x` (B, T, D) to its top-k experts; return (B, T, D), and None.

        In training, `token_mask` (B, T) is false at padding. Then capacity applies, and the second result is the
        router's statistics, (B, 4 + E): balance loss, z-loss, entropy, dropped share, and each expert's load.
        """
        config = self.config
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.router.float())  # (B, T, E)
            if self.noise is not None and self.training:
                draw = torch.randn_like if self.draws_noise else torch.zeros_like
                logits = logits + F.softplus(F.linear(x.float(), self.noise.float())) * draw(logits)
        top_logits, top_experts = logits.topk(config.top_k)  # (B, T, K)
        weights = top_logits.softmax(-1)
        router_stats = None
        if token_mask is not None:
            one_hot = top_experts[..., None] == torch.arange(config.experts, device=x.device)
            assigned = one_hot & token_mask[..., None, None]  # (B, T, K, E)
            kept = _within_capacity(assigned, token_mask, config) if config.capacity else assigned.any(-1)
            weights = weights * kept
            router_stats = _router_stats(logits, assigned, kept, token_mask)
        outputs = self._dispatch(x.flatten(0, 1), top_experts.flatten()).view(*top_experts.shape, -1)  # (B, T, K, D)
        return (outputs * weights[..., None]).sum(-2), router_stats

    def _dispatch(self, x: Tensor, experts: Tensor) -> Tensor:
        """Run each token of `x` (N, D) through its K `experts` (N·K,); return (N·K, D).

        The tokens are sorted by expert, so that each expert multiplies one contiguous block, and then sorted back.
        """
        sorted_experts, order = experts.sort(stable=True)
        expert_ids = torch.arange(self.config.experts, device=x.device)
        ends = torch.searchsorted(sorted_experts, expert_ids, right=True, out_int32=True)
        rows = x.index_select(0, order // self.config.top_k)
        grouped = can_group(compute_dtype(x), *self.out.shape[1:])
        outputs = self.experts_grouped(rows.bfloat16(), ends) if grouped else self.experts_looped(rows, ends)
        return outputs.index_select(0, order.argsort())

    def experts_grouped(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Apply the experts to `rows` (N·K, D) by grouped matmuls. `ends` (E,) is where each expert's rows end."""
        hidden = self.activation(F.grouped_mm(rows, self.up.to(rows.dtype).mT, offs=ends))
        outputs: Tensor = F.grouped_mm(hidden, self.out.to(rows.dtype).mT, offs=ends)
        return outputs

    def experts_looped(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Compute the same as `experts_grouped`, one expert at a time. Reading `ends` waits for a GPU."""
        blocks = rows.split(ends.diff(prepend=ends.new_zeros(1)).tolist())
        experts = zip(blocks, self.up, self.out, strict=True)
        return torch.cat([F.linear(self.activation(F.linear(block, up)), out) for block, up, out in experts])


def _within_capacity(assigned: Tensor, token_mask: Tensor, config: MoEConfig) -> Tensor:
    """Return which assignments (B, T, K) fit their expert's capacity, given `assigned` (B, T, K, E), one-hot.

    In each row, all first choices queue before all second ones. The capacity is rounded up to an even number.
    """
    assert config.capacity is not None
    capacity = (token_mask.sum(1).double() * config.top_k * config.capacity / config.experts).floor()  # (B,)
    queue = assigned.transpose(1, 2).flatten(1, 2)  # (B, K·T, E)
    fits = queue & (queue.cumsum(1) <= (capacity + capacity % 2)[:, None, None])
    return torch.unflatten(fits.any(-1), 1, (config.top_k, -1)).transpose(1, 2)


def _router_stats(logits: Tensor, assigned: Tensor, kept: Tensor, token_mask: Tensor) -> Tensor:
    """Return the statistics that `MoE.forward` describes, (B, 4 + E): means over each row's real tokens."""
    token_weight = token_mask / token_mask.sum(1, keepdim=True)  # (B, T)
    load = (assigned.float().mean(2) * token_weight[..., None]).sum(1)  # (B, E)
    log_probs = logits.log_softmax(-1)
    balance = logits.shape[-1] * (load * (log_probs.exp() * token_weight[..., None]).sum(1)).sum(-1)
    z_loss = logits.logsumexp(-1).square()
    entropy = -(log_probs.exp() * log_probs).sum(-1).detach()
    dropped = 1 - kept.float().mean(-1)
    row_means = ((per_token * token_weight).sum(1) for per_token in (z_loss, entropy, dropped))
    return torch.cat((torch.stack((balance, *row_means), dim=1), load), dim=1)


def sum_router_stats(router_stats: dict[int, Tensor], target_counts: Tensor, config: MoEConfig) -> LossSums:
    """Turn each sparse layer's statistics (B, 4 + E) into the auxiliary loss `penalty` and the `moe/` metrics.

    Each row is weighted by its number of targets, `target_counts` (B,), so that the results add up like the loss.
    """
    totals = {layer: (stats * target_counts[:, None]).sum(0) for layer, stats in router_stats.items()}
    balance, z_loss, entropy, dropped = torch.stack([total[:4] for total in totals.values()]).mean(0)
    scale = len(totals) if config.over_layers == "sum" else 1
    sums = {"penalty": scale * (config.balance_weight * balance + config.z_weight * z_loss)}
    means = {"moe/balance": balance, "moe/z": z_loss, "moe/router_entropy": entropy, "moe/dropped": dropped}
    sums |= {name: mean.detach() for name, mean in means.items()}
    for layer, total in totals.items():
        sums |= {f"moe/load/{layer}/{expert}": load for expert, load in enumerate(total[4:].detach())}
    return sums
