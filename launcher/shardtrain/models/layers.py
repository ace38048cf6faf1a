"""RMSNorm and SwiGLU that keep only their inputs for the backward pass. A compiler finds that by itself."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class RMSNorm(nn.RMSNorm):
    """Over the last dim. On a GPU torch has one kernel for it, but on the CPU a chain of operations."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_cuda or torch.compiler.is_compiling():
            return super().forward(x)
        apply: Callable[..., torch.Tensor] = _RMSNorm.apply
        return apply(x, self.weight, self.eps)


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    apply: Callable[..., torch.Tensor] = _SwiGLU.apply
    return F.silu(gate) * up if torch.compiler.is_compiling() else apply(gate, up)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        wide = _at_least_fp32(x)
        squares: torch.Tensor = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square()
        scale = (squares / x.size(-1) + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (wide * scale).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        grad, x, weight, scale = map(_at_least_fp32, (grads[0], *ctx.saved_tensors))
        product = grad * x
        of_weight = scale.flatten() @ product.flatten(0, -2) if ctx.needs_input_grad[1] else None
        through_scale = (product @ weight)[..., None] * scale**3 / -x.size(-1)
        return torch.mul(grad, weight, out=product).mul_(scale).addcmul_(x, through_scale), of_weight, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grads[0] * up, gate), F.silu(gate).mul_(grads[0])


def _at_least_fp32(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
