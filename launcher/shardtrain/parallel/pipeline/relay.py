"""A forward pass alone through the stages. Unlike a schedule, it takes any shape."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardtrain.core.axis import Axis

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_MAX_DIMS = 14


class Boundary(NamedTuple):
    """What passes between two stages."""

    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Boundary":
        return cls(tensor.shape, tensor.dtype)

    def example(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta", requires_grad=True)


@torch.no_grad()
def relay(
    forward: Callable[[int, torch.Tensor | None], torch.Tensor],
    stages: Iterable[int],
    num_stages: int,
    axis: Axis,
    device: torch.device,
) -> torch.Tensor | None:
    """Runs this rank's `stages` in turn. The last stage's rank gets the output."""
    for stage in stages:
        output = forward(stage, _receive(axis, device) if stage else None)
        if stage == num_stages - 1:
            return output
        _send(output, axis)
    return None


def _send(tensor: torch.Tensor, axis: Axis) -> None:
    header = [_DTYPES.index(tensor.dtype), tensor.ndim, *tensor.shape] + [0] * (_MAX_DIMS - tensor.ndim)
    for message in torch.tensor(header, device=tensor.device), tensor.contiguous():
        dist.send(message, group=axis.group, group_dst=(axis.rank + 1) % axis.size)


def _receive(axis: Axis, device: torch.device) -> torch.Tensor:
    def fill(message: torch.Tensor) -> torch.Tensor:
        dist.recv(message, group=axis.group, group_src=(axis.rank - 1) % axis.size)
        return message

    dtype, ndim, *shape = fill(torch.empty(2 + _MAX_DIMS, dtype=torch.int64, device=device)).tolist()
    return fill(torch.empty(shape[:ndim], dtype=_DTYPES[dtype], device=device))
