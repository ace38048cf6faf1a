"""A layer's frozen weight, which may be packed in 4 bits: its values, and products with it.

Once it is packed, the layer's parameter holds the bytes, and reading `layer.weight` dequantizes them afresh.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.core.compiling import uncompiled
from shardtrain.core.layout import Layout
from shardtrain.ops import nf4


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_conv1d(layer)


def is_plain(layer: nn.Module) -> bool:
    """Whether it computes what nn.Linear does. Two layers of transformers do so by a forward of their own."""
    return type(layer).forward is nn.Linear.forward or type(layer).__name__ in ("Conv1D", "FalconLinear")


def is_conv1d(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's Conv1D holds its weight as [in, out], and so do some mixtures' experts."""
    return is_conv1d(layer) or getattr(layer, "is_transposed", False)


def matrix(layer: Any) -> torch.Tensor:
    """The weight as [out, in]. Backward must ask again, because this may be a dequantized copy."""
    weight: torch.Tensor = layer.weight
    return weight.T if is_transposed(layer) else weight


def linear(layer: Any, input: torch.Tensor) -> torch.Tensor:
    """The layer without its adapter, for autograd and torch.compile."""
    if (form := getattr(layer, "nf4_form", None)) is None:
        return F.linear(input, matrix(layer), layer.bias)
    output = _packed_linear(input, layer._parameters["weight"], *form)
    return output if layer.bias is None else output + layer.bias


class Dequantized:
    """Stands in a layer's class under a packed parameter's name. An attribute of the layer comes first."""

    def __init__(self, key: str, dtype: torch.dtype) -> None:
        self._key, self._dtype = key, dtype

    @uncompiled
    def __get__(self, layer: Any, kind: type | None = None) -> Any:
        if layer is None:
            return self
        parameter = layer._parameters[self._key]
        layout: Any = Layout.of(parameter)
        # Under ZeRO-3, reading `.data` gathers a weight that is used outside its block.
        values = nf4.dequantize(parameter.data, layout.width, layout.group, self._dtype)
        return values.T if layout.transposed else values


def _product(x: torch.Tensor, packed: torch.Tensor, width: int, group: int, backward: bool) -> torch.Tensor:
    weight = nf4.dequantize(packed.data, width, group, x.dtype)
    return x @ (weight if backward else weight.T)


# A compiler that saw the dequantized weight would keep it for the backward pass.
_opaque_product = torch.library.custom_op("shardtrain::nf4_product", _product, mutates_args=())
_opaque_product.register_fake(
    lambda x, packed, width, group, backward: x.new_empty(*x.shape[:-1], width if backward else len(packed))
)


class _PackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, packed: torch.Tensor, width: int, group: int) -> Any:
        ctx.save_for_backward(packed)
        ctx.form = width, group
        product = _opaque_product if torch.compiler.is_compiling() else _product
        # Not a view, which a custom function's output must not be if it is edited in place.
        return product(x, packed, width, group, False).detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        product: Any = _opaque_product if torch.compiler.is_compiling() else _product
        return product(grads[0], *ctx.saved_tensors, *ctx.form, True), None, None, None


_packed_linear: Callable[..., torch.Tensor] = _PackedLinear.apply
