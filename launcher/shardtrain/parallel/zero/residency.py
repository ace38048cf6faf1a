"""Which ZeRO-3 buckets are gathered at the moment."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from shardtrain.parallel.zero.bucket import Bucket
from shardtrain.parallel.zero.lockstep import Lockstep

_PROPERTIES_THAT_READ = {"data", "T", "mT", "H", "mH"}
_METHODS_THAT_DO_NOT_READ = {
    *("__set__", "__len__", "__hash__", "size", "dim", "numel", "stride", "element_size", "untyped_storage"),
    *("is_floating_point", "is_complex", "is_contiguous", "requires_grad_", "register_hook"),
    *("register_post_accumulate_grad_hook", "backward", "grad", "data_ptr"),
}


class Released(nn.Parameter):
    """The class that a parameter has while its storage is freed. Using its values brings them back."""

    on_use: Callable[[], None]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__name__
        if name == "__get__":
            reads = getattr(func.__self__, "__name__", "") in _PROPERTIES_THAT_READ
        else:
            reads = name not in _METHODS_THAT_DO_NOT_READ
        if reads:
            for value in tree_leaves((args, kwargs)):
                if isinstance(value, Released):
                    value.on_use()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class Residency:
    """Counts the holders of each bucket, gathering it for the first and freeing it after the last."""

    def __init__(
        self, buckets: Iterable[Bucket], lockstep: Lockstep, on_use: Callable[[Bucket], None]
    ) -> None:
        self._holders: Counter[Bucket] = Counter()
        self._requests = {bucket: lockstep.add(partial(self._gather, bucket)) for bucket in buckets}
        self._classes = {bucket: [type(p) for p in bucket.parameters] for bucket in self._requests}
        for bucket in self._requests:
            for parameter in bucket.parameters:
                parameter.__dict__["on_use"] = partial(on_use, bucket)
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
            for parameter, original in zip(bucket.parameters, self._classes[bucket], strict=True):
                parameter.__class__ = original

    def release(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            self._holders[bucket] -= 1
            if not self._holders[bucket]:
                self._free(bucket)

    def release_all(self) -> None:
        self.release(list(self._holders.elements()))

    def _gather(self, bucket: Bucket) -> None:
        in_use = not isinstance(bucket.parameters[0], Released)
        bucket.weights.fetch()
        # Either case means that another rank asked, and this one only takes part.
        if in_use:
            bucket.weights.wait()
        elif not self._holders[bucket]:
            bucket.weights.free()

    def _free(self, bucket: Bucket) -> None:
        bucket.weights.free()
        for parameter in bucket.parameters:
            parameter.__class__ = Released
