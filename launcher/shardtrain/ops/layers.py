"""RMSNorm, gated activations and rotary positions. They keep only their inputs for backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardtrain.ops.dtypes import DTYPE_CODES
from shardtrain.ops.layer_kernels import Activation, FusedLayers, PlainLayers
from shardtrain.ops.selection import backend_for

_SOURCES = "shardtrain_made_from"
_PLAIN = PlainLayers()
# The planner sees what the kernels' callers allocate.
_ON_META = FusedLayers(lambda *arguments: None, sums_in_groups=False)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Over the last dim, times `weight` + `offset`. The operands have one dtype."""
    normed: Tensor = _rms_norm(x, None, weight, float(eps), float(offset))
    return normed


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The norm of `x` + `residual`, which have one shape, and that sum."""
    normed, total = _rms_norm(x, residual, weight, float(eps), float(offset))
    return normed, total


def glu(gate: Tensor, up: Tensor, activation: Activation = Activation.SILU) -> Tensor:
    """activation(gate) × up, which is SwiGLU or GeGLU. The two have one shape and one dtype."""
    if torch.compiler.is_compiling():
        return activation(gate) * up
    result: Tensor = _glu(gate, up, activation)
    if result.requires_grad:
        vars(result)[_SOURCES] = (gate, up), partial(_kernels(gate).glu, activation=activation)
    return result


def cheaply_kept(x: Tensor) -> tuple[tuple[Tensor, ...], Callable[..., Tensor]]:
    """What a backward pass that needs `x` should save, and how it gets `x` from that.

    A gated activation keeps its inputs anyway, and its result is a fifth of a layer's activations.
    """
    # An edit in place counts up the version.
    return vars(x)[_SOURCES] if _SOURCES in vars(x) and not x._version else ((x,), Tensor.detach)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [B, H, T, D], and the tables are [B or 1, T, R]. Channel i < R/2 pairs with channel i + R/2."""
    result: Tensor = _rotate(x, cos, sin)
    return result


def _kernels(x: Tensor) -> PlainLayers:
    if x.dtype not in DTYPE_CODES or not x.numel():
        return _PLAIN
    return _ON_META if x.is_meta else backend_for(x.device).layers


def _backward_kernels(x: Tensor) -> PlainLayers:
    """Under `create_graph`, autograd must see the backward pass too."""
    return _PLAIN if torch.is_grad_enabled() else _kernels(x)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, *numbers: float) -> Any:
        normed, total = _kernels(x).rms_norm(x, residual, weight, *numbers)
        ctx.save_for_backward(total, weight)
        ctx.numbers = numbers
        return normed if residual is None else (normed, total)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (grad, sum_grad) = ctx.saved_tensors, (*grads, None)[:2]
        assert grad is not None
        of_x, of_weight = _backward_kernels(x).rms_norm_backward(x, weight, grad, sum_grad, *ctx.numbers)
        _, needs_residual, needs_weight, *_ = ctx.needs_input_grad
        return of_x, of_x if needs_residual else None, of_weight() if needs_weight else None, None, None


class _GLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _kernels(gate).glu(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return *_backward_kernels(gate).glu_backward(gate, up, grads[0], ctx.activation), None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _kernels(x).rotate(x, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _backward_kernels(grads[0]).rotate(grads[0], cos, sin, True), None, None


_rms_norm: Callable[..., Any] = _RMSNorm.apply
_glu: Callable[..., Any] = _GLU.apply
_rotate: Callable[..., Any] = _Rotate.apply
