"""What ZeRO and the optimizer share."""

from dataclasses import dataclass

import torch

from shardtrain.core.layout import Layout


@dataclass(frozen=True, eq=False)
class Shard:
    """The rows of one trainable parameter that this rank updates, as contiguous views into flat buckets.

    All three have `layout.local_shape`, which may be empty, and lie on one device.
    """

    layout: Layout
    master: torch.Tensor
    """The fp32 weights, with `layout` attached. This is the parameter that the inner optimizer sees."""
    grad: torch.Tensor
    """The fp32 gradient, still multiplied by the loss scale."""
    weights: torch.Tensor | None
    """Where an update writes the 16-bit copy. None in fp32, where the master is the working copy."""
