"""Fills tensors of any layout from a checkpoint."""

import difflib
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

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
    (shape, dtype_name), chunks = checkpoint.entries[key], checkpoint.manifest.chunks[key]
    dtype = getattr(torch, dtype_name)
    saved = TensorStorageMetadata(
        TensorProperties(dtype),
        torch.Size(shape or (1,)),
        [ChunkStorageMetadata(torch.Size(chunk.start), torch.Size(chunk.shape)) for chunk in chunks],
    )
    blocks = dict(blocks_of(tensor))
    wanted = [ChunkStorageMetadata(start, block.shape) for start, block in blocks.items()]
    reads = defaultdict(list)
    for item in create_read_items_for_chunk_list(key, saved, wanted):
        reads[item.storage_index.offset].append(item)
    for chunk in chunks:
        if items := reads.get(torch.Size(chunk.start)):
            source = torch.frombuffer(checkpoint.read(key, chunk), dtype=dtype).view(chunk.shape)
            for item in items:
                assert item.dest_index.offset is not None
                target = blocks[item.dest_index.offset][_box(item.dest_offsets, item.lengths)]
                target.copy_(source[_box(item.storage_offsets, item.lengths)])


def _box(start: torch.Size, lengths: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(first, first + length) for first, length in zip(start, lengths, strict=True))
