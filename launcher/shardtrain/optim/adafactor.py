"""Adafactor (Shazeer and Stern, 2018), as torch.optim.Adafactor computes it."""

from collections.abc import Sequence

import torch

from shardtrain.core.layout import Layout
from shardtrain.optim.base import Group, ShardOptimizer, Slot
from shardtrain.optim.settings import AdafactorSettings
from shardtrain.optim.sums import Summing, factor_layouts, factored_average, in_lockstep, root_mean_squares


class Adafactor(ShardOptimizer):
    settings = AdafactorSettings

    def state_layouts(self, layout: Layout, group: Group) -> dict[str, Layout]:
        return factor_layouts(layout, "var") if len(layout.shape) > 1 else {"variance": layout}

    def update(self, slots: Sequence[Slot]) -> None:
        in_lockstep(_update, slots)


def _update(slot: Slot) -> Summing[None]:
    layout, param, grad, state, group, step = slot
    grad_floor, param_floor = group["eps"]
    weight = step ** group["beta2_decay"]
    variance = grad.square()
    if len(layout.shape) > 1:
        rows, columns = yield from factored_average(slot, "var", variance, weight, grad_floor)
        torch.mul(rows, columns, out=variance)
    else:
        yield []  # In step with the matrices, so that a round's sums have one dtype and take one collective.
        variance.copy_(state["variance"].lerp_(variance, weight))
    update = variance.clamp_(min=grad_floor**2).rsqrt_().mul_(grad)
    param_rms, update_rms = yield from root_mean_squares(slot, param, update)
    scale = param_rms.clamp(min=param_floor) / (update_rms / group["d"]).clamp(min=1)
    slot.decay()
    param.addcmul_(update, scale, value=-min(group["lr"], step**-0.5))
