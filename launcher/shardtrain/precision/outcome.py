"""Combines the gradient statistics of all ranks, and decides whether the step updates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import compress, islice

import torch
from torch import Tensor

from shardtrain import ops
from shardtrain.core.batches.batch import to_device
from shardtrain.core.exact_sums import from_digits
from shardtrain.parallel.zero.gradients import Measure
from shardtrain.parallel.zero.store import Store
from shardtrain.precision.scaler import LossScaler


class Verdict(Enum):
    UPDATED = "updated"
    OVERFLOW = "overflow"
    """The loss scale was lowered, so the same batch may work now."""
    TOLERATED = "tolerated"
    """An overflow that hysteresis let pass, with the scale unchanged."""
    BAD_BATCH = "bad batch"
    """No loss scale can make this batch finite."""
    NO_GRADIENTS = "no gradients"


@dataclass(frozen=True)
class Outcome:
    """The result of a step, which is the same on every rank."""

    verdict: Verdict
    loss: float
    grad_norm: float
    grad_zeros: int
    loss_scale: float
    culprit: str | None = None
    """In a bad batch, the first parameter whose gradient is not finite."""
    also_summed: Sequence[float] = ()
    """The totals over all ranks of the numbers that `step` was given."""
    grad_checksum: int | None = None
    """Under `trainer.bitwise`, the sum of the bits of finite gradients, which any one flipped bit changes."""


class Totals:
    """Measures the gradients and combines the results of all ranks, with one read from the device."""

    def __init__(
        self, store: Store, order: dict[str, int], measure: Measure, loss: Tensor, also_summed: Tensor | None
    ) -> None:
        """`order` numbers all the model's parameters, and `loss` has the digits of this rank's share."""
        mesh, shards, bitwise = store.mesh, list(store.shards.values()), store.policy.bitwise
        # The maxima of a number and of its negation show whether every rank has the same number.
        flags = [*(shard in store.used for shard in shards), store.edits.checksum, -store.edits.checksum]
        counted = [*(shard.layout.local_numel * shard.layout.counts for shard in shards), 0, 0]
        table = to_device(torch.tensor([flags, counted], dtype=torch.float64), store.policy.device, None)
        maxima = mesh.data.all_reduce(table[0], "max")
        used, sizes = maxima[:-2], table[1, :-2]

        record = _measure_in_order(store, order, measure) if bitwise else store.measure(measure)
        bits = _sum_of_bits(store) if bitwise else record.new_zeros(())
        # As in plain PyTorch, a parameter that no rank used has no gradient, rather than one of zeros.
        record[1] -= sizes @ (1 - used)
        own_loss = loss if mesh.tensor.rank == 0 else torch.zeros_like(loss)
        extra = record[:0] if also_summed is None else also_summed
        records = mesh.world.all_gather(torch.cat([record, torch.stack([bits, used.sum()]), own_loss, extra]))
        joined = ops.combine(records[:, :3], measure.norm_type)
        self.norm_on_device = joined[0]

        values: Iterator[float] = iter(torch.cat([joined, records[:, 3:].sum(0), maxima]).tolist())
        self.norm, zeros, nonfinite, total_bits, num_used = islice(values, 5)
        self.zeros, self.nonfinite, self.any_gradients = int(zeros), int(nonfinite), num_used > 0
        # Which NaN an addition of two gives is up to the compiler.
        self.checksum = int(total_bits) % 2**32 if bitwise and not nonfinite else None
        self.loss = from_digits(list(islice(values, len(loss))))
        self.also_summed = list(islice(values, len(extra)))
        *in_use, largest, negated_smallest = values
        self.used = set(compress(shards, in_use))
        """This rank's shards of the parameters that got a gradient on some data rank."""
        self.edits_may_differ = largest != -negated_smallest
        """Whether the data ranks may have made different in-place edits to their weights."""

    def judge(self, scaler: LossScaler | None) -> Verdict:
        """Decides the step, and tells the scaler."""
        if not math.isfinite(self.loss):
            return Verdict.BAD_BATCH
        if not self.any_gradients:
            return Verdict.NO_GRADIENTS
        if scaler is None:
            return Verdict.BAD_BATCH if self.nonfinite else Verdict.UPDATED
        before = scaler.scale
        scaler.update(overflowed=self.nonfinite > 0)
        if not self.nonfinite:
            return Verdict.UPDATED
        if before <= scaler.min_scale:
            return Verdict.BAD_BATCH
        return Verdict.OVERFLOW if scaler.scale < before else Verdict.TOLERATED


def _measure_in_order(store: Store, order: dict[str, int], measure: Measure) -> Tensor:
    """Joins the tensors' records in the model's order. Rank 0 gets the result, and the others get zeros."""
    mesh, device, places, records = store.mesh, store.policy.device, list[int](), list[Tensor]()
    for bucket in store.buckets:
        records += bucket.gradients.records(measure) if bucket.gradients else []
        for layout in (s.layout for s in bucket.shards if s.layout.counts and s.layout.local_numel):
            part = order[layout.name] * mesh.expert.size + mesh.expert.rank * layout.by_expert
            places.append(part * mesh.tensor.size + mesh.tensor.rank)
    height = len(order) * mesh.expert.size * mesh.tensor.size
    table = torch.zeros(height, 3, dtype=torch.float64, device=device)
    if records:
        table.index_copy_(0, to_device(torch.tensor(places), device, None), torch.stack(records))
    # One rank fills each row, so this sum does not round.
    joined = ops.combine(mesh.world.all_reduce(table), measure.norm_type)
    return joined.zero_() if mesh.world.rank else joined


def _sum_of_bits(store: Store) -> Tensor:
    grads = (shard.grad for shard in store.shards.values() if shard.layout.counts)
    sums = [grad.view(torch.int32).sum(dtype=torch.int32) for grad in grads]
    total = torch.stack(sums).sum() if sums else torch.zeros(())
    return torch.as_tensor(to_device(total.double(), store.policy.device, None))


def first_nonfinite(store: Store, order: dict[str, int]) -> str | None:
    """The earliest parameter in `order` whose gradient is not finite on some rank."""
    shards = store.shards.values()
    here = [(order[s.layout.name], s.layout.name) for s in shards if not s.grad.isfinite().all()]
    everywhere = [found for some in store.mesh.world.all_gather_objects(here) for found in some]
    return min(everywhere)[1] if everywhere else None
