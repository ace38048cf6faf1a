"""Dropout that computes its mask from each element's place, in the backward pass too, and so keeps none."""

from typing import Any

import torch

from shardtrain.ops.backend import Backend, Mask
from shardtrain.ops.dtypes import DTYPE_CODES
from shardtrain.ops.reference import REFERENCE
from shardtrain.ops.selection import backend_for


def dropout(x: torch.Tensor, mask: Mask) -> torch.Tensor:
    """`mask.keys` has a key for each vector along the last dim of `x`."""
    assert mask.keys.dtype == torch.int64 and mask.keys.shape == x.shape[:-1]
    flat = mask._replace(keys=mask.keys.contiguous().view(-1))
    result: torch.Tensor = _Dropout.apply(x, flat)  # type: ignore[no-untyped-call]
    return result


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, mask: Mask) -> torch.Tensor:
        # Saved as a tensor, so that recomputation drops it.
        ctx.save_for_backward(mask.keys)
        ctx.numbers = mask[1:]
        return _masked(x, mask)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _masked(grads[0], Mask(ctx.saved_tensors[0], *ctx.numbers)), None


def _masked(x: torch.Tensor, mask: Mask) -> torch.Tensor:
    if x.is_meta or not x.numel():
        return torch.empty_like(x)
    backend: Backend = backend_for(x.device) if x.dtype in DTYPE_CODES else REFERENCE
    # Not a view, which a custom function's output must not be if it is edited in place.
    return backend.dropout(x.contiguous().view(-1, x.size(-1)), mask).view(x.shape).detach()
