"""The gradients of one bucket, from the backward pass to the owner's fp32 shard."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from shardtrain import ops
from shardtrain.core import scratch
from shardtrain.core.gradient import Dense, Gradient
from shardtrain.core.mesh import Mesh
from shardtrain.core.streams import HostLink, Transfer
from shardtrain.parallel.zero.partition import Partition
from shardtrain.parallel.zero.policy import Policy

_MAX_ROWS_ADDED_SINGLY = 8


@dataclass(frozen=True)
class Measure:
    """Which statistics to take."""

    norm_type: float
    scaling: ops.GradScaling


class Gradients:
    """Below stage 2, gradients gather in a lasting fp32 buffer that is reduced once a step.

    From stage 2 on, each backward pass fills a buffer in the working precision, which is reduced into
    the owner's fp32 shard and freed.
    """

    def __init__(self, partition: Partition, mesh: Mesh, policy: Policy, link: HostLink) -> None:
        self._partition, self._shard_axis, self._policy, self._link = partition, mesh.shard, policy, link
        self._sum_axes = [
            axis for axis in (mesh.replica, *partition.layouts[0].partial_over) if axis.size > 1
        ]
        # A lone rank has no traffic to save: it keeps gradients where the optimizer is, whatever the stage.
        self.lasting = policy.stage < 2 and mesh.data.size > 1
        self.lasting |= mesh.shard.size == 1 and not policy.offload
        self.full = torch.zeros(partition.numel, device=policy.device) if self.lasting else None
        if policy.offload:
            self.owned = link.host_zeros(partition.owned_numel, torch.float32)
        elif self.full is not None:
            self.owned = self.full[partition.owned]
        else:
            self.owned = torch.zeros(partition.owned_numel, device=policy.device)
        self.clear()

    def clear(self) -> None:
        """Forgets all gradients. The first write replaces old values, which saves a pass of zeroing."""
        self.complete = False
        self.measured: tuple[Measure, torch.Tensor] | None = None
        self._written: set[int] = set()
        self._owned_has_sum = False

    @property
    def has_unsent(self) -> bool:
        return bool(self._written) and not (self.lasting and self.complete)

    def collect(self, index: int, gradient: Gradient) -> None:
        self.reopen()
        gradient.write(self._partition.view(self._buffer(), index), add=index in self._written)
        self._written.add(index)

    def reopen(self) -> None:
        """Lets more gradients join a complete sum, by keeping exactly one copy of that sum."""
        if not self.complete:
            return
        self.complete, self.measured = False, None
        if any(axis.rank for axis in self._sum_axes):
            self._owned_has_sum = False
            if self.lasting:
                self._written = set()
        elif self.lasting and self.full is not None:
            self.full[: self._partition.owned.start].zero_()
            self.full[self._partition.owned.stop :].zero_()
            self._written = set(range(len(self._partition.layouts)))

    def reduce(self, *, exchange: bool, final: bool, measure: Measure | None) -> Iterator[None]:
        """Sums gradients into `owned`. It yields wherever it would wait, so that backward can go on.

        `exchange` takes in what the shard ranks have collected. `final` completes the sum over all axes.
        """
        self.reopen()
        if exchange:
            own, others, pending = self._shard_axis.start_exchange(self._take_buffer(), self._partition.cuts)
            total, upload = self._running_total(own)
            yield
            pending.wait()
            upload.wait()
            self._add(own, others, total)
            del own, others, pending
        else:
            total, upload = self._running_total(None)
            upload.wait()
            if not self._owned_has_sum:
                total.zero_()
        self._owned_has_sum = True
        if final:
            for axis in self._sum_axes:
                pending = axis.start_all_reduce(total)
                yield
                pending.wait()
            self.complete = True
        if self._policy.offload:
            if final and measure is not None:
                record = ops.measure(self.counted(total), measure.norm_type, measure.scaling, total.device)
                self.measured = measure, record
            download = self._link.copy(self.owned, total)
            yield
            download.finish()

    def counted(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """The parts of an owned range that statistics count."""
        views = zip(self._partition.owned_views(flat), self._partition.owned_layouts, strict=True)
        return [view for view, layout in views if layout.counts]

    def _buffer(self) -> torch.Tensor:
        if self.full is None:
            self.full = scratch.empty([self._partition.numel], self._policy.dtype, self._policy.device)
        return self.full

    def _take_buffer(self) -> torch.Tensor:
        full = self._buffer()
        for index in set(range(len(self._partition.layouts))) - self._written:
            self._partition.view(full, index).zero_()
        if not self.lasting:
            self.full, self._written = None, set()
        return full

    def _running_total(self, own: torch.Tensor | None) -> tuple[torch.Tensor, Transfer]:
        """Where on the device the sum is formed. `own` is this rank's part of what it collected."""
        only_passes_through = self._policy.offload and not self._owned_has_sum
        if own is not None and (self.lasting or (only_passes_through and own.dtype == torch.float32)):
            return own, Transfer()
        if not self._policy.offload:
            return self.owned, Transfer()
        total = scratch.empty(self.owned.shape, torch.float32, self._policy.device)
        return total, self._link.copy(total, self.owned) if self._owned_has_sum else Transfer()

    def _add(self, own: torch.Tensor, others: torch.Tensor, total: torch.Tensor) -> None:
        if total is not own:
            Dense(own).write(total, add=self._owned_has_sum)
        if len(others) > _MAX_ROWS_ADDED_SINGLY:
            others = others.sum(0, keepdim=True, dtype=torch.float32)
        for row in others:
            Dense(row).write(total, add=True)
