"""Learns what is needed about an optimizer that is not one of ours, by stepping a copy of it."""

import copy
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from shardtrain.core.axis import Axis, Pending
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.optim.base import Group

log = logging.getLogger(__name__)

_NOT_ELEMENTWISE = {
    "adafactor": "optimizer=adafactor",
    "muon": "optimizer=muon",
    "lbfgs": "optimizer=adamw",
}


def _trial_steps(
    optimizer: Optimizer, group: Group, param: torch.Tensor, grads: Sequence[torch.Tensor], seed: int = 0
) -> dict[str, Any]:
    """Steps `param` by each of `grads` with a copy of `optimizer`, and returns the state that it kept."""
    double = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if isinstance(value, torch.Tensor):
            value = value.clone()
        vars(double)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    # An LR scheduler wraps `step` in a function that is bound to the original optimizer.
    vars(double).pop("step", None)
    double._optimizer_step_pre_hooks.clear()
    double._optimizer_step_post_hooks.clear()
    double.state, double.param_groups = defaultdict(dict), [{**group, "params": [param]}]
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for grad in grads:
            param.grad = grad
            double.step()
    return dict(double.state[param])


def fresh_state(optimizer: Optimizer, group: Group, master: torch.Tensor) -> dict[str, Any]:
    """The state that a lazy optimizer would keep for `master`, with arbitrary values."""
    stand_in = Layout.of(master).attach(master.detach().clone())
    return _trial_steps(optimizer, group, stand_in, [torch.ones_like(master)])


def refuse_unless_shardable(optimizer: Optimizer) -> None:
    known = [
        _NOT_ELEMENTWISE.get(cls.__name__.lower())
        for cls in type(optimizer).__mro__
        if cls.__module__.startswith("torch.optim")
    ]
    if any(known) or _depends_on_cut(optimizer):
        instead = next(filter(None, known), "a built-in one (optimizer=lamb, adafactor, came or muon)")
        raise Refusal(
            f"{type(optimizer).__module__}.{type(optimizer).__name__} is not element-wise, so it would give "
            f"wrong updates on shards. Use {instead} from shardtrain.optim, add its sums with Layout.sum, "
            "or keep parameters whole with parallel.zero=0 parallel.tp=1."
        )


@dataclass(frozen=True, eq=False)
class _WatchedAxis(Axis):
    sums: list[torch.Size] = field(default_factory=list)

    def start_all_reduce(self, tensor: torch.Tensor, op: Literal["sum", "max"] = "sum") -> Pending:
        self.sums.append(tensor.shape)
        return Pending()


def _depends_on_cut(optimizer: Optimizer) -> bool:
    """Whether the optimizer gives another result on a shard of a small matrix, without using `Layout.sum`."""
    values = torch.randn(4, 4, 3, generator=torch.Generator().manual_seed(0), device="cpu")
    start, *grads = values * torch.tensor([[0.1], [1.0], [3.0], [9.0]], device="cpu")
    group = {**optimizer.param_groups[0], "lr": 0.1}  # During a warm-up, the real learning rate may be 0.
    axis = _WatchedAxis(size=2)
    whole = replace(Layout.whole("trial", start.shape), axes=(axis,))
    corner = whole.rows(0, 2).select(1, [range(2)])

    def result(layout: Layout, seed: int) -> torch.Tensor:
        param = layout.attach(layout.take(start))
        _trial_steps(optimizer, group, param, [layout.take(grad) for grad in grads], seed)
        return param[:2, :2]

    try:
        uncut, again, cut = result(whole, seed=0), result(whole, seed=1), result(corner, seed=0)
    except Exception:
        log.debug("Could not try %s on a small matrix.", type(optimizer).__name__, exc_info=True)
        return False
    # An optimizer that adds noise cannot be judged by comparing results.
    return (
        not axis.sums and torch.equal(uncut, again) and not torch.allclose(uncut, cut, rtol=1e-4, atol=1e-6)
    )
