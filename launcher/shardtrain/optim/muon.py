"""Muon (Jordan et al., 2024) as torch.optim.Muon computes it, with AdamW for what is not a hidden matrix."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch

from shardtrain.core.layout import Layout
from shardtrain.core.shard import Shard
from shardtrain.ops import GradScaling
from shardtrain.optim.adamw import adamw
from shardtrain.optim.base import Group, ShardOptimizer, Slot, moment_layouts
from shardtrain.optim.owners import on_owners
from shardtrain.optim.settings import MuonSettings
from shardtrain.optim.sums import by_expert

_QUINTIC = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7
# With this many for each rank, matrices of unlike sizes can be dealt out evenly.
_MATRICES_PER_RANK = 4
# A GPU iterates on a matrix of this size for longer than the host takes to launch its kernels.
_STACK_NUMEL = 2**24


class Muon(ShardOptimizer):
    """Orthogonalizes the momentum of matrices, except in groups that set `orthogonalize` to False."""

    settings = MuonSettings

    def state_layouts(self, layout: Layout, group: Group) -> dict[str, Layout]:
        return {"momentum_buffer": layout} if _is_hidden(layout, group) else moment_layouts(layout)

    def wants_more(self, shards: Sequence[Shard]) -> bool:
        layouts = [shard.layout for shard in shards]
        ranks = max((math.prod(axis.size for axis in layout.axes) for layout in layouts), default=1)
        matrices = (sum(map(len, x.spans[0])) if x.is_stack else len(x.shape) == 2 for x in layouts)
        return ranks > 1 and sum(matrices) < _MATRICES_PER_RANK * ranks

    def update(self, slots: Sequence[Slot]) -> None:
        adamw([slot for slot in slots if not _is_hidden(slot.layout, slot.group)], GradScaling())
        alike = defaultdict(list)
        for stack in (slot for slot in slots if _is_hidden(slot.layout, slot.group)):
            for slot in by_expert(stack):
                kind = slot.group["ns_steps"], slot.layout.axes, slot.grad.dtype, slot.grad.device
                alike[kind].append(slot)
        for (num_steps, *_), matrices in alike.items():
            directions = list(map(_direction, matrices))
            on_owners(partial(_orthogonalize_all, num_steps), [slot.layout for slot in matrices], directions)
            for slot, direction in zip(matrices, directions, strict=True):
                slot.decay()
                slot.param.sub_(direction, alpha=slot.group["lr"] * _lr_ratio(slot))


def _is_hidden(layout: Layout, group: Group) -> bool:
    return (len(layout.shape) == 2 or layout.is_stack) and bool(group.get("orthogonalize", True))


def _direction(slot: Slot) -> torch.Tensor:
    """Advances the momentum, and returns a tensor of its own, in the dtype of the iteration."""
    grad, group = slot.grad, slot.group
    average = slot.state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
    direction = grad.lerp(average, group["momentum"]) if group["nesterov"] else average.clone()
    # On a CPU, bf16 matmuls are many times slower than fp32 ones.
    return direction.bfloat16() if direction.is_cuda else direction


def _lr_ratio(slot: Slot) -> float:
    rows, columns = slot.layout.shape
    if slot.group["adjust_lr_fn"] == "original":
        return math.sqrt(max(1, rows / columns))
    return 0.2 * math.sqrt(max(rows, columns))


def _orthogonalize_all(num_steps: int, matrices: list[torch.Tensor]) -> None:
    """In place. A GPU takes small matrices of one shape, such as experts, several at a time."""
    # A product's rounding may depend on how many are computed with it.
    may_stack = not torch.are_deterministic_algorithms_enabled()
    for shape in dict.fromkeys(matrix.shape for matrix in matrices if matrix.numel()):
        alike = [matrix for matrix in matrices if matrix.shape == shape]
        count = max(_STACK_NUMEL // shape.numel(), 1) if may_stack and alike[0].is_cuda else 1
        for some in (alike[first : first + count] for first in range(0, len(alike), count)):
            results = orthogonalize(torch.stack(some) if len(some) > 1 else some[0], num_steps)
            for matrix, result in zip(some, results.view(-1, *shape), strict=True):
                matrix.copy_(result)


def orthogonalize(x: torch.Tensor, num_steps: int) -> torch.Tensor:
    """Pushes the singular values of a matrix, or of each in a stack, towards 1 by Newton-Schulz iteration."""
    if x.size(-2) > x.size(-1):
        return orthogonalize(x.mT, num_steps).mT
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=_SMALLEST_NORM)
    (a, b, c), add_product = _QUINTIC, torch.addmm if x.ndim == 2 else torch.baddbmm
    for _ in range(num_steps):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
