"""Below ZeRO-3, all-gathers the updated weights, during the next forward pass where that is safe."""

from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial

from torch import nn

from shardtrain.core.compiling import uncompiled
from shardtrain.parallel.zero.bucket import Bucket

# This is about two blocks. More would only delay the other collectives that share the links.
_MOST_IN_FLIGHT = 4


class Publisher:
    """Gathers start in the order of the forward pass, which is the same on every rank."""

    def __init__(self, *, overlaps_forward: bool) -> None:
        self._overlaps_forward = overlaps_forward
        self._queued: deque[Bucket] = deque()
        self._in_flight: deque[Bucket] = deque()
        self._stale: set[Bucket] = set()

    def watch(
        self, roots: Mapping[nn.Module, list[Bucket]], blocks: Mapping[nn.Module, list[Bucket]]
    ) -> None:
        """Makes each block wait for its own weights. Reading a weight elsewhere waits for it too."""
        for module, buckets in (blocks or roots).items():
            module.register_forward_pre_hook(partial(self._hook, buckets), prepend=True)
        for root, buckets in roots.items():
            # A rank that skipped a block must still take part in its gather.
            root.register_forward_hook(partial(self._hook, buckets))

    def publish(self, bucket: Bucket) -> None:
        """Queues the gather of a bucket. Call it as soon as the bucket is updated."""
        bucket.weights.upload()
        self._stale.add(bucket)
        self._queued.append(bucket)
        if len(self._in_flight) == _MOST_IN_FLIGHT and not self._overlaps_forward:
            self._retire_oldest()
        self._start_more()

    def end_update(self) -> None:
        if self._overlaps_forward:
            for bucket in self._stale:
                bucket.guard(partial(self.wait, [bucket]))
        else:
            self.wait_for_all()

    def wait(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            while bucket in self._stale:
                self._retire_oldest()

    def wait_for_all(self) -> None:
        self.wait(list(self._stale))

    @uncompiled
    def _hook(self, buckets: list[Bucket], *_: object) -> None:
        self.wait(buckets)

    def _retire_oldest(self) -> None:
        bucket = self._in_flight.popleft()
        bucket.weights.wait()
        bucket.unguard()
        self._stale.remove(bucket)
        self._start_more()

    def _start_more(self) -> None:
        while self._queued and len(self._in_flight) < _MOST_IN_FLIGHT:
            self._in_flight.append(self._queued.popleft())
            self._in_flight[-1].weights.start_gather()
