"""The collectives of tensor parallelism. Each one's backward pass is its conjugate."""

from collections.abc import Sequence

import torch

from shardtrain.core.axis import Axis

SEQUENCE_DIM = 1


def keep(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return x.view_as(x)


def add_up(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return axis.all_reduce(x.clone(memory_format=torch.contiguous_format))


def cut(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return x.chunk(axis.size, SEQUENCE_DIM)[axis.rank].clone(memory_format=torch.contiguous_format)


def join(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return torch.cat(axis.all_gather(x).unbind(), SEQUENCE_DIM)


def add_up_and_cut(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return axis.reduce_scatter(torch.stack(x.chunk(axis.size, SEQUENCE_DIM)))


OPERATIONS = {function.__name__: function for function in (keep, add_up, cut, join, add_up_and_cut)}
# Joins positions for work that every rank repeats, so the gradients that come back are equal and not partial.
OPERATIONS["join_repeated"] = join
CONJUGATES = {
    "keep": "add_up",
    "add_up": "keep",
    "cut": "join",
    "join": "add_up_and_cut",
    "add_up_and_cut": "join",
    "join_repeated": "cut",
}


def result_shape(shape: Sequence[int], operation: str, size: int) -> list[int]:
    result = list(shape)
    if operation in ("join", "join_repeated"):
        result[SEQUENCE_DIM] *= size
    elif operation in ("cut", "add_up_and_cut"):
        result[SEQUENCE_DIM] //= size
    return result
