"""Reads a rank's rectangles of a pretrained model from safetensors, and nothing more."""

from collections.abc import Mapping

import torch
from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.lora.quantizing import keep_unquantized
from shardtrain.models.hf.files.bitsandbytes_format import Packed
from shardtrain.models.hf.files.quantization import Weight
from shardtrain.models.hf.files.reading import read_weight
from shardtrain.models.hf.files.translation import HEAD, Stored

_ROWS_AT_ONCE = 8192


def imported_weights(
    model: nn.Module, tensors: Mapping[str, Weight], places: Mapping[str, Stored], *, head: object
) -> WeightSource:
    """`places` says where each parameter is among `tensors`. `head` is the one that gives the logits."""
    head_name = next((name for name, parameter in model.named_parameters() if parameter is head), None)
    if any(isinstance(tensor.quantized, Packed) for tensor in tensors.values()):
        # Whoever quantized this checkpoint has chosen the layers that must stay exact.
        for name, parameter in model.named_parameters():
            if name in places and parameter.ndim == 2 and not tensors[places[name].name].quantized:
                keep_unquantized(parameter)

    def read(layout: Layout) -> torch.Tensor:
        place = places[layout.name]
        local = _read(layout, place, tensors[place.name])
        stored_twice = layout.name == head_name and place.name != HEAD and HEAD in tensors
        if stored_twice and not torch.equal(local, _read(layout, Stored(HEAD), tensors[HEAD])):
            raise Refusal(
                f"model.pretrained: its config.json ties {HEAD} to {place.name}, but the two differ. "
                'Set "tie_word_embeddings": false there.'
            )
        return local

    return read


def _read(layout: Layout, place: Stored, tensor: Weight) -> torch.Tensor:
    order = slice(None, None, -1 if place.transposed else 1)
    has_grown = tensor.by_token and tensor.shape[1:] == layout.shape[1:] and tensor.shape < layout.shape
    if tensor.shape != layout.shape[order] and not has_grown:
        raise Refusal(
            f"model.pretrained: {place.name} has the shape {list(tensor.shape)} in {tensor.file}, but its "
            f"config.json needs {list(layout.shape[order])}. Use the config that it was saved with."
        )
    local = torch.empty(layout.local_shape)
    for logical, here in layout.rectangles():
        if has_grown:
            local[here] = _read_grown(place.name, tensor, logical)
        else:
            block = read_weight(place.name, tensor, logical[order] if tensor.shape else None)
            local[here] = block.T if place.transposed else block
    return local


def _read_grown(key: str, table: Weight, index: tuple[slice, ...]) -> torch.Tensor:
    """A new token starts as the mean of the others (Hewitt, 2021), which hardly changes the predictions."""
    (rows, *columns), size = index, table.shape[0]
    old = read_weight(key, table, (slice(min(rows.start, size), min(rows.stop, size)), *columns)).float()
    if rows.stop <= size:
        return old
    total = torch.zeros(old.shape[1:], dtype=torch.float64)
    for start in range(0, size, _ROWS_AT_ONCE):
        total += (
            read_weight(key, table, (slice(start, min(start + _ROWS_AT_ONCE, size)), *columns))
            .double()
            .sum(0)
        )
    return torch.cat([old, (total / size).float().expand(rows.stop - max(rows.start, size), *total.shape)])
