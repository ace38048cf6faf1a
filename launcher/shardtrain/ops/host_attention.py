"""Causal attention within documents on the host, as one call of kernels/cpu/attention.cpp."""

import struct
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardtrain.core.gradient import Function
from shardtrain.ops.backend import DTYPE_CODES
from shardtrain.ops.host_products import is_slow_in_torch
from shardtrain.ops.selection import host_kernels

_FIELDS = struct.Struct("44qd")
_ABSENT = 0, 0, 0, 0


def can_attend(q: Tensor) -> bool:
    """The kernel computes in fp32, which loses to a CPU's own 16-bit arithmetic."""
    if torch.compiler.is_compiling() or not q.numel() or not host_kernels(q.device):
        return False
    return q.dtype == torch.float32 or is_slow_in_torch(q.dtype)


def attend_on_host(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    key_bounds: Tensor,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """All are [N, H, D]. The bounds are those of `Documents`, and several heads may share keys and values."""
    scale = q.size(2) ** -0.5 if scale is None else scale
    return _Attention.apply(q, k, v, bounds.int(), key_bounds.int(), scale, window or len(k))


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *extent: Any) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.extent, output = extent, q.new_empty(*q.shape[:2], v.size(2))
        _run((q, k, v, output), *extent)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        sums = [x.new_zeros(len(x), q.size(1), x.size(2), dtype=torch.float32) for x in (k, v)]
        joined = [] if sums[0].shape == k.shape and k.dtype == torch.float32 else [k, v]
        of_q, *joined = (x.new_empty(x.shape) for x in (q, *joined))
        _run((q, k, v, grads[0], of_q, *sums, *joined), *ctx.extent)
        return of_q, *(joined or sums), None, None, None, None


def _run(tensors: tuple[Tensor, ...], bounds: Tensor, key_bounds: Tensor, scale: float, window: int) -> None:
    q, k, v, *_ = tensors = tuple(x if x.stride(2) == 1 else x.contiguous() for x in tensors)
    kernels = host_kernels(q.device)
    assert kernels and q.size(1) % k.size(1) == 0 and k.shape[:2] == v.shape[:2]
    assert (bounds[-1].item(), key_bounds[-1].item()) == (len(q), len(k)), "the kernel reads by these bounds"
    heads = [field for x in tensors for field in (x.data_ptr(), DTYPE_CODES[x.dtype], *x.stride()[:2])]
    sizes = len(bounds) - 1, q.size(1), q.size(1) // k.size(1), q.size(2), v.size(2), window
    places = *heads, *_ABSENT * (9 - len(tensors)), bounds.data_ptr(), key_bounds.data_ptr()
    kernels.run_packed("attention", _FIELDS.pack(*places, *sizes, scale))
