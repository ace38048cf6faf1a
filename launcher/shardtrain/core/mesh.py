"""The arrangement of ranks into data, context, expert, tensor and pipeline axes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, Literal
from weakref import WeakSet

import torch
import torch.distributed as dist

from shardtrain.core.axis import Axis
from shardtrain.core.layout import Layout

_ALONE = Axis()
_groups: WeakSet[dist.ProcessGroup] = WeakSet()
_UNUSED_TAG = 2**30


@dataclass(frozen=True)
class Mesh:
    """`data` is `replica` × `shard`: ZeRO splits state along `shard` and repeats it along `replica`.

    It has the dp × cp ranks that hold the same weights and see different tokens. `context` and `expert` are
    each a run of neighbours within it.
    """

    world: Axis
    data: Axis
    shard: Axis
    replica: Axis
    tensor: Axis
    pipeline: Axis
    timeout: timedelta | None = None
    context: Axis = _ALONE
    expert: Axis = _ALONE
    for_experts: "Mesh | None" = None
    """The same mesh, with only those data ranks that hold the same experts as this one."""

    @classmethod
    def build(
        cls,
        dp: int = 1,
        tp: int = 1,
        pp: int = 1,
        *,
        cp: int = 1,
        ep: int = 1,
        zero: int = 0,
        replicas: int = 1,
        timeout: timedelta | None = None,
    ) -> "Mesh":
        """Arranges the ranks of the default process group. Every rank must call it."""
        world, size = Axis.of(dist.group.WORLD if dist.is_initialized() else None), dp * cp
        if world.size != size * tp * pp:
            raise ValueError(
                f"dp={dp} × cp={cp} × tp={tp} × pp={pp} does not make the {world.size} ranks that run"
            )
        connect = cache(lambda lines, _purpose: _connect(lines, timeout))

        def along(length: int, stride: int, purpose: str = "activations") -> Axis:
            # NCCL runs a group's collectives in turn, on one stream. With a group of their own, activations
            # do not queue behind the weights that ZeRO fetches ahead, even between the same ranks.
            return connect(_lines(world.size, length, stride), purpose)

        def data_axes(ranks: int, shards: int, stride: int) -> dict[str, Any]:
            sizes = {"data": (ranks, stride), "shard": (shards, stride)}
            sizes["replica"] = ranks // shards, shards * stride
            return {name: along(*size, "state") for name, size in sizes.items()}

        # Tensor-parallel ranks communicate most, so they get adjacent numbers and share a host. Pipeline
        # ranks communicate least.
        shards = size // replicas if zero else 1
        mesh = cls(
            world,
            **data_axes(size, shards, tp),
            tensor=along(tp, 1),
            pipeline=along(pp, size * tp),
            timeout=timeout,
            context=along(cp, tp),
            expert=along(ep, tp),
        )
        for_experts = replace(mesh, **data_axes(size // ep, expert_shards(shards, ep), ep * tp))
        return replace(mesh, for_experts=for_experts)

    @classmethod
    def data_parallel(cls, data: Axis, *, zero: int) -> "Mesh":
        """A mesh whose only axis is an existing group."""
        shard, replica = (data, Axis()) if zero else (Axis(), data)
        return cls(data, data, shard, replica, Axis(), Axis())

    @property
    def samples(self) -> Axis:
        """This rank's place among the dp ranks, which take different samples. It has no collectives."""
        return Axis(self.data.size // self.context.size, self.data.rank // self.context.size)

    def holding(self, layout: Layout) -> "Mesh":
        """The mesh over which a parameter is sharded, and its gradient summed."""
        return self.for_experts if layout.by_expert and self.for_experts else self

    def subdivide(self, name: Literal["tensor", "pipeline"], parts: Sequence[Sequence[int]]) -> Axis:
        """Connects the given ranks of an axis, and returns this rank's part. Every rank must call it."""
        length = getattr(self, name).size
        lines = _lines(self.world.size, length, 1 if name == "tensor" else self.world.size // length)
        return _connect(
            [tuple(line[rank] for rank in part) for line in lines for part in parts], self.timeout
        )


def hang_up() -> None:
    """Makes every gloo collective with this rank fail, in all meshes. NCCL's go on waiting."""
    for group in filter(None, (dist.group.WORLD, *_groups)):
        # gloo has no call for this, but it closes all of a group's connections when a wait times out.
        for peer in set(range(group.size())) - {group.rank()}:
            with suppress(RuntimeError):
                nothing = torch.zeros(1, device="cpu")
                group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def expert_shards(shards: int, ep: int) -> int:
    """Over how many ranks ZeRO splits an expert, if it splits every other weight over `shards`."""
    return shards // math.gcd(shards, ep)


def _lines(num_ranks: int, length: int, stride: int) -> tuple[tuple[int, ...], ...]:
    """The global ranks of each group of `length` ranks that lie `stride` apart."""
    grid = torch.arange(num_ranks, device="cpu").view(-1, length, stride)
    return tuple(map(tuple, grid.mT.flatten(0, 1).tolist()))


def _connect(groups: Sequence[Sequence[int]], timeout: timedelta | None) -> Axis:
    mine = Axis()
    for ranks in groups:
        if len(ranks) > 1:
            group = dist.new_group(list(ranks), timeout)
            if dist.get_rank() in ranks:
                mine = Axis.of(group)
                _groups.add(group)
    return mine
