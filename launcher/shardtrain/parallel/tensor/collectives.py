"""Differentiable collectives. Each one's backward is its conjugate."""

from collections.abc import Callable
from typing import Any

import torch

from shardtrain.core.axis import Axis

Operation = Callable[[torch.Tensor, Axis], torch.Tensor]
SEQUENCE_DIM = 1


def keep(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return x.view_as(x)


def add_up(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return axis.all_reduce(x.clone(memory_format=torch.contiguous_format))


def cut(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return x.chunk(axis.size, SEQUENCE_DIM)[axis.rank].clone(memory_format=torch.contiguous_format)


def join(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return torch.cat(axis.all_gather(x).unbind(), SEQUENCE_DIM)


def add_up_and_cut(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    parts = torch.stack(x.chunk(axis.size, SEQUENCE_DIM))
    cuts = range(0, parts.numel() + 1, parts[0].numel())
    own, rows, pending = axis.start_reduce_scatter(parts.view(-1), cuts)
    pending.wait()
    return (own + rows.sum(0) if len(rows) else own.clone()).view_as(parts[0])


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, axis: Axis, forward: Operation, backward: Operation
    ) -> torch.Tensor:
        ctx.axis, ctx.operation = axis, backward
        return forward(x, axis)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return ctx.operation(grads[0], ctx.axis), None, None, None


def communicate(x: torch.Tensor, axis: Axis, *, forward: Operation, backward: Operation) -> torch.Tensor:
    apply: Callable[..., torch.Tensor] = _Pair.apply
    return apply(x, axis, forward, backward)
