"""Fake ranks and buffers for the engine's code to use while planning. They send and allocate nothing."""

from collections import Counter
from collections.abc import Hashable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn

from shardtrain.core.axis import Axis, Pending
from shardtrain.core.layout import Layout
from shardtrain.core.mesh import Mesh, expert_shards
from shardtrain.core.streams import HostLink, pinned_bytes
from shardtrain.parallel.zero.disk_offload import DiskOffload

META = torch.device("meta")


def all_reduced(num_bytes: float, size: int) -> float:
    """What each of `size` ranks sends in a ring all-reduce."""
    return 2 * num_bytes * (size - 1) / size


@dataclass(frozen=True, eq=False)
class CountingAxis(Axis):
    """Counts the bytes that this rank would send, and the collectives that would carry them."""

    tally: Counter[str] = field(default_factory=Counter, repr=False)

    def start_all_reduce(self, tensor: torch.Tensor, op: Literal["sum", "max"] = "sum") -> Pending:
        return self._count(all_reduced(tensor.nbytes, self.size))

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        self._count(tensor.nbytes * (self.size - 1))
        return tensor.new_empty((self.size, *tensor.shape))

    def all_to_all(self, rows: torch.Tensor, sends: list[int], receives: list[int]) -> torch.Tensor:
        self._count(rows[sends[self.rank] :].nbytes)
        return rows.new_empty((sum(receives), *rows.shape[1:]))

    def start_gather_in_place(self, flat: torch.Tensor, cuts: Sequence[int]) -> Pending:
        return self._count((cuts[self.rank + 1] - cuts[self.rank]) * flat.itemsize * (self.size - 1))

    def start_reduce_scatter(
        self, flat: torch.Tensor, cuts: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor, Pending]:
        own = flat[cuts[self.rank] : cuts[self.rank + 1]]
        return own, flat.new_empty(0, own.numel()), self._count(flat.nbytes - own.nbytes)

    def _count(self, num_bytes: float) -> Pending:
        self.tally.update(bytes=round(num_bytes), collectives=1)
        return Pending()


class LoneMesh(Mesh):
    """One rank's view of a mesh whose other ranks do not exist."""

    @classmethod
    def of(
        cls,
        *,
        dp: int = 1,
        tp: int = 1,
        pp: int = 1,
        cp: int = 1,
        ep: int = 1,
        shards: int = 1,
        shard_rank: int = 0,
    ) -> "LoneMesh":
        """`dp` counts all the ranks of the data axis, the context ranks among them."""

        def over(size: int, parts: int) -> "LoneMesh":
            shard, replica = CountingAxis(parts, shard_rank * parts // shards), CountingAxis(size // parts)
            return cls(Axis(), CountingAxis(size), shard, replica, tensor, pipeline, None, context, expert)

        tensor, pipeline, context, expert = map(CountingAxis, (tp, pp, cp, ep))
        return replace(over(dp, shards), for_experts=over(max(dp // ep, 1), expert_shards(shards, ep)))

    def subdivide(self, name: Literal["tensor", "pipeline"], parts: Sequence[Sequence[int]]) -> Axis:
        return CountingAxis(len(parts[0]))


class NoHost(HostLink):
    def __init__(self, *, pins: bool) -> None:
        super().__init__(META)
        self._pins = pins

    def host_zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        taken = pinned_bytes(numel * dtype.itemsize) // dtype.itemsize if self._pins else numel
        return torch.empty(taken, dtype=dtype, device=META)[:numel]


class NoDisk(DiskOffload):
    def __init__(self) -> None:
        self._storages: list[torch.UntypedStorage] = []

    def zeros(self, owner: Hashable, numel: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(numel, dtype=dtype, device=META)
        self._storages.append(tensor.untyped_storage())
        return tensor

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._storages


def meta_copy(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Copies a model to the meta device. Its buffers become expanded zeros on the host, for `parallelize`."""

    def cast(tensor: torch.Tensor) -> torch.dtype:
        return dtype if tensor.is_floating_point() else tensor.dtype

    doubles: dict[int, Any] = {
        id(p): nn.Parameter(torch.empty(p.shape, dtype=cast(p), device=META), p.requires_grad)
        for p in model.parameters()
    }
    for parameter in model.parameters():
        if Layout.of(parameter).by_expert:
            Layout.of(parameter).attach(doubles[id(parameter)])
    doubles |= {id(b): torch.zeros((), dtype=cast(b)).expand(b.shape) for b in model.buffers()}
    return deepcopy(model, doubles)
