"""Fills tensors of any layout from a checkpoint."""

import difflib
from collections.abc import Mapping, Sequence

import torch

from shardtrain.checkpoint.snapshot import blocks_of
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.core.layout import Layout


def load(checkpoint: Checkpoint, tensors: Mapping[str, torch.Tensor]) -> None:
    """Overwrites each tensor with its part of the one saved under its key. It needs no other rank.

    Keys and shapes are checked before anything is written, and each chunk as it is read.
    """
    for key, tensor in tensors.items():
        _check_fit(checkpoint, key, Layout.of(tensor).shape)
    with activity(f"Loading {checkpoint.path.name}", sum(t.nbytes for t in tensors.values())) as advance:
        for key, tensor in tensors.items():
            _fill(checkpoint, key, tensor)
            advance(tensor.nbytes)


def _check_fit(checkpoint: Checkpoint, key: str, shape: tuple[int, ...]) -> None:
    fix = "Use the model and the settings that it was saved with."
    if key not in checkpoint.entries:
        nearest = difflib.get_close_matches(key, checkpoint.entries, n=1)
        hint = f" (the nearest is {nearest[0]!r})" if nearest else ""
        raise Refusal(f"The checkpoint {checkpoint.path} holds no {key}{hint}. {fix}")
    if (saved := checkpoint.entries[key].shape) != shape:
        raise Refusal(
            f"{key} has the shape {list(saved)} in the checkpoint {checkpoint.path}, "
            f"but {list(shape)} here. {fix}"
        )


def _fill(checkpoint: Checkpoint, key: str, tensor: torch.Tensor) -> None:
    """Reads only the chunks that overlap the tensor's blocks, each once."""
    dtype = getattr(torch, checkpoint.entries[key].dtype)
    blocks = [(_ranges(start, block.shape), block) for start, block in blocks_of(tensor)]
    for chunk in checkpoint.manifest.chunks[key]:
        stored, source = _ranges(chunk.start, chunk.shape), None
        for held, block in blocks:
            if (target := block[_part(held, stored)]).numel():
                if source is None:
                    source = torch.frombuffer(checkpoint.read(key, chunk), dtype=dtype).view(chunk.shape)
                target.copy_(source[_part(stored, held)])


def _ranges(start: Sequence[int], shape: Sequence[int]) -> list[range]:
    return [range(first, first + length) for first, length in zip(start, shape, strict=True)]


def _part(box: list[range], other: list[range]) -> tuple[slice, ...]:
    """Where `other` overlaps a box, counted from that box's corner."""
    sides = zip(box, other, strict=True)
    return tuple(slice(max(b.start - a.start, 0), max(b.stop - a.start, 0)) for a, b in sides)
