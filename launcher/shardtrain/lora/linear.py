"""An adapter on a Linear layer, which computes W x + scale × B (A x)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.core.compiling import uncompiled
from shardtrain.core.gradient import Gradient, Product
from shardtrain.dropout import dropped_input
from shardtrain.lora.frozen import is_linear, linear, matrix
from shardtrain.lora.names import A
from shardtrain.ops import cheaply_kept

Sink = Callable[[nn.Parameter, Gradient], None]


def is_adapted(layer: nn.Module) -> bool:
    return is_linear(layer) and A in layer._parameters


def plain_forward(layer: Any, input: torch.Tensor) -> torch.Tensor:
    """For autograd and torch.compile."""
    dropped = _dropped(layer, input) if layer.training and layer.lora_dropout else input
    low_rank = F.linear(dropped, layer.lora_A) * layer.lora_scale
    return linear(layer, input) + F.linear(low_rank, layer.lora_B)


@uncompiled
def fused_forward(layer: Any, sink: Sink, input: torch.Tensor) -> torch.Tensor:
    """One autograd node, which makes no temporary of the output's size and hands its gradients to `sink`."""
    if any(p is not None and p.requires_grad for p in (layer._parameters["weight"], layer.bias)):
        return plain_forward(layer, input)
    dropped = _dropped(layer, input) if layer.training and layer.lora_dropout else None
    return _adapted_linear(input, dropped, layer.lora_A, layer.lora_B, layer, sink)


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        dropped: torch.Tensor | None,
        a: torch.Tensor,
        b: torch.Tensor,
        layer: Any,
        sink: Sink,
    ) -> Any:
        rows = x.reshape(-1, x.size(-1))
        inputs = rows if dropped is None else dropped.reshape(rows.shape)
        low_rank = (inputs @ a.T).mul_(layer.lora_scale)
        output = F.linear(rows, matrix(layer), layer.bias).addmm_(low_rank, b.T)
        kept, ctx.inputs_from = cheaply_kept(x if dropped is None else dropped)
        ctx.save_for_backward(low_rank, a, b, *kept)
        ctx.layer, ctx.sink, ctx.drops, ctx.output_is_unsaved = layer, sink, dropped is not None, True
        # Not a view, which a custom function's output must not be if it is edited in place.
        return output.view(*x.shape[:-1], len(b)).detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (low_rank, a, b, *kept), layer = ctx.saved_tensors, ctx.layer
        needs_x, _, needs_a, needs_b, *_ = ctx.needs_input_grad
        rows, shape = grads[0].reshape(-1, len(b)), (*grads[0].shape[:-1], a.size(1))
        low_rank_grad = (rows @ b).mul_(layer.lora_scale)
        if needs_b:
            ctx.sink(layer.lora_B, Product(rows, low_rank))
        if needs_a:
            ctx.sink(layer.lora_A, Product(low_rank_grad, ctx.inputs_from(*kept).reshape(-1, a.size(1))))
        x_grad = dropped_grad = None
        if needs_x and ctx.drops:
            x_grad, dropped_grad = (rows @ matrix(layer)).view(shape), (low_rank_grad @ a).view(shape)
        elif needs_x:
            x_grad = (rows @ matrix(layer)).addmm_(low_rank_grad, a).view(shape)
        return x_grad, dropped_grad, None, None, None, None


_adapted_linear: Callable[..., torch.Tensor] = _AdaptedLinear.apply


def _dropped(layer: Any, input: torch.Tensor) -> torch.Tensor:
    return dropped_input(input, layer.lora_dropout, layer.lora_A)
