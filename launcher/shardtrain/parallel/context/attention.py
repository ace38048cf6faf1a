"""Attention over positions that lie on several ranks.

Each rank gathers the keys and values of the whole row, and attends from its own queries. That suits any mask,
any number of key-value heads and any kernel. The gathered copy is freed after the forward pass, and gathered
again for the backward pass while the layer above it computes.

A rank's early queries see only the front half of a row. So the back half travels while they attend, and its
gradient travels back during their backward pass.

Shapes: B rows of T positions, of which a rank has two chunks of W; H heads; C channels of a key and a value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from shardtrain.core.axis import Axis, Pending
from shardtrain.core.batches.documents import Attention, Documents
from shardtrain.core.gradient import Function, unchanged, with_backward


def own_chunks(rank: int, num_ranks: int) -> tuple[int, int]:
    return rank, 2 * num_ranks - 1 - rank


@dataclass(frozen=True)
class SplitDocuments(Documents):
    """The documents of one context rank's positions."""

    axis: Axis = field(default_factory=Axis)
    parts: tuple[Documents, ...] = ()
    """Those of each chunk, row by row."""
    is_recomputed: bool = False
    """Whether each layer runs again just before its backward pass, and so keeps nothing until then."""
    _below: "list[_Freed]" = field(default_factory=list, init=False, compare=False)
    """The keys and values of the last layer that attended, if any has."""

    def moved(self, copied: Callable[[torch.Tensor], torch.Tensor]) -> "SplitDocuments":
        return replace(self, parts=tuple(part.moved(copied) for part in self.parts))

    def attend(self, attention: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        own, width = torch.cat([k.transpose(1, 2), v.transpose(1, 2)], -1), q.size(2) // 2
        whole = own.new_empty(len(own), self.axis.size * own.size(1), *own.shape[2:])  # [B, T, H, C]
        halves = _Half(self.axis, width, is_back=False), _Half(self.axis, width, is_back=True)
        tickets = [half.send(chunk) for chunk, half in zip(own.chunk(2, 1), halves, strict=True)]
        ends = [(chunk + 1) * width for chunk in own_chunks(self.axis.rank, self.axis.size)]
        arrived: list[torch.Tensor] = []
        rows: list[Sequence[torch.Tensor]] = []
        parts, outputs = iter(self.parts), []
        for row, queries in enumerate(q.split(1)):
            for side, chunk in enumerate(queries.chunk(2, 2)):
                if row == 0:
                    arrived.append(_Receive.apply(tickets[side], halves[side], whole, *arrived))
                    rows.append(arrived[side].split(1))
                part, end = next(parts), ends[side]
                seen = rows[side][row][:, end - width - part.earlier : end].transpose(1, 2)
                outputs.append(attention(part, chunk, *seen.split([k.size(3), v.size(3)], -1)))
        y = torch.cat(outputs, 1).view(len(q), 2 * width, *outputs[0].shape[2:])
        if not y.requires_grad or self.is_recomputed:
            return y
        freed = _Freed(own.detach(), whole, halves)
        below, self._below[:] = tuple(self._below), [freed]
        return with_backward(y, unchanged, partial(_gather_again, freed, below))


class _Half:
    """The front or the back half of the rows. Each rank has one chunk [B, W, H, C] of it."""

    def __init__(self, axis: Axis, width: int, *, is_back: bool) -> None:
        self._axis, self._width, self._is_back = axis, width, is_back
        self._under_way: list[tuple[Pending, Sequence[torch.Tensor]]] = []

    def send(self, own: torch.Tensor) -> torch.Tensor:
        """Returns an empty ticket, which only ties this call to `_Receive` in the graph."""
        self.start_gather(own.detach())
        return with_backward(own, lambda own: own.new_empty(0), self.finish_reduce)

    def start_gather(self, own: torch.Tensor) -> None:
        chunks = own.new_empty(self._axis.size, *own.shape)
        chunks[self._axis.rank] = own
        pending = self._axis.start_gather_in_place(chunks.view(-1), self._cuts(chunks))
        self._under_way.append((pending, chunks.unbind()))

    def finish_gather(self, whole: torch.Tensor) -> None:
        # `.data` has its own version counter, so autograd does not take this for an edit of what it saved.
        for place, chunk in zip(self._by_rank(whole.data), self._finished(), strict=True):
            place.copy_(chunk)

    def start_reduce(self, grad: torch.Tensor) -> None:
        chunks = torch.stack(self._by_rank(grad))
        own, others, pending = self._axis.start_reduce_scatter(chunks.view(-1), self._cuts(chunks))
        self._under_way.append((pending, (own.view_as(chunks[0]), others)))

    def finish_reduce(self, ticket: torch.Tensor) -> torch.Tensor:
        own, others = self._finished()
        return own + others.sum(0).view_as(own)

    def _by_rank(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """`rows` are whole, or for the front half they may end with it."""
        size, chunks = self._axis.size, tuple(rows.split(self._width, 1))
        return chunks[: size - 1 : -1] if self._is_back else chunks[:size]

    def _cuts(self, chunks: torch.Tensor) -> range:
        return range(0, chunks.numel() + 1, chunks[0].numel())

    def _finished(self) -> Sequence[torch.Tensor]:
        pending, tensors = self._under_way.pop()
        pending.wait()
        return tensors


class _Receive(Function):
    """It returns as much of `whole` as has arrived. For the back half, it also takes the front half."""

    @staticmethod
    def forward(
        ctx: Any, ticket: torch.Tensor, half: _Half, whole: torch.Tensor, *front: Any
    ) -> torch.Tensor:
        ctx.half, ctx.fronts = half, [each.size(1) for each in front]
        half.finish_gather(whole)
        return whole.data if front else whole.data[:, : whole.size(1) // 2].detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.half.start_reduce(grad)
        return grad.new_empty(0), None, None, *(grad[:, :length] for length in ctx.fronts)


class _Freed:
    """Empties the storage that attention's saved keys and values are views of, and later refills it."""

    def __init__(self, own: torch.Tensor, whole: torch.Tensor, halves: Sequence[_Half]) -> None:
        self._own: torch.Tensor | None = own
        self._whole: torch.Tensor | None = whole
        self._halves = halves
        whole.untyped_storage().resize_(0)

    def start(self) -> None:
        if self._own is not None:
            for half, chunk in zip(self._halves, self._own.chunk(2, 1), strict=True):
                half.start_gather(chunk)
            self._own = None

    def finish(self) -> None:
        self.start()
        if self._whole is not None:
            self._whole.untyped_storage().resize_(self._whole.nbytes)
            for half in self._halves:
                half.finish_gather(self._whole)
            self._whole = None


def _gather_again(freed: _Freed, below: Sequence[_Freed], grad: torch.Tensor) -> torch.Tensor:
    freed.finish()
    for each in below:
        each.start()
    return grad
