"""QLoRA (Dettmers et al., 2023): which frozen weights take 4 bits, and the packing of a rank's parts."""

from collections import Counter
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.core.parameters import rebind
from shardtrain.lora import nf4
from shardtrain.lora.frozen import Dequantized, is_conv1d, is_linear, is_plain, linear
from shardtrain.lora.linear import is_adapted
from shardtrain.lora.names import is_adapter
from shardtrain.lora.stacks import merge_in_forward, stacks_of

_STAYS_EXACT = "shardtrain_stays_unquantized"


def keep_unquantized(parameter: nn.Parameter) -> None:
    vars(parameter)[_STAYS_EXACT] = True


def quantizable(model: nn.Module) -> list[str]:
    """Each Linear layer's weight that is not tied to another layer's, and each stack of experts."""
    users = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    linears = (f"{name}.weight" for name, layer in model.named_modules() if is_linear(layer))
    chosen = {*linears, *stacks_of(model)}
    return [
        name
        for name, weight in model.named_parameters()
        if name in chosen and users[weight] == 1 and not (is_adapter(name) or _STAYS_EXACT in vars(weight))
    ]


def mark_quantized(model: nn.Module, names: Iterable[str]) -> None:
    """The marks are on the layers, so that a copy of the model has them too."""
    for path, _, key in (name.rpartition(".") for name in names):
        layer: Any = model.get_submodule(path)
        layer.nf4_keys = (*_keys(layer), key)
        if not is_linear(layer):
            merge_in_forward(layer)


def as_quantized(model: nn.Module, name: str, weight: torch.Tensor) -> torch.Tensor:
    """The values that a run computes with, given those of the whole weight as it is read."""
    return nf4.rounded(weight, is_conv1d(model.get_submodule(name.rpartition(".")[0])))


def pack_weights(model: nn.Module) -> None:
    """Turns the marked weights into bytes with no values yet. They will be widened to their present dtype."""
    layers: list[Any] = [layer for layer in model.modules() if _keys(layer)]
    for layer in layers:
        dtypes = tuple((key, layer._parameters[key].dtype) for key in _keys(layer))
        for key, _ in dtypes:
            parameter = layer._parameters[key]
            layout = nf4.PackedLayout.packing(Layout.of(parameter), is_conv1d(layer))
            if parameter.requires_grad:
                raise Refusal(
                    f"model.quantize keeps {layout.name} in 4 bits, so it cannot train. Leave it frozen in "
                    "param_groups, or leave out model.quantize."
                )
            rebind(layout.attach(parameter), parameter.new_empty(layout.local_shape, dtype=torch.uint8))
        if is_linear(layer):
            layer.nf4_form = layout.width, layout.group
            if is_plain(layer) and not is_adapted(layer):
                layer.forward = partial(linear, layer)
        layer.__class__ = _dequantizing(layer.__class__, dtypes)


@cache
def _dequantizing(kind: type, dtypes: tuple[tuple[str, torch.dtype], ...]) -> type:
    weights = {key: Dequantized(key, dtype) for key, dtype in dtypes}
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **weights})


def _keys(layer: nn.Module) -> tuple[str, ...]:
    keys: tuple[str, ...] = vars(layer).get("nf4_keys", ())
    return keys
