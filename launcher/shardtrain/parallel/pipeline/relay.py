"""A forward pass alone through the stages. Unlike a schedule, it takes any shape."""

from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

from shardtrain.core.axis import Axis

Activations = tuple[torch.Tensor, ...]
"""What passes between two stages. The first stage receives none."""

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_MAX_DIMS = 14


@torch.no_grad()
def relay(
    forward: Callable[[int, Activations], Activations],
    stages: Iterable[int],
    num_stages: int,
    axis: Axis,
    device: torch.device,
) -> None:
    """Runs this rank's `stages` in turn."""
    for stage in stages:
        outputs = forward(stage, _receive(axis, device) if stage else ())
        if stage < num_stages - 1:
            _send(outputs, axis)


def _send(tensors: Activations, axis: Axis) -> None:
    for number, tensor in enumerate(tensors, 1):
        header = [number < len(tensors), _DTYPES.index(tensor.dtype), tensor.ndim, *tensor.shape]
        header += [0] * (_MAX_DIMS - tensor.ndim)
        for message in torch.tensor(header, device=tensor.device), tensor.contiguous():
            dist.send(message, group=axis.group, group_dst=(axis.rank + 1) % axis.size)


def _receive(axis: Axis, device: torch.device) -> Activations:
    def fill(message: torch.Tensor) -> torch.Tensor:
        dist.recv(message, group=axis.group, group_src=(axis.rank - 1) % axis.size)
        return message

    header = fill(torch.empty(3 + _MAX_DIMS, dtype=torch.int64, device=device))
    has_more, dtype, ndim, *shape = header.tolist()
    tensor = fill(torch.empty(shape[:ndim], dtype=_DTYPES[dtype], device=device))
    return (tensor, *_receive(axis, device)) if has_more else (tensor,)
