"""One axis of the mesh, and the collectives on it."""

from collections.abc import Sequence
from dataclasses import dataclass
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
        if tensor.is_cpu and self.size > 1 and dist.get_backend(self.group) == "nccl":
            # A user's own group may have no back end for the host.
            return tensor.copy_(self.all_reduce(tensor.cuda(), op))
        self.start_all_reduce(tensor, op).wait()
        return tensor

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked in rank order."""
        if self.size == 1:
            return tensor.unsqueeze(0)
        stacked = tensor.new_empty((self.size, *tensor.shape))
        Pending(
            dist.all_gather(list(stacked.unbind()), tensor.contiguous(), self.group, async_op=True)
        ).wait()
        return stacked

    def all_gather_objects(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrites `tensor` with rank 0's."""
        if self.size > 1:
            dense = tensor.contiguous()
            dist.broadcast(dense.view(-1).view(torch.uint8), group=self.group, group_src=0)
            if dense is not tensor:
                tensor.copy_(dense)

    def start_gather_in_place(self, flat: torch.Tensor, cuts: Sequence[int]) -> Pending:
        """Fills each `flat[cuts[r]:cuts[r + 1]]` from rank r."""
        if self.size == 1:
            return Pending()
        parts = [flat[start:stop] for start, stop in pairwise(cuts)]
        if flat.is_cuda:
            return Pending(dist.all_gather(parts, parts[self.rank], self.group, async_op=True))
        # gloo's all-gather takes only equal parts, and makes a hidden copy of the whole.
        return Pending(
            *(
                dist.broadcast(part, group=self.group, group_src=owner, async_op=True)
                for owner, part in enumerate(parts)
                if part.numel()
            )
        )

    def start_exchange(
        self, flat: torch.Tensor, cuts: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor, Pending]:
        """Sends `flat[cuts[r]:cuts[r + 1]]` to rank r. Returns this rank's part, and a row from each peer.

        Adding them up completes a reduce-scatter. Done so, a 16-bit wire format still gets an fp32 sum,
        the order of the sum is fixed, and gloo sends half the bytes.
        """
        parts = [flat[start:stop] for start, stop in pairwise(cuts)]
        own, peers = parts[self.rank], [rank for rank in range(self.size) if rank != self.rank]
        others = scratch.empty([len(peers), own.numel()], flat.dtype, flat.device)
        if flat.is_cuda and peers:
            nothing = flat[:0]
            received = [*others[: self.rank], nothing, *others[self.rank :]]
            sent = [*parts[: self.rank], nothing, *parts[self.rank + 1 :]]
            return own, others, Pending(dist.all_to_all(received, sent, self.group, async_op=True))
        # gloo's all-to-all would copy this rank's own part too.
        works = [
            dist.irecv(row, group=self.group, group_src=peer)
            for row, peer in zip(others, peers, strict=True)
            if row.numel()
        ]
        works += [
            dist.isend(parts[peer], group=self.group, group_dst=peer) for peer in peers if parts[peer].numel()
        ]
        return own, others, Pending(*works)
