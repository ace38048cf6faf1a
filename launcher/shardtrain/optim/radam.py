"""RAdam (Liu et al., 2020), as torch.optim.RAdam computes it."""

import math
from collections.abc import Sequence

from shardtrain.optim.adamw import advance_moments
from shardtrain.optim.base import ShardOptimizer, Slot
from shardtrain.optim.settings import RAdamSettings


class RAdam(ShardOptimizer):
    settings = RAdamSettings

    def update(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            _, param, grad, _, group, step = slot
            if group["decoupled_weight_decay"]:
                slot.decay()
            elif group["weight_decay"]:
                grad = grad.add(param, alpha=group["weight_decay"])
            mean, square = advance_moments(slot, grad)
            beta1, beta2 = group["betas"]
            step_size = group["lr"] / (1 - beta1**step)
            if rectifier := _rectifier(beta2, step):
                param.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-step_size * rectifier)
            else:
                param.sub_(mean, alpha=step_size)


def _rectifier(beta2: float, step: int) -> float | None:
    """RAdam's rectification term, with the second moment's bias correction.

    It is None in the first steps, while that moment averages too few gradients.
    """
    correction = 1 - beta2**step
    limit = 2 / (1 - beta2) - 1
    length = limit - 2 * step * beta2**step / correction
    if length <= 5:
        return None
    return math.sqrt(correction * (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
