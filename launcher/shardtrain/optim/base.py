"""What the built-in optimizers share. An ordinary parameter is a shard that holds everything."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.core.shard import Shard
from shardtrain.optim.settings import OptionSettings

Group = dict[str, Any]
State = dict[str, torch.Tensor]

# This bounds the temporaries of `step`. It counts logical elements, so that all ranks form the same batches.
_BATCH_NUMEL = 2**24


class Slot(NamedTuple):
    """One parameter in one update. `param` and `grad` have `layout.local_shape`."""

    layout: Layout
    param: torch.Tensor
    grad: torch.Tensor
    state: State
    group: Group
    step: int
    """The number of this parameter's updates, including this one."""

    @classmethod
    def advance(cls, param: torch.Tensor, grad: torch.Tensor, state: State, group: Group) -> "Slot":
        """Counts one more update of `param`."""
        layout, step = Layout.of(param), int(state["step"].add_(1))
        if param.dim() == 0:
            param, grad = param.view(1), grad.view(1)
        return cls(layout, param, grad, state, group, step)

    def decay(self) -> None:
        """Decoupled weight decay."""
        if self.group["weight_decay"]:
            self.param.mul_(1 - self.group["lr"] * self.group["weight_decay"])


def moment_layouts(layout: Layout) -> dict[str, Layout]:
    return {"exp_avg": layout, "exp_avg_sq": layout}


class ShardOptimizer(Optimizer):
    """A subclass declares its state by layout and updates many parameters at a time."""

    settings: ClassVar[type[OptionSettings]]

    def __init__(self, params: ParamsT, lr: float | None = None, **options: Any) -> None:
        super().__init__(params, self.settings.resolve(options if lr is None else {"lr": lr, **options}))

    def state_layouts(self, layout: Layout, group: Group) -> dict[str, Layout]:
        """A parameter's tensors, besides `step`. They start as zeros, and by default are Adam's."""
        return moment_layouts(layout)

    def update(self, slots: Sequence[Slot]) -> None:
        """Updates `slots` without changing their gradients. Every rank of a stage passes the same ones."""
        raise NotImplementedError

    def wants_more(self, shards: Sequence[Shard]) -> bool:
        """Whether the update of these parameters had better be joined with the next bucket's."""
        return False

    def state_of(self, param: torch.Tensor, group: Group) -> State:
        state: State = self.state[param]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.int64, device="cpu")
            for name, layout in self.state_layouts(Layout.of(param), group).items():
                state[name] = layout.attach(param.new_zeros(layout.local_shape))
        return state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for slots in self._batches():
                self.update(slots)
        return loss

    def _batches(self) -> Iterator[list[Slot]]:
        slots: list[Slot] = []
        numel = 0
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                if param.grad.is_sparse or param.is_complex():
                    raise Refusal(
                        f"{type(self).__name__} takes only dense, real gradients. "
                        "Build embeddings with sparse=False, and hold complex weights as pairs of reals."
                    )
                slots.append(Slot.advance(param, param.grad, self.state_of(param, group), group))
                numel += slots[-1].layout.numel
                if numel >= _BATCH_NUMEL:
                    yield slots
                    slots, numel = [], 0
        if slots:
            yield slots
