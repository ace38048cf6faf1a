"""Which ZeRO-3 buckets are gathered at the moment."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from shardtrain.parallel.zero.bucket import Bucket
from shardtrain.parallel.zero.lockstep import Lockstep


class Residency:
    """Counts the holders of each bucket, gathering it for the first and freeing it after the last."""

    on_use: Callable[[Bucket], None]
    """Called when something reads a parameter that is not gathered."""

    def __init__(
        self, buckets: Iterable[Bucket], lockstep: Lockstep, keep_edits: Callable[[Bucket], None]
    ) -> None:
        self._holders: Counter[Bucket] = Counter()
        self._requests = {bucket: lockstep.add(partial(self._gather, bucket)) for bucket in buckets}
        self._keep_edits = keep_edits
        self.editable: set[Bucket] = set()
        """The buckets that a forward pass has used since they were gathered, and so may have edited."""
        for bucket in self._requests:
            self._free(bucket)

    def hold(self, buckets: Iterable[Bucket]) -> None:
        """Adds a holder to each bucket, and starts gathering those that had none."""
        for bucket in buckets:
            self._holders[bucket] += 1
            if self._holders[bucket] == 1:
                self._requests[bucket]()

    def wait(self, buckets: Iterable[Bucket]) -> None:
        """Waits until the held buckets are gathered."""
        for bucket in buckets:
            bucket.weights.wait()
            bucket.unguard()

    def acquire(self, buckets: Sequence[Bucket]) -> None:
        self.hold(buckets)
        self.wait(buckets)

    def release(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            self._holders[bucket] -= 1
            if not self._holders[bucket]:
                self._save_edits(bucket)
                self._free(bucket)

    def release_all(self, but: Iterable[Bucket]) -> None:
        self.release(list((self._holders - Counter(but)).elements()))

    def _gather(self, bucket: Bucket) -> None:
        self._save_edits(bucket)
        bucket.weights.fetch()
        # In both cases another rank asked for the gather, and this rank only contributes its shard.
        if not bucket.is_guarded:
            bucket.weights.wait()
        elif not self._holders[bucket]:
            bucket.weights.free()

    def _save_edits(self, bucket: Bucket) -> None:
        if bucket in self.editable and not bucket.is_guarded:
            self._keep_edits(bucket)

    def _free(self, bucket: Bucket) -> None:
        self.editable.discard(bucket)
        bucket.weights.free()
        bucket.guard(lambda: self.on_use(bucket))
