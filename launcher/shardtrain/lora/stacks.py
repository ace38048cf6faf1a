"""Adapters on weights that no Linear layer holds: a mixture's stacks of experts, and its routers.

Each expert has an A and a B of its own. The module's own forward runs on the merged weights, so any
implementation of experts will do. It offers no input to drop, so `lora.dropout` does not apply, as in peft.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from shardtrain.core.compiling import uncompiled
from shardtrain.core.experts import expert_layers
from shardtrain.lora.frozen import is_linear
from shardtrain.lora.names import ranks_in
from shardtrain.lora.values import merged


def stacks_of(model: nn.Module) -> list[str]:
    """The parameters that hold a matrix for each expert."""
    dealt = expert_layers(model)
    return [
        name
        for prefix, layer in model.named_modules()
        if prefix in dealt or "Experts" in type(layer).__name__
        for name, parameter in layer.named_parameters(prefix, recurse=False)
        if parameter.ndim == 3
    ]


def routers_of(model: nn.Module) -> list[str]:
    """The weights beside the experts that have a row for each of them, and are in no Linear layer."""
    return [
        f"{parent}.{name}.weight"
        for parent, experts in ((n.rpartition(".")[0], layer) for n, layer in expert_layers(model).items())
        for name, layer in model.get_submodule(parent).named_children()
        if (weight := layer._parameters.get("weight")) is not None
        and weight.shape[:-1] == (experts.num_experts,)
        and not is_linear(layer)
    ]


def merge_in_forward(layer: nn.Module) -> None:
    """Makes the layer run on its stacks as they are once dequantized and merged with their adapters."""
    if getattr(layer.forward, "func", None) is not _merging_forward:
        layer.forward = partial(_merging_forward, layer, layer.forward)


@uncompiled
def _merging_forward(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Backward merges again. Kept until then, the merged stacks would be a second, unsharded model."""
    return checkpoint(_on_merged_weights, layer, forward, *args, use_reentrant=False, **kwargs)


def _on_merged_weights(layer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    own = {name: getattr(layer, name) for name, _ in layer.named_parameters(recurse=False)}
    weights = own | {name: merged(layer, name, own[name], own, layer.lora_scale) for name in ranks_in(own)}
    # Python finds an instance's attributes before it asks the module for a parameter.
    vars(layer).update(weights)
    try:
        return forward(*args, **kwargs)
    finally:
        for name in weights:
            del vars(layer)[name]
