"""The interface between a batch, a model and a loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from shardtrain.core.batch import IGNORED, TEXT_ENTRIES, Batch

Metrics = Mapping[str, Any]
"""Each is a sum over the counted targets, a pair of a sum and a count of its own, or Predictions."""


class Predictions(NamedTuple):
    """For metrics that are no mean, such as F1. Validation joins those of all ranks, and then finishes."""

    predicted: torch.Tensor
    targets: torch.Tensor
    counted: torch.Tensor
    """False for the rows that are padding."""
    finish: Callable[[torch.Tensor, torch.Tensor], Mapping[str, float]]
    """From all predictions and targets to the metrics. It travels between ranks, so it must pickle."""


def _plain_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")


class Objective:
    """Turns a batch and a model's output into a summed loss, a count and metrics.

    Training divides the summed losses of the global batch by its summed counts, so the result does not
    depend on how the batch is split. A subclass needs only `score`.
    """

    accepts_split_logits = False
    """Set it if `score` reads the logits only through `cross_entropy`. Tensor ranks each hold a part."""
    scores_each_token = False
    """Set it if nothing here depends on a token's row or on the padding. Records then come with none."""
    split_vocabulary_size: int | None = None
    """The engine sets it if each rank has only a part of the logits."""
    loss_is_cross_entropy = False
    """`score` returns the cross-entropy of `batch["targets"]` as it is, so the logits need never exist."""
    cross_entropy_kernel: Callable[..., torch.Tensor] = staticmethod(_plain_cross_entropy)
    """The engine replaces it with one that suits the layout."""

    def use_tokenizer(self, load: Callable[[], Any], vocab_size: int | None) -> None:
        """Called once if the data is text, for an objective that must know some of the tokens."""

    def example(self, size: int, seq_len: int) -> Batch:
        """A micro-batch as `prepare` takes it, with any values. The planner goes by its shapes."""
        return {name: torch.zeros(size, seq_len, dtype=torch.int64) for name in TEXT_ENTRIES}

    def prepare(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        """Changes a micro-batch on the host. Row n must draw its random numbers from `seeds[n]` alone."""
        return batch

    def count(self, batch: Batch) -> int | None:
        """The number of targets in a prepared micro-batch. None counts each sample once."""
        return int((batch["targets"] != IGNORED).sum()) if "targets" in batch else None

    def inputs(self, batch: Batch) -> tuple[tuple[Any, ...], Batch]:
        """The model's positional arguments, and the entries that it and its blocks may ask for by name."""
        named = {key: value for key, value in batch.items() if key not in ("input_ids", "targets")}
        return (batch["input_ids"],) if "input_ids" in batch else (), named

    def score(self, output: Any, batch: Batch, count: int) -> tuple[torch.Tensor, Metrics]:
        """The loss and the metrics, summed over the micro-batch's `count` targets."""
        raise NotImplementedError(f"{type(self).__name__} needs a score(output, batch, count) method.")

    def cross_entropy(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The fp32 sum over the targets that are not -100, whether or not the logits are split."""
        # The kernel may write its gradient over the logits. It leaves a view alone, as others may need it.
        return self.cross_entropy_kernel(logits.view_as(logits), targets)
