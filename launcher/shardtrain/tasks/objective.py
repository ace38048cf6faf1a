"""The interface between a batch, a model and a loss. It imports torch only when a method needs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from shardtrain.core.batches.columns import IGNORED

if TYPE_CHECKING:
    from torch import Tensor

    from shardtrain.core.batches.batch import Batch, GlobalBatch, MicroBatch
    from shardtrain.core.batches.output import Output
    from shardtrain.tasks.models import Models

Metrics = Mapping[str, Any]
"""Each is a sum over the counted targets, a pair of a sum and a count of its own, or Predictions."""
Loss = tuple["Tensor", Metrics]
"""A micro-batch's summed loss, with its metrics."""


class Predictions(NamedTuple):
    """For metrics that are no mean, such as F1. Validation joins those of all ranks, and then finishes."""

    predicted: Tensor
    targets: Tensor
    finish: Callable[[Tensor, Tensor], Mapping[str, float]]
    """From all predictions and targets to the metrics. It travels between ranks, so it must pickle."""


class Objective:
    """Turns a batch and a model's output into a summed loss, a count and metrics.

    Training divides the summed losses of the global batch by its summed counts, so the result does not
    depend on how the batch is split. A subclass needs only `loss`, or else `score`.
    """

    head: ClassVar[str | None] = None
    """The head that the model needs. The built-in task of that name then reads the data."""
    accepts_split_logits = False
    """Set it if `score` reads the logits only through `cross_entropy`. Tensor ranks each hold a part."""
    scores_each_token = False
    """Set it if nothing here depends on a token's row or on the padding. Records then come with none."""
    casts_floats = True
    """Whether the batch's float tensors get the model's precision."""
    loss_unit = 0.0
    """For a loss whose terms cancel, their size. `verify` measures a smaller loss's error against it."""
    carried: Any = None
    """What `before_step` keeps for the later updates on a batch. Checkpoints between them hold it as JSON."""
    _cross_entropy: Any = None

    @property
    def updates_per_batch(self) -> int:
        return 1

    @property
    def uses_score(self) -> bool:
        """Whether it gets the model's output as this rank has it, which not every layout suits."""
        return type(self).loss is Objective.loss

    @property
    def works_before_step(self) -> bool:
        return type(self).before_step is not Objective.before_step

    def before_step(self, step: GlobalBatch, models: Models) -> list[MicroBatch]:
        """The micro-batches to train or validate on: the step's with more entries, or new ones.

        Every rank calls it, once for each update, and must return as many as the others.
        """
        return step.micro_batches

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

    def summed_loss(self, output: Output, batch: Batch) -> Loss:
        """What a step calls. A task overrides this if it needs the name `loss` for a setting."""
        return self.loss(output, batch)

    def loss(self, output: Output, batch: Batch) -> Loss:
        """The loss and the metrics, summed over the micro-batch's `output.num_targets`."""
        local = output.local()
        self._cross_entropy = local.cross_entropy
        return self.score(local.raw, local.batch, local.num_targets)

    def score(self, output: Any, batch: Batch, count: int) -> Loss:
        """As `loss`, from what the model returned."""
        raise NotImplementedError(f"{type(self).__name__} needs a loss(output, batch) method.")

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The fp32 sum over the targets that are not -100, whether or not the logits are split."""
        from shardtrain.core.batches.output import plain_cross_entropy

        summed: Tensor = (self._cross_entropy or plain_cross_entropy)(logits, targets)
        return summed


def returned_metrics(output: Output) -> Metrics:
    """The single numbers that a model returns beside its loss or logits. Each is a mean over the targets."""
    import torch

    raw = output.raw
    if not isinstance(raw, dict):
        raw = raw._asdict() if hasattr(raw, "_asdict") else getattr(raw, "__dict__", {})
    return {
        str(name): 1.0 * output.num_targets * (value.detach().double() if torch.is_tensor(value) else value)
        for name, value in raw.items()
        if name != "loss" and (isinstance(value, int | float) or getattr(value, "ndim", None) == 0)
    }
