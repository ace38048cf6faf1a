"""Stochastic gradient descent, with the momentum and weight decay of torch.optim.SGD."""

from collections.abc import Sequence

from shardtrain.core.layout import Layout
from shardtrain.optim.base import Group, ShardOptimizer, Slot
from shardtrain.optim.settings import SGDSettings


class SGD(ShardOptimizer):
    settings = SGDSettings

    def state_layouts(self, layout: Layout, group: Group) -> dict[str, Layout]:
        return {"momentum_buffer": layout} if group["momentum"] else {}

    def update(self, slots: Sequence[Slot]) -> None:
        for _, param, grad, state, group, _ in slots:
            if group["weight_decay"]:
                grad = grad.add(param, alpha=group["weight_decay"])
            if momentum := group["momentum"]:
                if "momentum_buffer" not in state:  # A scheduler may turn momentum on.
                    state["momentum_buffer"] = param.new_zeros(param.shape)
                velocity = state["momentum_buffer"].mul_(momentum).add_(grad)
                grad = grad.add(velocity, alpha=momentum) if group["nesterov"] else velocity
            param.sub_(grad, alpha=group["lr"])
