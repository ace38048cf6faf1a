"""The way back from a model's tensors to those of the checkpoint that it came from."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from shardtrain.models.hf.files.translation import EXPERT_PARTS, HEAD, is_conv1d_weight
from shardtrain.models.hf.model import is_foreign

Tensors = dict[str, torch.Tensor]


class Origin(NamedTuple):
    """What a stored tensor is made from."""

    names: tuple[str, ...]
    """Of parameters and buffers in the model."""
    convert: Callable[[Tensors], Tensors]
    """From those tensors to stored ones. Several stored tensors may share an Origin, as experts do."""


def _copied(key: str, name: str, transposed: bool = False) -> Origin:
    return Origin((name,), lambda tensors: {key: tensors[name].T if transposed else tensors[name]})


def _constant(key: str, tensor: torch.Tensor) -> Origin:
    return Origin((), lambda _: {key: tensor})


def _by_expert(prefix: str, name: str, num_experts: int) -> dict[str, Origin]:
    parts = EXPERT_PARTS[name.rpartition(".")[2]]
    keys = [f"{prefix}.{expert}.{part}.weight" for expert in range(num_experts) for part in parts]

    def cut(tensors: Tensors) -> Tensors:
        return dict(zip(keys, tensors[name].flatten(0, 1).chunk(len(keys)), strict=True))

    return dict.fromkeys(keys, Origin((name,), cut))


def origins(model: Any, stored_names: Mapping[str, str], keys: Collection[str]) -> dict[str, Origin]:
    """What each of a checkpoint's `keys` is made from, but for unused ones. With no keys, it chooses them.

    Only a built-in model has `stored_names`. Any other gets those of save_pretrained, or its state dict's.
    """
    state = model.state_dict(keep_vars=True)
    names = {tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    if stored_names:
        found = {HEAD: _copied(HEAD, names[model.head.output.weight])} if HEAD in keys else {}
        for name, key in stored_names.items():
            if state[name].ndim == 3:
                found |= _by_expert(key, name, len(state[name]))
            elif key in keys or not keys:
                found[key] = _copied(key, name, is_conv1d_weight(key))
        return found
    if not is_transformers_model(model):
        return {k: _copied(k, names[t]) if t in names else _constant(k, t) for k, t in state.items()}
    from transformers.core_model_loading import revert_weight_conversion

    tied = [key for key in getattr(model, "all_tied_weights_keys", ()) if names.get(state.get(key)) != key]
    shapes = {key: tensor.detach().to("meta") for key, tensor in state.items() if key not in tied}
    return _transformers_origins(model, keys or revert_weight_conversion(model, shapes))


def _transformers_origins(model: Any, keys: Collection[str]) -> dict[str, Origin]:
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


def is_transformers_model(model: Any) -> bool:
    return is_foreign(model) and hasattr(model, "save_pretrained")


def _layer_of(name: str) -> str:
    """`model.layers.3.` for all that is in that layer, and nothing for what is in no numbered layer."""
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else ""
