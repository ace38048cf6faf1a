"""LAMB (You et al., 2019): Adam's step, rescaled to the norm of each parameter."""

from collections.abc import Sequence

import torch

from shardtrain.optim.adamw import advance_moments
from shardtrain.optim.base import ShardOptimizer, Slot
from shardtrain.optim.settings import LAMBSettings
from shardtrain.optim.sums import Summing, in_lockstep, sum_of_squares


class LAMB(ShardOptimizer):
    settings = LAMBSettings

    def update(self, slots: Sequence[Slot]) -> None:
        in_lockstep(_update, slots)


def _update(slot: Slot) -> Summing[None]:
    mean, square = advance_moments(slot, slot.grad)
    first, second = (1 - beta**slot.step for beta in slot.group["betas"])
    denominator = square.sqrt().mul_(first / second**0.5).add_(first * slot.group["eps"])
    update = torch.div(mean, denominator, out=denominator)
    if slot.group["weight_decay"]:
        update.add_(slot.param, alpha=slot.group["weight_decay"])
    param_squares, update_squares = yield [sum_of_squares(slot.param), sum_of_squares(update)]
    # A parameter that starts at zero could otherwise never move.
    trust = torch.where((param_squares > 0) & (update_squares > 0), param_squares / update_squares, 1).sqrt()
    slot.param.addcmul_(update, trust, value=-slot.group["lr"])
