"""Statistics of gradients for a user's own loop. They see this process's tensors only."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from shardtrain.ops.passes import measure

OneOrMany = torch.Tensor | Iterable[torch.Tensor]


class GradStats(NamedTuple):
    norm: float
    zeros: int
    nonfinite: int


def grad_stats(tensors: OneOrMany, norm_type: float = 2.0) -> GradStats:
    """The norm of `tensors` taken as one vector, and how many elements are zero and non-finite.

    Pass the gradients, not the parameters. `None`, as for a parameter with no gradient, is skipped.
    """
    norm, zeros, nonfinite = measure(listed(tensors), norm_type).tolist()
    return GradStats(norm, int(zeros), int(nonfinite))


def count_zeros(tensors: OneOrMany) -> int:
    """How many elements are 0 or −0. A subnormal is not zero."""
    return grad_stats(tensors).zeros


def listed(tensors: OneOrMany) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else [t for t in tensors if t is not None]
