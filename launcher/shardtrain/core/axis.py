"""One axis of the mesh, and the collectives on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from shardtrain.core import scratch
from shardtrain.core.phases import phase

T = TypeVar("T")


class Pending:
    """Collectives under way. On a GPU, `wait` orders the current stream after them."""

    def __init__(self, *works: Any) -> None:
        self._works = works

    def wait(self) -> None:
        if self._works:
            with phase("waiting for other ranks"):
                for work in self._works:
                    work.wait()
            self._works = ()


@dataclass(frozen=True)
class Axis:
    """A group of ranks. With one rank it needs no process group, and its collectives do nothing."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "Axis":
        return cls() if group is None else cls(group.size(), group.rank(), group)

    def start_all_reduce(self, tensor: torch.Tensor, op: Literal["sum", "max"] = "sum") -> Pending:
        """Reduces in place. On gloo, "max" drops a NaN that is not on rank 0."""
        if self.size == 1:
            return Pending()
        if not tensor.is_contiguous():
            raise ValueError("all_reduce needs a contiguous tensor: gloo gives wrong sums on strided ones")
        reduce_op = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX
        return Pending(dist.all_reduce(tensor, reduce_op, self.group, async_op=True))

    def all_reduce(self, tensor: torch.Tensor, op: Literal["sum", "max"] = "sum") -> torch.Tensor:
        if self._needs_gpu(tensor):
            return tensor.copy_(self.all_reduce(tensor.cuda(), op))
        self.start_all_reduce(tensor, op).wait()
        return tensor

    def all_reduce_in_order(self, flat: torch.Tensor) -> None:
        """Adds in rank order. A ring's order depends on an element's place in the buffer."""
        if self.size <= 2 or self._needs_gpu(flat):
            self.all_reduce(flat)
            return
        cuts = [len(flat) * rank // self.size for rank in range(self.size + 1)]
        parts = _split(flat, cuts)
        rows = list(parts[self.rank].repeat(self.size, 1))
        self.start_exchange(parts, rows).wait()
        parts[self.rank].copy_(reduce(torch.Tensor.add_, rows))
        self.start_gather_in_place(flat, cuts).wait()

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked in rank order."""
        if self.size == 1:
            return tensor.unsqueeze(0)
        if self._needs_gpu(tensor):
            return self.all_gather(tensor.cuda()).cpu()
        stacked = tensor.new_empty((self.size, *tensor.shape))
        Pending(_all_gather(stacked.view(-1), tensor.contiguous().view(-1), self.group)).wait()
        return stacked

    def all_gather_objects(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's value on rank 0. The others get an empty list."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def all_to_all(self, rows: torch.Tensor, sends: list[int], receives: list[int]) -> torch.Tensor:
        """Sends the next `sends[r]` rows to each rank r, and returns those that arrive, in rank order."""
        if self.size == 1:
            return rows
        if self._needs_gpu(rows):
            return self.all_to_all(rows.cuda(), sends, receives).cpu()
        arrived = rows.new_empty((sum(receives), *rows.shape[1:]))
        work = dist.all_to_all_single(arrived, rows.contiguous(), receives, sends, self.group, async_op=True)
        Pending(work).wait()
        return arrived

    def start_exchange(self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor]) -> Pending:
        """Sends `sends[r]` to each other rank r, and fills `receives[r]` from it. Nothing is allocated."""
        if not sends[0].is_cpu:
            into, out = ([t[:0] if r == self.rank else t for r, t in enumerate(s)] for s in (receives, sends))
            return Pending(dist.all_to_all(into, out, self.group, async_op=True))
        peers = [rank for rank in range(self.size) if rank != self.rank]
        return Pending(
            *(dist.irecv(receives[r], group=self.group, group_src=r) for r in peers if receives[r].numel()),
            *(dist.isend(sends[r], group=self.group, group_dst=r) for r in peers if sends[r].numel()),
        )

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrites `tensor` with rank 0's."""
        if self.size > 1:
            dense = tensor.contiguous()
            dist.broadcast(dense.view(-1).view(torch.uint8), group=self.group, group_src=0)
            if dense is not tensor:
                tensor.copy_(dense)

    def start_gather_in_place(self, flat: torch.Tensor, cuts: Sequence[int]) -> Pending:
        """Fills each `flat[cuts[r]:cuts[r + 1]]` from rank r, and allocates nothing."""
        if self.size == 1:
            return Pending()
        if not flat.is_cpu and _is_even(cuts):
            return Pending(_all_gather(flat, flat[cuts[self.rank] : cuts[self.rank + 1]], self.group))
        parts = _split(flat, cuts)
        if not flat.is_cpu:
            return Pending(dist.all_gather(parts, parts[self.rank], self.group, async_op=True))
        # gloo's all-gather takes only equal parts, and makes a hidden copy of the whole.
        return Pending(
            *(
                dist.broadcast(part, group=self.group, group_src=owner, async_op=True)
                for owner, part in enumerate(parts)
                if part.numel()
            )
        )

    def start_reduce_scatter(
        self, flat: torch.Tensor, cuts: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor, Pending]:
        """Sums `flat[cuts[r]:cuts[r + 1]]` over all ranks, for rank r.

        Returns this rank's part of `flat`, and rows that the caller must still add to it after the wait.
        NCCL sums in place, in `flat`'s dtype, and leaves no rows. gloo's reduce-scatter is an all-reduce
        underneath, so there each rank sends every owner its part, which takes half the bytes.
        """
        own = flat[cuts[self.rank] : cuts[self.rank + 1]]
        peers = [rank for rank in range(self.size) if rank != self.rank] if flat.is_cpu else []
        rows = scratch.empty([len(peers), own.numel()], flat.dtype, flat.device)
        if self.size == 1:
            return own, rows, Pending()
        if not flat.is_cpu and _is_even(cuts):
            return own, rows, Pending(_reduce_scatter(own, flat, self.group))
        parts = _split(flat, cuts)
        if not flat.is_cpu:
            return own, rows, Pending(dist.reduce_scatter(own, parts, group=self.group, async_op=True))
        return own, rows, self.start_exchange(parts, [*rows[: self.rank], own, *rows[self.rank :]])

    def reduce_scatter(self, parts: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks of `parts[r]`, for rank r. It may overwrite `parts`."""
        parts = parts.contiguous()
        own, rows, pending = self.start_reduce_scatter(
            parts.view(-1), range(0, parts.numel() + 1, parts[0].numel())
        )
        pending.wait()
        # Not a view, since the caller may edit the result in place.
        own = own.view_as(parts[0])
        return own + rows.sum(0).view_as(own) if len(rows) else own.clone()

    def _needs_gpu(self, tensor: torch.Tensor) -> bool:
        """A user's own process group may have no back end for host tensors."""
        return tensor.is_cpu and self.size > 1 and dist.get_backend(self.group) == "nccl"


def _split(flat: torch.Tensor, cuts: Sequence[int]) -> list[torch.Tensor]:
    return [flat[start:stop] for start, stop in pairwise(cuts)]


def _is_even(cuts: Sequence[int]) -> bool:
    """Whether NCCL can use a single collective. It runs uneven parts as a group of one for each rank."""
    return len({stop - start for start, stop in pairwise(cuts)}) == 1


# torch 2.13 renamed these two collectives and deprecated the names that 2.11 has.
def _all_gather(whole: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup | None) -> Any:
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, part, group, async_op=True)


def _reduce_scatter(part: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup | None) -> Any:
    collective = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return collective(part, whole, group=group, async_op=True)
