"""Which ZeRO-3 buckets are gathered at the moment."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from shardtrain.parallel.zero.bucket import Bucket
from shardtrain.parallel.zero.lockstep import Lockstep


class Residency:
    """Counts the holders of each bucket, gathering it for the first and freeing it after the last."""

    def __init__(
        self, buckets: Iterable[Bucket], lockstep: Lockstep, on_use: Callable[[Bucket], None]
    ) -> None:
        self._holders: Counter[Bucket] = Counter()
        self._requests = {bucket: lockstep.add(partial(self._gather, bucket)) for bucket in buckets}
        self._on_use = on_use
        for bucket in self._requests:
            self._free(bucket)

    def hold(self, buckets: Iterable[Bucket]) -> None:
        """Starts gathering."""
        for bucket in buckets:
            self._holders[bucket] += 1
            if self._holders[bucket] == 1:
                self._requests[bucket]()

    def wait(self, buckets: Iterable[Bucket]) -> None:
        """Makes held buckets usable."""
        for bucket in buckets:
            bucket.weights.wait()
            bucket.unguard()

    def release(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            self._holders[bucket] -= 1
            if not self._holders[bucket]:
                self._free(bucket)

    def release_all(self) -> None:
        self.release(list(self._holders.elements()))

    def _gather(self, bucket: Bucket) -> None:
        bucket.weights.fetch()
        # Either case means that another rank asked, and this one only takes part.
        if not bucket.is_guarded:
            bucket.weights.wait()
        elif not self._holders[bucket]:
            bucket.weights.free()

    def _free(self, bucket: Bucket) -> None:
        bucket.weights.free()
        bucket.guard(partial(self._on_use, bucket))
