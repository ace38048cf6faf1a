"""An adapter's first values, and the weights that it makes."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.seeds import derive_seed
from shardtrain.lora import nf4
from shardtrain.lora.frozen import is_conv1d, is_transposed
from shardtrain.lora.names import ROWS, TOKEN_IDS, A, B, beside, is_adapter


def first_weights(
    model: nn.Module, base: WeightSource | None, seed: int, given: Mapping[str, torch.Tensor]
) -> WeightSource | None:
    """Extends `base` to the adapters, or fills them in if the model has values. `given` ones come first."""

    def whole(name: str, shape: Sequence[int]) -> torch.Tensor:
        if name in given:
            # Further tokens may have rows after those that are given.
            return torch.cat([given[name].float(), torch.zeros(shape[0] - len(given[name]), *shape[1:])])
        if not name.endswith(A):
            return torch.zeros(shape)
        # The distribution of a new nn.Linear, which peft uses too.
        bound, generator = shape[-1] ** -0.5, torch.Generator().manual_seed(derive_seed(seed, name))
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    if base is not None:
        return lambda part: part.take(whole(part.name, part.shape)) if is_adapter(part.name) else base(part)
    for name, parameter in model.named_parameters():
        if is_adapter(name):
            parameter.data.copy_(whole(name, parameter.shape))
    return None


def merged(
    layer: nn.Module, name: str, weight: torch.Tensor, adapter: Mapping[str, torch.Tensor], scale: float
) -> torch.Tensor:
    """The values with which the weight `name` of `layer` needs none of `adapter`."""
    if beside(name, ROWS) in adapter:
        return weight.index_add(0, adapter[beside(name, TOKEN_IDS)], adapter[beside(name, ROWS)])
    if beside(name, A) not in adapter:
        return weight
    a, b = (adapter[beside(name, kind)].to(weight.dtype) for kind in (A, B))
    left, right = (a.mT, b.mT) if is_transposed(layer) else (b, a)
    return (torch.addmm if weight.ndim == 2 else torch.baddbmm)(weight, left, right, alpha=scale)


def merging(
    model: nn.Module,
    base: WeightSource,
    adapter: Mapping[str, torch.Tensor],
    scale: float,
    quantized: Sequence[str],
) -> WeightSource:
    """Merges `adapter` into the weights of `base`, after rounding those that it met in 4 bits."""
    layers = {name: model.get_submodule(name.rpartition(".")[0]) for name, _ in model.named_parameters()}
    # Text never reached a tower that the model itself freezes, so that keeps its exact weights.
    rounded = {name for name in quantized if model.get_parameter(name).requires_grad}

    def read(part: Layout) -> torch.Tensor:
        layer, weight = layers[part.name], base(Layout.whole(part.name, part.shape)).view(part.shape)
        if part.name in rounded:
            weight = nf4.rounded(weight, is_conv1d(layer))
        return part.take(merged(layer, part.name, weight.float(), adapter, scale))

    return read
