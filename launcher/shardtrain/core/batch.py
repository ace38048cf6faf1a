"""What the data layer hands to a training step."""

from dataclasses import dataclass
from typing import Any

import torch

IGNORED = -100
"""A target that does not count in the loss."""


@dataclass(frozen=True)
class MicroBatch:
    """Host tensors for one forward pass.

    For text, `inputs` is {"input_ids": [B, T]} and `targets` is [B, T], both int64. For a user's
    dataset, `inputs` is the collated batch, `targets` is None and the model returns its mean loss.
    """

    inputs: dict[str, Any]
    targets: torch.Tensor | None
    num_targets: int
    """This micro-batch's weight in the global mean. It is 0 for one that only keeps ranks in step."""
    first_sample: int
    """The position of its first sample in the run's stream. It seeds dropout."""
