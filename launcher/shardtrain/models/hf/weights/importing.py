"""Reads a rank's rectangles of a pretrained model from safetensors, and nothing more."""

from collections.abc import Mapping

import torch
from safetensors import safe_open
from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.models.hf.files.hub import StoredTensor
from shardtrain.models.hf.files.translation import HEAD, Stored


def imported_weights(
    model: nn.Module, tensors: Mapping[str, StoredTensor], places: Mapping[str, Stored], *, head: object
) -> WeightSource:
    """`places` says where each parameter is among `tensors`. `head` is the one that gives the logits."""
    head_name = next((name for name, parameter in model.named_parameters() if parameter is head), None)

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


def _read(layout: Layout, place: Stored, tensor: StoredTensor) -> torch.Tensor:
    order = slice(None, None, -1 if place.transposed else 1)
    if tensor.shape != layout.shape[order]:
        raise Refusal(
            f"model.pretrained: {place.name} has the shape {list(tensor.shape)} in {tensor.file}, but its "
            f"config.json needs {list(layout.shape[order])}. Use the config that it was saved with."
        )
    local = torch.empty(layout.local_shape)
    # Opened for each parameter, so that the pages that were read do not stay in this rank's memory.
    with safe_open(tensor.file, "pt") as file:
        stored = file.get_slice(place.name)
        for rectangle in layout.rectangles():
            block = stored[rectangle.logical[order]] if tensor.shape else file.get_tensor(place.name)
            local[rectangle.local] = block.T if place.transposed else block
    return local
