"""The layers of a transformers model where an adapter would never train, as its tiny copy shows them."""

import re
from copy import deepcopy

import torch
from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.lora.frozen import is_linear
from shardtrain.models.hf.model import quiet_transformers
from shardtrain.models.hf.probe.tiny_copy import tiny_copy


def idle_layers(model: nn.Module, config: str) -> set[str]:
    """Those that are not called, such as cross-attention, or that no gradient reaches, such as an indexer."""
    try:
        tiny = tiny_copy(config, 2)
    except Refusal:
        return set()  # An idle adapter does no harm, so this is no reason to refuse the model.
    copy = deepcopy(tiny.model)
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), quiet_transformers():
        copy(tiny.tokens).logits.sum().backward()
    linears = {
        name: layer.get_parameter("weight") for name, layer in copy.named_modules() if is_linear(layer)
    }
    working = {name for name, weight in linears.items() if name in tiny.calls and weight.grad is not None}
    idle = set(map(_kind, linears)) - set(map(_kind, working))
    return {name for name, _ in model.named_modules() if _kind(name) in idle}


def _kind(name: str) -> str:
    """The copy has fewer layers, and a few tokens do not visit every expert."""
    return re.sub(r"\.\d+\.", ".*.", name)
