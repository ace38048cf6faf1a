"""Lets micro-batches of any length through a pipeline, whose messages all have the shapes of the longest."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from shardtrain.core.errors import ShardtrainError
from shardtrain.parallel.pipeline.relay import Activations


@dataclass(frozen=True)
class Link:
    """The tensors between two stages. Examples at two lengths show which of their dims follow the length."""

    longest: int
    at_longest: Activations
    shortest: int
    at_shortest: Activations

    def padded(self, tensors: Activations, length: int) -> Activations:
        """What a stage sends."""
        if (shapes := [list(x.shape) for x in tensors]) != self._shapes(length):
            raise ShardtrainError(
                f"For {length} positions a pipeline stage gave tensors of shapes {shapes}, which do not grow "
                "evenly with the number of positions. Set data.pad=true, or use parallel.pp=1."
            )
        return tuple(
            x if x.shape == full.shape else F.pad(x, _after_each_dim(x.shape, full.shape))
            for x, full in zip(tensors, self.at_longest, strict=True)
        )

    def trimmed(self, tensors: Activations, length: int) -> Activations:
        """What a stage computes on."""
        pairs = zip(tensors, self._shapes(length), strict=True)
        return tuple(x[tuple(map(slice, shape))].contiguous() for x, shape in pairs)

    def _shapes(self, length: int) -> list[list[int]]:
        span = max(self.longest - self.shortest, 1)
        return [
            [
                a + (b - a) * (length - self.shortest) // span
                for a, b in zip(short.shape, full.shape, strict=True)
            ]
            for short, full in zip(self.at_shortest, self.at_longest, strict=True)
        ]


def _after_each_dim(shape: torch.Size, full: torch.Size) -> list[int]:
    """`F.pad` takes the last dim first."""
    return [n for size, most in zip(shape[::-1], full[::-1], strict=True) for n in (0, most - size)]
