"""Gradients that are computed only when there is a place to write them, and custom backward passes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch

ALIGNMENT = 64
_SLAB = 2**18


@dataclass(frozen=True)
class Dense:
    values: torch.Tensor

    def write(self, into: torch.Tensor, *, add: bool) -> None:
        if not add:
            into.copy_(self.values)
        elif into.dtype == self.values.dtype or not into.is_cpu:
            into.add_(self.values)
        else:
            # On a CPU, torch would first widen the whole operand into a fresh buffer.
            for part, values in zip(
                into.view(-1).split(_SLAB), self.values.reshape(-1).split(_SLAB), strict=True
            ):
                part.add_(values)


@dataclass(frozen=True)
class Product:
    """A Linear's weight gradient: the transpose of `output_grads` [N, out] times `inputs` [N, in]."""

    output_grads: torch.Tensor
    inputs: torch.Tensor

    def write(self, into: torch.Tensor, *, add: bool) -> None:
        for rows in aligned_parts(len(into), self.inputs):
            grads, part = self.output_grads[:, rows].T, into[rows]
            if into.dtype == grads.dtype:
                part.addmm_(grads, self.inputs, beta=int(add))
            elif into.is_cuda and _widens_products(into.device):
                torch.addmm(part, grads, self.inputs, out_dtype=into.dtype, beta=int(add), out=part)
            else:
                Dense(grads @ self.inputs).write(part, add=add)


def aligned_parts(width: int, operand: torch.Tensor) -> list[slice]:
    """Cuts an odd width, such as GPT-2's vocabulary, into an aligned part and a small rest.

    A GPU's fast 16-bit kernels need every row of every operand to start and end on 16 bytes.
    """
    if not operand.is_cuda or operand.itemsize != 2 or width % 8 == 0 or width < ALIGNMENT:
        return [slice(None)]
    return [slice(width - width % ALIGNMENT), slice(width - width % ALIGNMENT, width)]


@cache
def _widens_products(device: torch.device) -> bool:
    """Whether cuBLAS can add a product of 16-bit matrices straight into an fp32 one."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


@dataclass(frozen=True)
class Rows:
    """An Embedding's gradient: `output_grads` [N, C] belong to the rows `ids` [N], and the rest is zero."""

    output_grads: torch.Tensor
    ids: torch.Tensor

    def write(self, into: torch.Tensor, *, add: bool) -> None:
        # The gradients of a repeated id are summed first, in fp32. The repeats then add exact zeros, so the
        # order of the additions cannot change the result.
        rows = self.ids.sort().values
        places = torch.searchsorted(rows, self.ids)
        sums = torch.ops.aten.embedding_dense_backward(
            self.output_grads.float(), places, len(rows), -1, False
        )
        if not add:
            into.zero_()
        into.index_add_(0, rows, sums.to(self.output_grads.dtype).to(into.dtype))


Gradient = Dense | Product | Rows


class Function(torch.autograd.Function):
    """Only declares the type of `apply`, which torch leaves out."""

    apply: ClassVar[Callable[..., torch.Tensor]]


Change = Callable[[torch.Tensor], torch.Tensor]


def with_backward(x: torch.Tensor, forward: Change, backward: Change) -> torch.Tensor:
    """Returns `forward(x)`, whose gradient `backward` turns into that of `x`. No tensor is saved."""
    return _WithBackward.apply(x, forward, backward)


def unchanged(x: torch.Tensor) -> torch.Tensor:
    """For a custom forward pass, whose output must not be a view if it is edited in place.

    It does not suit a backward pass, where it would cut the graph of a second derivative.
    """
    return x.detach()


class _WithBackward(Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, forward: Change, backward: Change) -> torch.Tensor:
        ctx.change, ctx.output_is_unsaved = backward, is_unsaved(x)
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.change(grad), None, None


def is_unsaved(output: torch.Tensor) -> bool:
    """Whether the tensor's autograd node says that backward does not need it, so it may be overwritten."""
    return getattr(output.grad_fn, "output_is_unsaved", False)
