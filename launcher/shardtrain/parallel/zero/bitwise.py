"""What `trainer.bitwise` changes in ZeRO: who owns a tensor, and how the pieces' gradients are added.

Each tensor has one owner. No shard's edge then falls inside it, so its norm and any optimizer's update of it
are the same calls on the same shapes in every layout.
"""

import zlib
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import torch
from torch import nn

from shardtrain.core import scratch
from shardtrain.core.gradient import Dense
from shardtrain.core.layout import Layout, even_split
from shardtrain.core.mesh import Mesh
from shardtrain.parallel.zero.packing import Packed
from shardtrain.parallel.zero.partition import Partition
from shardtrain.parallel.zero.policy import Policy


def with_owners(buckets: Sequence[Packed], trainable: Collection[nn.Parameter], mesh: Mesh) -> list[Packed]:
    """From the largest down, each trained tensor goes to the shard rank that has the least so far."""
    parameters = [p for packed in buckets for p in packed.parameters if p in trainable]
    owners, loads = {}, dict[bool, list[int]]()
    for parameter in sorted(parameters, key=lambda p: (not Layout.of(p).partial_over, -Layout.of(p).numel)):
        layout = Layout.of(parameter)
        held = loads.setdefault(layout.by_expert, [0] * mesh.holding(layout).shard.size)
        if layout.partial_over:
            # Two pipeline stages must agree on a tied weight's owner, although their other weights differ.
            owners[parameter] = zlib.crc32(layout.name.encode()) % len(held)
        else:
            owners[parameter] = held.index(min(held))
        held[owners[parameter]] += layout.numel
    return [b._replace(owners=tuple(owners[p] for p in b.parameters if p in owners)) for b in buckets]


class OrderedSum:
    """Adds one bucket's gradients piece by piece, in the order of the pieces in the global batch.

    The data ranks take the pieces in turn. After each backward pass, every rank gets one range of the bucket
    from all the others, and adds those to its running sum in rank order. A ring could not keep that order.
    """

    def __init__(self, partition: Partition, mesh: Mesh, policy: Policy) -> None:
        self._axis, self._device = mesh.data, policy.device
        size = mesh.data.size
        # Two ranks add up what they own. With more, all would queue at the owner of a large tensor, so they
        # add up equal ranges, and pass those to the owners once a step.
        self.is_in_place = size == mesh.shard.size == 2 and not (policy.offload and policy.on_gpu)
        owned = [range(*ends) for ends in pairwise(partition.cuts)]
        self._owned = owned * mesh.replica.size
        self._summed = (
            owned if self.is_in_place else [even_split(partition.numel, size, r) for r in range(size)]
        )
        self.numel, self.num_peers = len(self._summed[mesh.data.rank]), size - 1
        self._total: torch.Tensor | None = None

    def clear(self) -> None:
        self._total = None

    def add(self, piece: torch.Tensor, owned: torch.Tensor) -> Iterator[None]:
        """Takes this rank's gradient of the whole bucket. It yields where it would wait."""
        axis, parts = self._axis, [piece[span.start : span.stop] for span in self._summed]
        rows = list(scratch.empty([self.num_peers, self.numel], piece.dtype, piece.device))
        rows.insert(axis.rank, parts[axis.rank])
        pending = axis.start_exchange(parts, rows)
        yield
        pending.wait()
        if self._total is None:
            self._total = (
                owned if self.is_in_place else scratch.empty([self.numel], torch.float32, self._device)
            )
            self._total.copy_(without_negative_zeros(rows.pop(0)))
        for row in rows:
            Dense(row).write(self._total, add=True)

    def deliver(self, owned: torch.Tensor) -> Iterator[None]:
        """Ends the sum, and writes this rank's shard of it into `owned`."""
        total, self._total = self._total, None
        if total is None:
            owned.zero_()
        elif not self.is_in_place:
            axis = self._axis
            sends = [_overlap(total, self._summed[axis.rank], theirs) for theirs in self._owned]
            receives = [_overlap(owned, self._owned[axis.rank], theirs) for theirs in self._summed]
            receives[axis.rank].copy_(sends[axis.rank])
            pending = axis.start_exchange(sends, receives)
            yield
            pending.wait()


def without_negative_zeros(first: torch.Tensor) -> torch.Tensor:
    """A sum that starts so is not changed by the zeros of a rank that has no piece, since -0 + 0 is +0."""
    return first.add_(0)


def _overlap(flat: torch.Tensor, held: range, wanted: range) -> torch.Tensor:
    """Of `flat`, which is the range `held` of a bucket, the part that also lies in `wanted`."""
    return flat[max(wanted.start - held.start, 0) : max(wanted.stop - held.start, 0)]
