"""Muon (Jordan et al., 2024) as torch.optim.Muon computes it, with AdamW for what is not a hidden matrix."""

import math
from collections.abc import Sequence

import torch

from shardtrain.core.layout import Layout
from shardtrain.optim.adamw import adamw, moment_layouts
from shardtrain.optim.base import Group, ShardOptimizer, Slot
from shardtrain.optim.settings import MuonSettings
from shardtrain.optim.sums import Summing, in_lockstep

_QUINTIC = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7


class Muon(ShardOptimizer):
    """Orthogonalizes the momentum of matrices, except in groups that set `orthogonalize` to False."""

    settings = MuonSettings

    def state_layouts(self, layout: Layout, group: Group) -> dict[str, Layout]:
        return {"momentum_buffer": layout} if _is_hidden(layout, group) else moment_layouts(layout)

    def update(self, slots: Sequence[Slot]) -> None:
        adamw([slot for slot in slots if not _is_hidden(slot.layout, slot.group)])
        in_lockstep(_update, [slot for slot in slots if _is_hidden(slot.layout, slot.group)])


def _is_hidden(layout: Layout, group: Group) -> bool:
    return (len(layout.shape) == 2 or layout.is_stack) and bool(group.get("orthogonalize", True))


def _update(slot: Slot) -> Summing[None]:
    layout, param, grad, state, group, _ = slot
    average = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
    (whole,) = yield [layout.place(grad.lerp(average, group["momentum"]) if group["nesterov"] else average)]
    if param.numel():
        slot.decay()
        param.sub_(layout.take(orthogonalize(whole, group["ns_steps"])), alpha=group["lr"] * _lr_ratio(slot))


def _lr_ratio(slot: Slot) -> float:
    rows, columns = slot.layout.shape
    if slot.group["adjust_lr_fn"] == "original":
        return math.sqrt(max(1, rows / columns))
    return 0.2 * math.sqrt(max(rows, columns))


def orthogonalize(matrix: torch.Tensor, num_steps: int) -> torch.Tensor:
    """Pushes the singular values towards 1 by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, num_steps).T
    # On a CPU, bf16 matmuls are many times slower than fp32 ones.
    x = matrix.bfloat16() if matrix.is_cuda else matrix
    x = x / x.norm().clamp(min=_SMALLEST_NORM)
    a, b, c = _QUINTIC
    for _ in range(num_steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
