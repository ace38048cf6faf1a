"""Reads a rank's rectangles of a pretrained model from safetensors, and nothing more."""

from collections.abc import Mapping
from functools import reduce

import torch
from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.lora.quantizing import keep_unquantized
from shardtrain.models.hf.files.quantization import Weight, is_from_bitsandbytes, swapped
from shardtrain.models.hf.files.reading import read_weight
from shardtrain.models.hf.files.translation import HEAD

_ROWS_AT_ONCE = 8192


def imported_weights(
    model: nn.Module, tensors: Mapping[str, Weight], places: Mapping[str, Weight], *, head: object
) -> WeightSource:
    """`places` has each parameter's one among all `tensors`. `head` is the one that gives the logits."""
    head_name = next((name for name, parameter in model.named_parameters() if parameter is head), None)
    if any(map(is_from_bitsandbytes, tensors.values())):
        # Whoever quantized this checkpoint has chosen the layers that must stay exact.
        for name, parameter in model.named_parameters():
            if name in places and parameter.ndim == 2 and not places[name].quantized:
                keep_unquantized(parameter)

    def read(layout: Layout) -> torch.Tensor:
        local = _read(layout, weight := places[layout.name])
        stored_twice = layout.name == head_name and weight.key != HEAD and HEAD in tensors
        if stored_twice and not torch.equal(local, _read(layout, tensors[HEAD])):
            raise Refusal(
                f"model.pretrained: its config.json ties {HEAD} to {weight.key}, but the two differ. "
                'Set "tie_word_embeddings": false there.'
            )
        return local

    return read


def _read(layout: Layout, weight: Weight) -> torch.Tensor:
    has_grown = weight.by_token and weight.shape[1:] == layout.shape[1:] and weight.shape < layout.shape
    if weight.shape != layout.shape and not has_grown:
        found, needed = (
            list(swapped(x.shape) if weight.is_transposed else x.shape) for x in (weight, layout)
        )
        raise Refusal(
            f"model.pretrained: {weight.key} has the shape {found} in {weight.file}, but its "
            f"config.json needs {needed}. Use the config that it was saved with."
        )
    local = torch.empty(layout.local_shape)
    for logical, here in layout.rectangles():
        local[here] = (_read_grown if has_grown else read_weight)(weight, logical[: len(weight.shape)])
    return local


def _read_grown(table: Weight, index: tuple[slice, ...]) -> torch.Tensor:
    """A new token starts as the mean of the others (Hewitt, 2021), which hardly changes the predictions."""
    (rows, *columns), size = index, table.shape[0]

    def read(start: int, stop: int) -> torch.Tensor:
        return read_weight(table, (slice(min(start, size), min(stop, size)), *columns))

    old = read(rows.start, rows.stop).float()
    if rows.stop <= size:
        return old
    bands = (read(start, start + _ROWS_AT_ONCE) for start in range(0, size, _ROWS_AT_ONCE))
    mean = reduce(torch.add, (band.double().sum(0) for band in bands)) / size
    return torch.cat([old, mean.float().expand(rows.stop - max(rows.start, size), *mean.shape)])
