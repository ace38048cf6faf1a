"""The way back from a model's tensors to those of the checkpoint that it came from."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from shardtrain.models.hf.files.translation import HEAD, Translation

Tensors = dict[str, torch.Tensor]


class Origin(NamedTuple):
    """What a stored tensor is made from."""

    names: tuple[str, ...]
    """Of parameters and buffers in the model."""
    convert: Callable[[Tensors], Tensors]
    """From those tensors to stored ones. Several stored tensors may share an Origin, as experts do."""


def _copied(key: str, name: str, transposed: bool = False) -> Origin:
    return Origin((name,), lambda tensors: {key: tensors[name].T if transposed else tensors[name]})


def _cut(name: str, indices: Mapping[str, Any]) -> Origin:
    return Origin((name,), lambda tensors: {key: tensors[name][index] for key, index in indices.items()})


def built_in_origins(
    model: Any, translation: Translation, settings: Mapping[str, Any], keys: Collection[str]
) -> dict[str, Origin]:
    places = translation.parameters(settings)
    found: dict[str, Origin] = {}
    for name, place in places.items():
        key = place.name if place.name in keys else place.name.removeprefix(translation.prefix)
        if place.parts:
            indices = place.tensors(model.get_parameter(name).shape)
            found |= dict.fromkeys(indices, _cut(name, indices))
        elif key in keys:
            found[key] = _copied(key, name, place.transposed)
    if HEAD in keys and HEAD not in found:
        # A tied head that is stored all the same. The token embedding is the first parameter.
        found[HEAD] = _copied(HEAD, next(iter(places)))
    return found


def transformers_origins(model: Any, keys: Collection[str]) -> dict[str, Origin]:
    """Matches the keys by the rules of from_pretrained, and reverses them as save_pretrained does."""
    from transformers.core_model_loading import revert_weight_conversion

    from shardtrain.models.hf.weights.conversion import match_keys, may_be_missing

    state = model.state_dict(keep_vars=True)
    first_names = {tensor: name for name, tensor in reversed(state.items())}
    matches, model._weight_conversions = match_keys(model, state, keys)
    found, converted = {}, {}
    for key, (name, pattern) in matches.items():
        if name in state and pattern is not None:
            converted[key] = _layer_of(name)
        elif name in state:
            found[key] = _copied(key, first_names[state[name]])

    def revert(tensors: Tensors) -> Tensors:
        stored: Tensors = revert_weight_conversion(model, tensors)
        prefix = f"{model.base_model_prefix}."
        return {key if key in keys else key.removeprefix(prefix): tensor for key, tensor in stored.items()}

    # A conversion joins or splits tensors within one layer, so a layer at a time is enough to reverse it.
    copied = {name for origin in found.values() for name in origin.names}
    rest = [name for name in state if first_names[state[name]] not in copied]
    layers = {
        layer: Origin(tuple(name for name in rest if _layer_of(name) == layer), revert)
        for layer in set(converted.values())
    }
    # A checkpoint may lack a parameter that starts fresh. Once it is trained, it must be stored.
    added = {name for name, _ in model.named_parameters() if name in rest and may_be_missing(model, name)}
    found |= {name: _copied(name, name) for name in sorted(added) if _layer_of(name) not in layers}
    return found | {key: layers[layer] for key, layer in converted.items()}


def _layer_of(name: str) -> str:
    """`model.layers.3.` for all that is in that layer, and nothing for what is in no numbered layer."""
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else ""
