"""The collectives of tensor parallelism. Each one's backward pass is its conjugate."""

from collections.abc import Sequence

import torch

from shardtrain.core.axis import Axis

SEQUENCE_DIM = 1


def keep(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return x.view_as(x)


def all_reduce(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return axis.all_reduce(x.clone(memory_format=torch.contiguous_format))


def cut(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return x.chunk(axis.size, SEQUENCE_DIM)[axis.rank].clone(memory_format=torch.contiguous_format)


def all_gather(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return torch.cat(axis.all_gather(x).unbind(), SEQUENCE_DIM)


def reduce_scatter(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return axis.reduce_scatter(torch.stack(x.chunk(axis.size, SEQUENCE_DIM)))


OPERATIONS = {function.__name__: function for function in (keep, all_reduce, cut, all_gather, reduce_scatter)}
# Joins positions for work that every rank repeats, so the gradients that come back are equal and not partial.
OPERATIONS["all_gather_repeated"] = all_gather
CONJUGATES = {
    "keep": "all_reduce",
    "all_reduce": "keep",
    "cut": "all_gather",
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "all_gather_repeated": "cut",
}


def result_shape(shape: Sequence[int], operation: str, size: int) -> list[int]:
    result = list(shape)
    if operation in ("all_gather", "all_gather_repeated"):
        result[SEQUENCE_DIM] *= size
    elif operation in ("cut", "reduce_scatter"):
        result[SEQUENCE_DIM] //= size
    return result
