"""A loss that the model's layers add to, beside the objective's."""

from contextlib import AbstractContextManager
from typing import Protocol

import torch

from shardtrain.core.batches.batch import MicroBatch


class ExtraTerm(Protocol):
    """Its mean over the global batch's records is trained at `weight`, and reported apart from the loss.

    Its totals so far are one tensor [B, T, ...], which passes through a pipeline beside the activations.
    """

    name: str
    weight: float

    def empty(self, micro: MicroBatch, device: torch.device) -> torch.Tensor:
        """The totals before the first layer."""

    def adding_to(self, totals: torch.Tensor) -> AbstractContextManager[list[torch.Tensor]]:
        """Wraps a stage's forward pass. The list's one item is `totals` with the layers so far added."""

    def summed(self, totals: torch.Tensor, micro: MicroBatch) -> torch.Tensor:
        """The sum over the records. Each context rank gets the share of its own tokens."""
