"""The arrangement of ranks into data, tensor and pipeline axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist

from shardtrain.core.axis import Axis

# Tensor-parallel ranks communicate most, so they get adjacent numbers and share a host. Pipeline ranks
# communicate least.
_DIMS = {"pipeline": (0,), "replica": (1,), "shard": (2,), "data": (1, 2), "tensor": (3,)}


@dataclass(frozen=True)
class Mesh:
    """`data` is `replica` × `shard`: ZeRO splits state along `shard` and repeats it along `replica`."""

    world: Axis
    data: Axis
    shard: Axis
    replica: Axis
    tensor: Axis
    pipeline: Axis
    timeout: timedelta | None = None

    @classmethod
    def build(
        cls,
        dp: int = 1,
        tp: int = 1,
        pp: int = 1,
        *,
        zero: int = 0,
        replicas: int = 1,
        timeout: timedelta | None = None,
    ) -> "Mesh":
        """Arranges the ranks of the default process group. Every rank must call it."""
        world = Axis.of(dist.group.WORLD if dist.is_initialized() else None)
        if world.size != dp * tp * pp:
            raise ValueError(f"dp={dp} × tp={tp} × pp={pp} does not make the {world.size} ranks that run")
        replicas = replicas if zero else dp
        shape = (pp, replicas, dp // replicas, tp)
        lines = {name: _lines(shape, name) for name in _DIMS}
        connected = {line: _connect(line, timeout) for line in dict.fromkeys(lines.values())}
        return cls(world, timeout=timeout, **{name: connected[line] for name, line in lines.items()})

    @classmethod
    def data_parallel(cls, data: Axis, *, zero: int) -> "Mesh":
        """A mesh whose only axis is an existing group."""
        shard, replica = (data, Axis()) if zero else (Axis(), data)
        return cls(data, data, shard, replica, Axis(), Axis())

    def subdivide(self, name: Literal["tensor", "pipeline"], parts: Sequence[Sequence[int]]) -> Axis:
        """Connects the given ranks of an axis, and returns this rank's part. Every rank must call it."""
        shape = (self.pipeline.size, self.replica.size, self.shard.size, self.tensor.size)
        groups = [tuple(line[rank] for rank in part) for line in _lines(shape, name) for part in parts]
        return _connect(groups, self.timeout)


def _lines(shape: tuple[int, ...], name: str) -> tuple[tuple[int, ...], ...]:
    """The global ranks of each group along an axis."""
    dims = _DIMS[name]
    grid = torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)
    grid = grid.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
    return tuple(map(tuple, grid.flatten(0, -2).tolist()))


def _connect(groups: Sequence[Sequence[int]], timeout: timedelta | None) -> Axis:
    mine = Axis()
    for ranks in groups:
        if len(ranks) > 1:
            group = dist.new_group(list(ranks), timeout)
            if dist.get_rank() in ranks:
                mine = Axis.of(group)
    return mine
