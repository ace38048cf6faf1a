"""Decides when each bucket's gradients are reduced, and keeps reductions moving during backward."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from shardtrain.core.errors import ShardtrainError
from shardtrain.core.gradient import Gradient
from shardtrain.core.phases import phase
from shardtrain.parallel.zero.bucket import Bucket
from shardtrain.parallel.zero.gradients import Gradients, Measure
from shardtrain.parallel.zero.lockstep import Lockstep


@dataclass
class _Pass:
    final: bool
    by_arrival: bool
    scope: list[Gradients]
    due: list[Gradients]
    """The buckets that are not yet reduced in this pass. The last one goes next."""
    awaited: dict[Gradients, set[int]] = field(default_factory=dict)


class Reducer:
    """Reduces in a fixed order, last first, so collectives match when a rank leaves a parameter unused."""

    def __init__(self, lockstep: Lockstep, *, bitwise: bool = False) -> None:
        """With `bitwise` a bucket is reduced once in a pass, when all ranks have finished it."""
        self.measure: Measure | None = None
        """The statistics to take of a finished shard before it is offloaded."""
        self._lockstep, self._bitwise = lockstep, bitwise
        self._requests: dict[Gradients, Callable[[], object]] = {}
        self._under_way: dict[Gradients, Iterator[None]] = {}
        self._pass: _Pass | None = None
        self._latest_batch: Hashable = None

    @property
    def is_open(self) -> bool:
        return self._pass is not None

    def add(self, gradients: Gradients) -> None:
        self._requests[gradients] = self._lockstep.add(
            partial(self._reduce, gradients), unanimous=self._bitwise
        )

    def open(self, buckets: Sequence[Bucket], *, final: bool, by_arrival: bool) -> None:
        """Begins a backward pass. Without `by_arrival`, buckets wait for `seal`."""
        self.settle()
        self._pass = current = _Pass(final, by_arrival, [], [])
        for bucket in buckets:
            if bucket.gradients is None:
                continue
            bucket.gradients.reopen()
            if final or not bucket.gradients.lasting:
                current.scope.append(bucket.gradients)
                current.awaited[bucket.gradients] = set(range(len(bucket.parameters)))
        current.due = list(current.scope)

    def collect(self, gradients: Gradients, index: int, gradient: Gradient) -> None:
        if gradients.lasting and gradients in self._under_way:
            self.settle()
        if self._bitwise and self._pass is not None and gradients not in self._pass.due:
            raise ShardtrainError(
                "A parameter got two gradients in one backward pass, so trainer.bitwise=true cannot keep "
                "their order. Give torch's checkpoint use_reentrant=False, or use trainer.recompute=true."
            )
        gradients.collect(index, gradient)

    def arrived(self, gradients: Gradients, index: int) -> None:
        """Marks a parameter's gradient as complete, and reduces the buckets that are then ready."""
        assert self._pass is not None
        self._pass.awaited.get(gradients, set()).discard(index)
        due = self._pass.due
        while self._pass.by_arrival and due and not self._pass.awaited[due[-1]]:
            self._request(due[-1])

    def seal(self, bucket: Bucket) -> None:
        """Reduces a bucket once the backward pass is past its last use."""
        gradients = bucket.gradients
        if self._pass is None or gradients is None or gradients not in self._pass.awaited:
            return
        # After two forward passes, backward leaves each bucket twice.
        if gradients in self._pass.due or (gradients.has_unsent and not self._bitwise):
            self._request(gradients)

    def close(self) -> None:
        """Ends a backward pass. Unless it is final, its last reductions overlap the next forward pass."""
        assert self._pass is not None
        while self._pass.due:
            self._request(self._pass.due[-1])
        if self._pass.final:
            # Settling waits for the other ranks, and one on a longer path may still need this one's weights.
            self._lockstep.drain()
            self.settle()
        # A parameter can get a second gradient, as under reentrant checkpointing.
        for gradients in reversed(self._pass.scope):
            if gradients.has_unsent and not self._bitwise:
                self._request(gradients)
        self._lockstep.drain()
        if self._pass.final:
            self.settle()
        self._pass = None

    def abandon(self) -> None:
        self._pass = None
        self._under_way.clear()

    def complete(self) -> None:
        """Finishes the sums that no final pass has finished."""
        self.settle()
        for gradients in reversed(self._requests):
            if not gradients.complete:
                self._start(gradients, exchange=gradients.lasting, final=True)
        self.settle()
        for gradients in self._requests:
            gradients.finish_download()

    def _request(self, gradients: Gradients) -> None:
        assert self._pass is not None
        if gradients in self._pass.due:
            self._pass.due.remove(gradients)
        self._requests[gradients]()

    def _reduce(self, gradients: Gradients) -> None:
        assert self._pass is not None
        if gradients in self._pass.due:
            self._pass.due.remove(gradients)
        if gradients in self._under_way:
            self.settle()
        # Only an embedding's cheap backward runs before the last batch of buckets, which is too little to
        # overlap a reduction with. So that batch does not wait for the one before it.
        if gradients.batch == self._pass.scope[0].batch and not self._pass.final:
            self._latest_batch = gradients.batch
        self._start(gradients, exchange=True, final=self._pass.final)

    def _start(self, gradients: Gradients, *, exchange: bool, final: bool) -> None:
        # Earlier reductions advance by one phase, which bounds the buffers that are alive at once. They do so
        # only when a new batch of buckets begins, so that each phase overlaps a batch's worth of computation.
        if gradients.batch != self._latest_batch:
            self._advance()
        self._latest_batch = gradients.batch
        self._under_way[gradients] = gradients.reduce(exchange=exchange, final=final, measure=self.measure)
        self._advance([gradients])

    def _advance(self, chosen: Sequence[Gradients] = ()) -> None:
        with phase("reducing gradients"):
            for gradients in chosen or list(self._under_way):
                if next(self._under_way[gradients], StopIteration) is StopIteration:
                    del self._under_way[gradients]

    def settle(self) -> None:
        """Runs every reduction that is under way to completion."""
        while self._under_way:
            self._advance()
