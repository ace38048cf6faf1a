"""Deals the positions of each row out to the context ranks.

A row is cut into 2 × cp chunks, and rank r takes the rth from the front and the rth from the back. Later
positions see more keys, so this gives every rank the same causal work.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import IGNORED, MicroBatch, TokenCoordinates
from shardtrain.core.batches.documents import Documents
from shardtrain.parallel.context.attention import SplitDocuments, own_chunks

_PADDING = {"targets": IGNORED, "document_ids": -1}


def own_length(length: int, num_ranks: int, multiple: int = 1) -> int:
    """How many positions each rank gets of a row. It is even, and a multiple of `multiple`."""
    unit = multiple if multiple % 2 == 0 else 2 * multiple
    return -(-length // (num_ranks * unit)) * unit


def own_part(micro: MicroBatch, axis: Axis, multiple: int = 1, *, is_recomputed: bool = False) -> MicroBatch:
    """This rank's positions of a micro-batch of text, which is first padded to a length that divides."""
    if axis.size == 1:
        return micro
    shape = micro.entries["token_positions"].shape
    width = own_length(shape[1], axis.size, multiple) // 2
    missing, chunks = 2 * axis.size * width - shape[1], own_chunks(axis.rank, axis.size)

    def own(value: Any, padding: int) -> Any:
        if not torch.is_tensor(value) or value.shape[:2] != shape:
            return value
        padded = F.pad(value, (0, 0) * (value.ndim - 2) + (0, missing), value=padding)
        return torch.cat([padded.narrow(1, chunk * width, width) for chunk in chunks], 1)

    # Each token of padding gets position 0, which makes it a document of its own.
    entries = {name: own(value, _PADDING.get(name, 0)) for name, value in micro.entries.items()}
    parts = tuple(map(Documents.of, entries["token_positions"].view(-1, width)))
    entries["documents"] = SplitDocuments(
        (), torch.zeros(0, dtype=torch.int32), axis=axis, parts=parts, is_recomputed=is_recomputed
    )
    places = micro.places and TokenCoordinates(*(own(each, -1) for each in micro.places))
    num_targets = int((entries["targets"] != IGNORED).sum()) if micro.num_targets else 0
    return replace(micro, entries=entries, num_targets=num_targets, places=places, whole=micro)


def in_whole_rows(part: torch.Tensor, axis: Axis, length: int) -> torch.Tensor:
    """Puts this rank's positions [B, W, ...] back in rows of `length`, with zeros for the other ranks'."""
    own = dict(zip(own_chunks(axis.rank, axis.size), part.chunk(2, 1), strict=True))
    zeros = part.new_zeros(()).expand_as(own[axis.rank])
    return torch.cat([own.get(chunk, zeros) for chunk in range(2 * axis.size)], 1)[:, :length]
