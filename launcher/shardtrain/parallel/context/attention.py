"""Attention over positions that lie on several ranks.

Each rank gathers the keys and values of the whole row, and attends from its own queries. That suits any mask,
any number of key-value heads and any kernel. The gathered copy is freed after the forward pass and gathered
again for the backward pass, so only one layer's exists at a time.

Shapes: B rows of T positions, of which a rank has two chunks of W; H heads; C channels of a key and a value.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardtrain.core.axis import Axis
from shardtrain.core.batches.documents import Attention, Documents


def own_chunks(rank: int, num_ranks: int) -> tuple[int, int]:
    return rank, 2 * num_ranks - 1 - rank


@dataclass(frozen=True)
class SplitDocuments(Documents):
    """The documents of one context rank's positions."""

    axis: Axis = field(default_factory=Axis)
    parts: tuple[Documents, ...] = ()
    """Those of each chunk, row by row."""

    def moved(self, copied: Callable[[torch.Tensor], torch.Tensor]) -> "SplitDocuments":
        return replace(self, parts=tuple(part.moved(copied) for part in self.parts))

    def attend(self, attention: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        own, width = torch.cat([k.transpose(1, 2), v.transpose(1, 2)], -1), q.size(2) // 2
        whole = _gather(own, self.axis)  # [B, T, H, C]
        ends = [(chunk + 1) * width for chunk in own_chunks(self.axis.rank, self.axis.size)]
        parts, outputs = iter(self.parts), []
        for queries, row in zip(q.split(1), whole.split(1), strict=True):
            for chunk, end in zip(queries.chunk(2, 2), ends, strict=True):
                part = next(parts)
                seen = row[:, end - width - part.earlier : end].transpose(1, 2)
                outputs.append(attention(part, chunk, *seen.split([k.size(3), v.size(3)], -1)))
        y = torch.cat(outputs, 1).view(len(q), 2 * width, *outputs[0].shape[2:])
        if y.requires_grad:
            y = _gather_again(y, own.detach(), whole.detach(), self.axis)
            whole.untyped_storage().resize_(0)
        return y


def _fill(whole: torch.Tensor, own: torch.Tensor, axis: Axis) -> torch.Tensor:
    front, back = whole.unflatten(1, (2, axis.size, -1)).unbind(1)  # [B, cp, W, H, C]
    early, late = axis.all_gather(own).transpose(0, 1).chunk(2, 2)
    front.copy_(early)
    back.copy_(late.flip(1))
    return whole


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, axis: Axis) -> torch.Tensor:
        ctx.axis = axis
        return _fill(own.new_empty(len(own), axis.size * own.size(1), *own.shape[2:]), own, axis)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        front, back = grads[0].unflatten(1, (2, ctx.axis.size, -1)).movedim(2, 0).unbind(2)
        return ctx.axis.reduce_scatter(torch.cat([front, back.flip(0)], 2)), None


class _GatherAgain(torch.autograd.Function):
    """Refills the storage that attention's saved keys and values are views of, just before it needs them."""

    @staticmethod
    def forward(
        ctx: Any, y: torch.Tensor, own: torch.Tensor, whole: torch.Tensor, axis: Axis
    ) -> torch.Tensor:
        # Saved as tensors, so that under recomputation these are the recomputed ones too.
        ctx.save_for_backward(own, whole)
        ctx.axis = axis
        return y.detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        own, whole = ctx.saved_tensors
        # Recomputation may stop before it frees the storage. All ranks stop at the same place.
        if not whole.untyped_storage().nbytes():
            whole.untyped_storage().resize_(whole.nbytes)
            # `.data` has its own version counter, so autograd does not take this for an edit.
            _fill(whole.data, own, ctx.axis)
        return grads[0], None, None, None


_gather: Callable[..., torch.Tensor] = _Gather.apply
_gather_again: Callable[..., torch.Tensor] = _GatherAgain.apply
