"""RMSNorm, gated activations, rotary positions and dropout. They keep at most their inputs for backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardtrain.core.gradient import Function, unchanged
from shardtrain.ops.backend import Activation, Mask
from shardtrain.ops.reference import REFERENCE, Backend
from shardtrain.ops.selection import backend_of

_SOURCES = "shardtrain_made_from"


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Over the last dim, times `weight` + `offset`. The operands have one dtype."""
    return _RMSNorm.apply(x, None, weight, float(eps), float(offset))


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The norm of `x` + `residual`, which have one shape, and that sum."""
    normed, total = _RMSNorm.apply(x, residual, weight, float(eps), float(offset))
    return normed, total


def glu(gate: Tensor, up: Tensor, activation: Activation = Activation.SILU) -> Tensor:
    """activation(gate) × up, which is SwiGLU or GeGLU. The two have one shape and one dtype."""
    if torch.compiler.is_compiling():
        return activation(gate) * up
    result = _GLU.apply(gate, up, activation)
    if result.requires_grad:
        vars(result)[_SOURCES] = (gate, up), partial(backend_of(gate).glu, activation=activation)
    return result


def cheaply_kept(x: Tensor) -> tuple[tuple[Tensor, ...], Callable[..., Tensor]]:
    """What a backward pass that needs `x` should save, and how it gets `x` from that.

    A gated activation keeps its inputs anyway, and its result is a fifth of a layer's activations.
    """
    # An edit in place counts up the version.
    return vars(x)[_SOURCES] if _SOURCES in vars(x) and not x._version else ((x,), Tensor.detach)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [B, H, T, D], and the tables are [B or 1, T, R]. Channel i < R/2 pairs with channel i + R/2."""
    return _Rotate.apply(x, cos, sin)


def dropout(x: Tensor, mask: Mask) -> Tensor:
    """`mask.keys` has a key for each vector along the last dim of `x`. Backward computes the mask again."""
    assert mask.keys.dtype == torch.int64 and mask.keys.shape == x.shape[:-1]
    return _Dropout.apply(x, mask._replace(keys=mask.keys.contiguous().view(-1)))


def _backward_backend(x: Tensor) -> Backend:
    """Under `create_graph`, autograd must see the backward pass too."""
    return REFERENCE if torch.is_grad_enabled() else backend_of(x)


class _RMSNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, *numbers: float) -> Any:
        normed, total = backend_of(x).rms_norm(x, residual, weight, *numbers)
        ctx.save_for_backward(total, weight)
        ctx.numbers = numbers
        return normed if residual is None else (normed, total)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, sum_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, of_weight = _backward_backend(x).rms_norm_backward(x, weight, grad, sum_grad, *ctx.numbers)
        _, needs_residual, needs_weight, *_ = ctx.needs_input_grad
        return of_x, of_x if needs_residual else None, of_weight() if needs_weight else None, None, None


class _GLU(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return backend_of(gate).glu(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return *_backward_backend(gate).glu_backward(gate, up, grad, ctx.activation), None


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return backend_of(x).rotate(x, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _backward_backend(grad).rotate(grad, cos, sin, True), None, None


class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask) -> Tensor:
        # Saved as a tensor, so that recomputation drops it.
        ctx.save_for_backward(mask.keys)
        ctx.numbers = mask[1:]
        return _masked(x, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _masked(grad, Mask(ctx.saved_tensors[0], *ctx.numbers)), None


def _masked(x: Tensor, mask: Mask) -> Tensor:
    rows = x.contiguous().view(len(mask.keys), x.size(-1))
    return unchanged(backend_of(x).dropout(rows, mask).view(x.shape))
