"""Stands in for logits that were never stored, and records what the model does to them."""

from typing import Any

import torch

from shardtrain.core.errors import ShardtrainError
from shardtrain.ops import LogitTransform

_ABOUT_THE_SHAPE = {"shape", "size", "ndim", "dim"}
_ABOUT_THE_TENSOR = {"dtype", "device", "requires_grad", "grad_fn", "untyped_storage", "is_floating_point"}
# The loss is computed in fp32 in any case.
_WITHOUT_EFFECT = {"float", "to", "contiguous"}


class LogitsNeeded(ShardtrainError):
    """Something wants more of the logits than their log-probabilities. Only a dry run can allow for it."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The logits were not kept, and now {reason}. The first pass decides that, so let the loss read "
            "output.logits in every call."
        )
        self.reason = reason


class LazyLogits(torch.Tensor):
    """It claims the shape of the logits, but is the targets' log-probabilities, so backward passes it."""

    claimed: torch.Tensor
    """A meta tensor with that shape."""
    factors: tuple[float, ...]
    """What the logits have been multiplied by, before and after each tanh."""

    @classmethod
    def of(
        cls, log_probs: torch.Tensor, claimed: torch.Tensor, factors: tuple[float, ...] = (1.0,)
    ) -> "LazyLogits":
        with torch._C.DisableTorchFunctionSubclass():
            lazy = log_probs.as_subclass(cls)
        lazy.claimed, lazy.factors = claimed, factors
        return lazy

    def log_probs(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(torch.Tensor)

    def transform(self) -> LogitTransform:
        before, *after = self.factors
        return LogitTransform(before * after[0], after[0]) if after else LogitTransform(before)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        lazy, others = args[0] if args else None, args[1:]
        if not isinstance(lazy, LazyLogits):
            raise LogitsNeeded(f"`{name}` is used on them")
        if name in _ABOUT_THE_SHAPE:
            return func(lazy.claimed, *others, **kwargs or {})
        if name in _WITHOUT_EFFECT:
            return lazy
        if name in _ABOUT_THE_TENSOR or name == "detach":
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args)
            return cls.of(result, lazy.claimed, lazy.factors) if name == "detach" else result

        (*earlier, last), number = lazy.factors, others[0] if len(others) == 1 and not kwargs else None
        is_positive = isinstance(number, int | float) and number > 0
        if name in ("tanh", "tanh_") and not earlier:
            factors: tuple[float, ...] = last, 1.0
        elif is_positive and name in ("mul", "mul_"):
            factors = *earlier, last * others[0]
        elif is_positive and name in ("div", "div_"):
            factors = *earlier, last / others[0]
        else:
            raise LogitsNeeded(f"`{name}` is used on them")
        if name in ("mul_", "div_", "tanh_"):
            lazy.factors = factors
            return lazy
        return cls.of(lazy, lazy.claimed, factors)
