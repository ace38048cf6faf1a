"""Which loss scale the gradients of the running backward pass carry.

A user's loop may call `backward` on a loss that nobody scaled, or that another optimizer did.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# This is shared by all threads, because autograd runs a GPU's hooks on a thread of its own.
_scales: list[float] = []


def current() -> float | None:
    """The scale of the running backward pass, or None if it did not start from a scaled loss."""
    return _scales[-1] if _scales else None


def forget() -> None:
    """Ends the pass, as autograd does not if it raises."""
    _scales.clear()


def mark(loss: torch.Tensor, scale: float) -> torch.Tensor:
    """Makes every backward pass through `loss` carry `scale`."""

    def begin(grad: torch.Tensor) -> None:
        _scales[:] = [scale]
        torch.autograd.Variable._execution_engine.queue_callback(forget)

    if loss.requires_grad:
        loss.register_hook(begin)
    return loss


@contextmanager
def carrying(scale: float) -> Iterator[None]:
    _scales[:] = [scale]
    try:
        yield
    finally:
        forget()
