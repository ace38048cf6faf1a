"""CAME (Luo et al., 2023): Adafactor with momentum, slowed where updates disagree with their average."""

from collections.abc import Sequence

import torch

from shardtrain.core.layout import Layout
from shardtrain.optim.base import Group, ShardOptimizer, Slot
from shardtrain.optim.settings import CAMESettings
from shardtrain.optim.sums import Summing, factor_layouts, factored_average, in_lockstep, root_mean_squares


class CAME(ShardOptimizer):
    """The paper covers only matrices. Here a vector keeps a full second moment, and steps by its momentum."""

    settings = CAMESettings

    def state_layouts(self, layout: Layout, group: Group) -> dict[str, Layout]:
        if len(layout.shape) < 2:
            return {"exp_avg": layout, "variance": layout}
        return {"exp_avg": layout, **factor_layouts(layout, "var"), **factor_layouts(layout, "instability")}

    def update(self, slots: Sequence[Slot]) -> None:
        in_lockstep(_update, slots)


def _update(slot: Slot) -> Summing[None]:
    layout, param, grad, state, group, _ = slot
    beta1, beta2, beta3 = group["betas"]
    is_matrix = len(layout.shape) > 1
    squares = grad.square().add_(group["eps"][0])
    if is_matrix:
        rows, columns = yield from factored_average(slot, "var", squares, 1 - beta2)
        # Each factor's square root is taken separately, because their product can underflow.
        update = torch.mul(grad, rows.rsqrt(), out=squares).mul_(columns.rsqrt())
    else:
        yield []  # In step with the matrices, so that a round's sums have one dtype and take one collective.
        update = state["variance"].lerp_(squares, 1 - beta2).rsqrt().mul_(grad)
    (rms,) = yield from root_mean_squares(slot, update)
    update.div_((rms / group["d"]).clamp(min=1))
    momentum = state["exp_avg"].lerp_(update, 1 - beta1)
    slot.decay()
    if is_matrix:
        instability = update.sub_(momentum).square_().add_(group["eps"][1])
        rows, columns = yield from factored_average(slot, "instability", instability, 1 - beta3)
        param.addcmul_(torch.mul(momentum, rows.rsqrt(), out=update), columns.rsqrt(), value=-group["lr"])
    else:
        param.sub_(momentum, alpha=group["lr"])
