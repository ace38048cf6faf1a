"""Linear and Embedding layers that hand their weight gradients straight to the store.

Autograd would allocate each gradient, add those of tied weights, and leave a copy to be made. Handing
over its factors avoids all three. It also lets the zero-bubble schedule put the product off, with no
graph kept, no weights gathered and nothing recomputed.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain import lora, ops
from shardtrain.core.compiling import uncompiled
from shardtrain.core.gradient import Function, Gradient, Product, Rows, unchanged
from shardtrain.ops.tiles import tiled_product

# Logits are this wide. Tiles spare them the slow, unaligned rows of an odd vocabulary.
_TILED_FROM_OUTPUTS = 2**14


class FusedWeightGradients:
    sink: Callable[[nn.Parameter, Gradient], None]

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            if not isinstance(layer._parameters.get("weight"), nn.Parameter) or lora.has_rows(layer):
                continue
            if lora.is_adapted(layer):
                layer.forward = partial(lora.fused_forward, layer, self._hand_over)
            elif type(layer).forward is nn.Linear.forward:
                layer.forward = partial(self._linear, layer)
            elif type(layer).forward is nn.Embedding.forward and not (
                layer.max_norm or layer.scale_grad_by_freq
            ):
                layer.forward = partial(self._embedding, layer)

    def _hand_over(self, parameter: nn.Parameter, gradient: Gradient) -> None:
        self.sink(parameter, gradient)

    @uncompiled
    def _linear(self, layer: Any, input: Tensor) -> Tensor:
        return _Linear.apply(input, layer.weight, layer.bias, partial(self.sink, layer.weight))

    @uncompiled
    def _embedding(self, layer: Any, input: Tensor) -> Tensor:
        return _Embedding.apply(input, layer.weight, layer.padding_idx, partial(self.sink, layer.weight))


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, hand_over: Any) -> Tensor:
        kept, ctx.input_from = ops.cheaply_kept(x)
        ctx.save_for_backward(weight, *kept if ctx.needs_input_grad[1] else ())
        ctx.hand_over, ctx.output_is_unsaved = hand_over, True
        return unchanged(_output(x, weight, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *kept = ctx.saved_tensors
        needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.size(-1))
        if needs_weight:
            ctx.hand_over(Product(rows, ctx.input_from(*kept).reshape(-1, weight.size(1))))
        return grad @ weight if needs_input else None, None, rows.sum(0) if needs_bias else None, None


def _output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_cpu and x.dtype == weight.dtype == torch.float32 and len(weight) >= _TILED_FROM_OUTPUTS:
        return tiled_product(bias, x.reshape(-1, x.size(-1)), weight.T).view(*x.shape[:-1], len(weight))
    return F.linear(x, weight, bias)


class _Embedding(Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, hand_over: Any) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.padding, ctx.hand_over = padding, hand_over
        return unchanged(F.embedding(ids, weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ids = ctx.saved_tensors[0].flatten().contiguous()
        rows = grad.reshape(len(ids), -1)
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding)[:, None], 0)
        ctx.hand_over(Rows(rows, ids))
        return None, None, None, None
