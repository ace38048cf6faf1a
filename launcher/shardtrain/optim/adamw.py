"""AdamW (Loshchilov and Hutter, 2019), and the moments that its relatives share."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from shardtrain import ops
from shardtrain.optim.base import ShardOptimizer, Slot
from shardtrain.optim.settings import AdamWSettings


class AdamW(ShardOptimizer):
    settings = AdamWSettings

    def update(self, slots: Sequence[Slot]) -> None:
        adamw(slots, ops.GradScaling())


def advance_moments(slot: Slot, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    beta1, beta2 = slot.group["betas"]
    mean = slot.state["exp_avg"].lerp_(grad, 1 - beta1)
    return mean, slot.state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)


def adamw(
    slots: Sequence[Slot],
    scaling: ops.GradScaling,
    weights: Sequence[torch.Tensor | None] | None = None,
    slows: Sequence[torch.Tensor] | None = None,
    alpha: float = 0.0,
) -> None:
    """One kernel call for each set of parameters that share their settings and step count.

    `weights` get the 16-bit copies. With `slows`, a Lookahead sync by `alpha` follows.
    """
    calls = defaultdict(list)
    for index, slot in enumerate(slots):
        if slot.param.numel():
            has_copy = weights and weights[index] is not None
            calls[id(slot.group), slot.step, slot.param.device, has_copy].append(index)
    for indices in calls.values():
        chosen = [slots[index] for index in indices]
        group = chosen[0].group
        copies = [copy for index in indices if weights and (copy := weights[index]) is not None]
        ops.adamw_(
            [slot.param for slot in chosen],
            [slot.grad for slot in chosen],
            [slot.state["exp_avg"] for slot in chosen],
            [slot.state["exp_avg_sq"] for slot in chosen],
            lr=float(group["lr"]),
            betas=(float(group["betas"][0]), float(group["betas"][1])),
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            step=chosen[0].step,
            bias_correction=group.get("bias_correction", True),
            scaling=scaling,
            weights=copies or None,
            slows=[slows[index] for index in indices] if slows else None,
            alpha=alpha,
        )
