"""The gradients of one bucket, from the backward pass to the owner's fp32 shard."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from shardtrain import ops
from shardtrain.core import scratch
from shardtrain.core.gradient import Dense, Gradient
from shardtrain.core.mesh import Mesh
from shardtrain.core.streams import HostLink, Transfer, pinned_bytes
from shardtrain.parallel.zero.bitwise import OrderedSum, without_negative_zeros
from shardtrain.parallel.zero.partition import Partition
from shardtrain.parallel.zero.policy import Policy

_MAX_ROWS_ADDED_SINGLY = 8


@dataclass(frozen=True)
class Measure:
    """Which statistics to take."""

    norm_type: float
    scaling: ops.GradScaling


class PassingBytes(NamedTuple):
    """The temporary bytes that one bucket's gradients take in each phase of their reduction."""

    filling: int = 0
    sending: int = 0
    """Held from the start of the reduction until the next batch of buckets starts its own."""
    summing: int = 0
    """Held briefly when sending ends, while the parts are added in fp32."""
    downloading: int = 0
    """Held during the copy to the host, which lasts for one more batch of buckets."""
    host_staging: int = 0
    """Held for the whole run, if a step has several backward passes."""
    running: int = 0
    """Held from a step's first backward pass until its last has ended."""


class Gradients:
    """Below stage 2, gradients gather in a lasting fp32 buffer that is reduced once a step.

    From stage 2 on, each backward pass fills a buffer of its own, which is reduced into the owner's fp32
    shard and freed. With offload that shard is on the host, and the passes' results are added up there.
    """

    def __init__(
        self, partition: Partition, batch: Hashable, mesh: Mesh, policy: Policy, link: HostLink
    ) -> None:
        self.batch = batch
        self._download = Transfer()
        self._partition, self._shard_axis, self._policy, self._link = partition, mesh.shard, policy, link
        # On one rank, the ordinary reduction adds the passes in their order already.
        self._ordered = OrderedSum(partition, mesh, policy) if policy.bitwise and mesh.data.size > 1 else None
        axes = *[mesh.replica] * (self._ordered is None), *partition.layouts[0].partial_over
        self._sum_axes = [axis for axis in axes if axis.size > 1]
        self.lasting = policy.keeps_whole_gradients(mesh.data.size, mesh.shard.size)
        # With no GPU, offloaded gradients are on the device already, and a pass can add straight to them.
        self._sums_apart = policy.offload and (policy.on_gpu or self.lasting)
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
        self.finish_download()
        if self._ordered:
            self._ordered.clear()
        self.complete = False
        self.measured: tuple[Measure, list[torch.Tensor]] | None = None
        self._written: set[int] = set()
        self._owned_has_sum = self._owned_was_edited = False

    @property
    def has_unsent(self) -> bool:
        return bool(self._written) and not (self.lasting and self.complete)

    def collect(self, index: int, gradient: Gradient) -> None:
        self.reopen()
        gradient.write(self._partition.view(self._buffer(), index), add=index in self._written)
        self._written.add(index)

    def note_edit(self) -> None:
        """Something else, such as a clip, is about to change the complete sum in `owned`."""
        self.measured, self._owned_was_edited = None, True

    def reopen(self) -> None:
        """Lets more gradients be added to a completed sum, by keeping exactly one copy of that sum."""
        if not self.complete:
            return
        self.complete, self.measured = False, None
        if any(axis.rank for axis in self._sum_axes):
            self._owned_has_sum = False
            if self.lasting:
                self._written = set()
        elif self.lasting and self.full is not None:
            if self._owned_was_edited and self._policy.offload:
                self.full[self._partition.owned].copy_(self.owned)
            self.full[: self._partition.owned.start].zero_()
            self.full[self._partition.owned.stop :].zero_()
            self._written = set(range(len(self._partition.layouts)))

    def reduce(self, *, exchange: bool, final: bool, measure: Measure | None) -> Iterator[None]:
        """Sums gradients into `owned`. It yields wherever it would wait, so that backward can go on.

        `exchange` takes in what the shard ranks have collected. `final` completes the sum over all axes.
        """
        self.reopen()
        sum_axes = self._sum_axes if final else []
        total = None
        if self._ordered:
            if exchange:
                yield from self._ordered.add(self._take_buffer(), self.owned)
            if not final:
                return
            total = self.owned if self.owned.device == self._policy.device else self._new_total()
            yield from self._ordered.deliver(total)
        elif exchange:
            own, rows, pending = self._shard_axis.start_reduce_scatter(
                self._take_buffer(), self._partition.cuts
            )
            if self._shard_axis.size > 1:
                yield
            pending.wait()
            total = self._add_up(own, rows)
            del own, rows, pending
        # With offload, the sum of the earlier passes is on the host, and `total` holds only this one's.
        adds_on_host = self._sums_apart and self._owned_has_sum and not self.lasting
        # The host would round the statistics of the final sum in another way than the device does.
        if adds_on_host and (sum_axes or (final and self._policy.bitwise and self._policy.on_gpu)):
            total, adds_on_host = self._bring_back(total), False
        elif total is None and not adds_on_host:
            total = self._new_total() if self._sums_apart else self.owned
            if not self._owned_has_sum:
                total.zero_()
        self._owned_has_sum = True
        for axis in sum_axes:
            assert total is not None
            if self._policy.bitwise:
                axis.all_reduce_in_order(total)
                continue
            pending = axis.start_all_reduce(total)
            yield
            pending.wait()
        self.complete = final
        if not self._policy.offload or total is None or total is self.owned:
            return
        if final and measure is not None and not adds_on_host:
            self.measured = measure, self._measure(total, measure)
        if self._download.host_work is not None:
            # This copy began a whole pass ago, so the device has plenty of queued work while the host waits.
            self.finish_download()
        self._download = (self._link.add if adds_on_host else self._link.copy)(self.owned, total)
        if self._download.event is not None:
            yield
        self._download.wait()

    def finish_download(self) -> None:
        """Returns once the host may use `owned`."""
        self._download.finish()

    def passing_bytes(self) -> PassingBytes:
        """The planner's view of `reduce`. A test checks it against what the allocator records."""
        policy, peers, owned = self._policy, self._shard_axis.size - 1, self._partition.owned_numel
        width = 4 if self.lasting else policy.wire_dtype.itemsize
        rows = 0 if policy.on_gpu else peers * owned * width
        if self.lasting:
            return PassingBytes(sending=rows)
        filled, downloads = self._partition.numel * width, policy.offload and policy.on_gpu
        if self._ordered:
            running = 0 if self._ordered.is_in_place else 4 * self._ordered.numel
            sending = filled + self._ordered.num_peers * self._ordered.numel * width
            return PassingBytes(
                filled, sending, 4 * owned * downloads, 4 * owned * downloads, running=running
            )
        return PassingBytes(
            filling=filled,
            sending=filled + rows if peers or downloads else 0,
            summing=4 * owned if downloads and width < 4 else 0,
            downloading=filled if peers and downloads else 0,
            host_staging=pinned_bytes(4 * owned) if downloads else 0,
        )

    def records(self, measure: Measure) -> list[torch.Tensor]:
        """(norm, zeros, non-finite) of what counts in the complete sum. `bitwise` has one for each tensor."""
        if self.measured is not None and self.measured[0] == measure:
            return self.measured[1]
        return self._measure(self.owned, measure)

    def _measure(self, flat: torch.Tensor, measure: Measure) -> list[torch.Tensor]:
        counted = self._counted_in_owned if flat is self.owned else self._counted_in(flat)
        parts = [[view] for view in counted] if self._policy.bitwise else [counted]
        return [ops.measure(part, measure.norm_type, measure.scaling, self._policy.device) for part in parts]

    def _counted_in(self, flat: torch.Tensor) -> list[torch.Tensor]:
        views = zip(self._partition.owned_views(flat), self._partition.owned_layouts, strict=True)
        return [view for view, layout in views if layout.counts and layout.local_numel]

    @cached_property
    def _counted_in_owned(self) -> list[torch.Tensor]:
        return self._counted_in(self.owned)

    def _buffer(self) -> torch.Tensor:
        if self.full is None:
            self.full = scratch.empty([self._partition.numel], self._policy.wire_dtype, self._policy.device)
        return self.full

    def _take_buffer(self) -> torch.Tensor:
        full = self._buffer()
        for index in set(range(len(self._partition.layouts))) - self._written:
            self._partition.view(full, index).zero_()
        if not self.lasting:
            self.full, self._written = None, set()
        return full

    def _new_total(self) -> torch.Tensor:
        return scratch.empty(self.owned.shape, torch.float32, self._policy.device)

    def _add_up(self, own: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Completes a reduce-scatter in fp32 on the device, and returns where it put the sum."""
        total = without_negative_zeros(own) if self._policy.bitwise and not self._owned_has_sum else own
        if not self.lasting and not self._sums_apart:
            total = self.owned
            Dense(own).write(total, add=self._owned_has_sum)
        elif own.dtype != torch.float32:
            total = self._new_total().copy_(own)
        if len(rows) > _MAX_ROWS_ADDED_SINGLY:
            rows = rows.sum(0, keepdim=True, dtype=torch.float32)
        for row in rows:
            Dense(row).write(total, add=True)
        return total

    def _bring_back(self, addend: torch.Tensor | None) -> torch.Tensor:
        """Uploads the host's sum, once a step, when it must still be added to those of other ranks."""
        if self._download.host_work is not None:
            self.finish_download()
        total = self._new_total()
        self._link.copy(total, self.owned).wait()
        return total if addend is None else total.add_(addend)
