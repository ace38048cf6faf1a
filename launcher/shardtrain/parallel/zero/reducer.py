"""Decides when each bucket's gradients are reduced, and keeps reductions moving during backward."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

from shardtrain.core.errors import ShardtrainError
from shardtrain.core.gradient import Gradient
from shardtrain.core.phases import phase
from shardtrain.parallel.zero.bucket import Bucket
from shardtrain.parallel.zero.gradients import Gradients, Measure
from shardtrain.parallel.zero.lockstep import Lockstep


class Reducer:
    """Reduces in a fixed order, last first, so collectives match when a rank leaves a parameter unused."""

    def __init__(self, lockstep: Lockstep, *, bitwise: bool = False) -> None:
        """With `bitwise` a bucket is reduced once in a pass, when all ranks have finished it."""
        self.measure: Measure | None = None
        """The statistics to take of a finished shard before it is offloaded."""
        self._lockstep, self._bitwise = lockstep, bitwise
        self._requests: dict[Gradients, Callable[[], object]] = {}
        self._under_way: dict[Gradients, Iterator[None]] = {}
        self._latest_batch: Hashable = None
        self.is_open = False
        """Whether a backward pass is under way. The remaining attributes describe that pass."""
        self._final = self._by_arrival = False
        self._awaited: dict[Gradients, set[int]] = {}
        """For each bucket that the pass reduces, the parameters whose gradients are still to come."""
        self._due: list[Gradients] = []
        """The buckets that are not yet reduced. The last one goes next."""

    def add(self, gradients: Gradients) -> None:
        reduce = partial(self._reduce, gradients)
        self._requests[gradients] = self._lockstep.add(reduce, unanimous=self._bitwise)

    def open(self, buckets: Sequence[Bucket], *, final: bool, by_arrival: bool) -> None:
        """Begins a backward pass. Without `by_arrival`, buckets wait for `seal`."""
        self.settle()
        self.is_open, self._final, self._by_arrival, self._awaited = True, final, by_arrival, {}
        for bucket in buckets:
            if bucket.gradients is not None:
                bucket.gradients.reopen()
                if final or not bucket.gradients.lasting:
                    self._awaited[bucket.gradients] = set(range(len(bucket.parameters)))
        self._due = list(self._awaited)

    def collect(self, gradients: Gradients, index: int, gradient: Gradient) -> None:
        if gradients.lasting and gradients in self._under_way:
            self.settle()
        if self._bitwise and self.is_open and gradients not in self._due:
            raise ShardtrainError(
                "A parameter got two gradients in one backward pass, so trainer.bitwise=true cannot keep "
                "their order. Give torch's checkpoint use_reentrant=False, or use trainer.recompute=true."
            )
        gradients.collect(index, gradient)

    def arrived(self, gradients: Gradients, index: int) -> None:
        """Marks a parameter's gradient as complete, and reduces the buckets that are then ready."""
        self._awaited.get(gradients, set()).discard(index)
        while self._by_arrival and self._due and not self._awaited[self._due[-1]]:
            self._request(self._due[-1])

    def seal(self, bucket: Bucket) -> None:
        """Reduces a bucket once the backward pass is past its last use."""
        gradients = bucket.gradients
        if not self.is_open or gradients is None or gradients not in self._awaited:
            return
        # After two forward passes, backward leaves each bucket twice.
        if gradients in self._due or (gradients.has_unsent and not self._bitwise):
            self._request(gradients)

    def close(self) -> None:
        """Ends a backward pass. Unless it is final, its last reductions overlap the next forward pass."""
        while self._due:
            self._request(self._due[-1])
        if self._final:
            # Settling waits for the other ranks, and one on a longer path may still need this one's weights.
            self._lockstep.drain()
            self.settle()
        # A parameter can get a second gradient, as under reentrant checkpointing.
        for gradients in reversed(self._awaited):
            if gradients.has_unsent and not self._bitwise:
                self._request(gradients)
        self._lockstep.drain()
        if self._final:
            self.settle()
        self.is_open = False

    def abandon(self) -> None:
        self.is_open = False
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
        if gradients in self._due:
            self._due.remove(gradients)
        self._requests[gradients]()

    def _reduce(self, gradients: Gradients) -> None:
        assert self.is_open
        if gradients in self._due:
            self._due.remove(gradients)
        if gradients in self._under_way:
            self.settle()
        # Only an embedding's cheap backward runs before the last batch of buckets, which is too little to
        # overlap a reduction with. So that batch does not wait for the one before it.
        if gradients.batch == next(iter(self._awaited)).batch and not self._final:
            self._latest_batch = gradients.batch
        self._start(gradients, exchange=True, final=self._final)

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
