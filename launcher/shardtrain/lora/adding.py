"""Gives a model its adapters, and splits them as its weights are split."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from shardtrain.core.axis import Axis
from shardtrain.core.layout import Layout
from shardtrain.lora.frozen import is_linear, is_transposed
from shardtrain.lora.linear import is_adapted, plain_forward
from shardtrain.lora.names import ROWS, A, B, beside, is_adapter, weight_of
from shardtrain.lora.stacks import merge_in_forward

_FUSED_BY_MAMBA = ("x_proj", "out_proj")


def add_adapters(model: nn.Module, ranks: Mapping[str, int], scale: float, dropout: float) -> None:
    """Freezes the model, and gives each weight in `ranks` an adapter that has no values yet."""
    model.requires_grad_(False)
    for name, rank in ranks.items():
        path, _, key = name.rpartition(".")
        layer: Any = model.get_submodule(path)
        weight = layer.get_parameter(key)
        *experts, outputs, inputs = (weight.mT if is_transposed(layer) else weight).shape
        for kind, shape in (A, (*experts, rank, inputs)), (B, (*experts, outputs, rank)):
            layout = replace(Layout.whole(beside(name, kind), shape), by_expert=Layout.of(weight).by_expert)
            layer.register_parameter(beside(key, kind), layout.attach(nn.Parameter(weight.new_empty(shape))))
        if is_linear(layer):
            layer.forward = partial(plain_forward, layer)
        else:
            merge_in_forward(layer)
        layer.lora_scale, layer.lora_dropout = scale, dropout
    _turn_off_fast_paths(model)


def _turn_off_fast_paths(model: nn.Module) -> None:
    """They read the layers' weights without calling the layers, and so would skip the adapters."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif hasattr(module, "A_log") and any(
            is_adapted(getattr(module, n, module)) for n in _FUSED_BY_MAMBA
        ):
            # A Mamba mixer takes its fused kernel in training mode, which means nothing else to it.
            module.register_forward_pre_hook(lambda mixer, args: setattr(mixer, "training", False))


@contextmanager
def split_like_weights(model: nn.Module, axis: Axis) -> Iterator[None]:
    """Hides the adapters while tensor parallelism splits the layers, and then splits them to match.

    A holds the inputs that its weight holds, and B the outputs. The one that stays whole beside a split
    weight gets only a part of its gradient on each rank, and so do the rows of tokens. So LoRA adds no
    collective to a pass.
    """
    hidden = [
        (layer, key, parameter)
        for layer in model.modules()
        for key, parameter in layer.named_parameters(recurse=False)
        if is_adapter(key)
    ]
    for layer, key, _ in hidden:
        delattr(layer, key)
    yield
    for layer, key, parameter in hidden:
        weight, layout = Layout.of(layer.get_parameter(weight_of(key))), Layout.of(parameter)
        outputs, inputs = (-1, -2) if is_transposed(layer) else (-2, -1)
        if key.endswith((A, ROWS)):
            layout, across = layout.select(-1, weight.spans[inputs]), outputs
        else:
            layout, across = layout.select(-2, weight.spans[outputs]), inputs
        if weight.local_shape[across] < weight.shape[across]:
            layout = replace(layout, counts=axis.rank == 0, repeats=axis.rank > 0, partial_over=(axis,))
        else:
            layout = replace(
                layout, counts=weight.counts, repeats=weight.repeats, partial_over=weight.partial_over
            )
        parameter.data = layout.take(parameter.data)
        setattr(layer, key, layout.attach(parameter))
