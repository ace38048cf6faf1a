"""The built-in objectives."""

from collections.abc import Sequence
from typing import Any

import torch

from shardtrain.core.batch import Batch, describe
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.output import Output
from shardtrain.objectives.base import Metrics, Objective


class CausalLM(Objective):
    """Predicts each next token."""

    scores_each_token = True

    def prepare(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        if not {"input_ids", "targets"} <= batch.keys():
            raise Refusal(
                f"objective=causal_lm needs samples with input_ids and targets, and these have "
                f"{', '.join(batch)}. Return both from the dataset, or choose another objective."
            )
        return batch

    def loss(self, output: Output, batch: Batch) -> tuple[torch.Tensor, Metrics]:
        return output.cross_entropy(), _returned_metrics(output.raw, output.num_targets)


class ModelLoss(Objective):
    """The model takes the whole batch, and returns its own mean loss."""

    def count(self, batch: Batch) -> int | None:
        return int(batch["num_targets"].long().sum()) if "num_targets" in batch else None

    def inputs(self, batch: Batch) -> tuple[tuple[Any, ...], Batch]:
        return (), batch

    def loss(self, output: Output, batch: Batch) -> tuple[torch.Tensor, Metrics]:
        raw, count = output.raw, output.num_targets
        loss = raw.get("loss") if isinstance(raw, dict) else getattr(raw, "loss", raw)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ShardtrainError(
                "With data=custom the model must return its mean loss, or have it in .loss, "
                f"not {describe(loss)}."
            )
        return loss.float().reshape(()) * count, _returned_metrics(raw, count)


def _returned_metrics(output: Any, count: int) -> Metrics:
    """The single numbers that a model returns beside its loss or logits. Each is a mean over the targets."""
    if not isinstance(output, dict):
        output = output._asdict() if hasattr(output, "_asdict") else getattr(output, "__dict__", {})
    return {
        str(name): 1.0 * count * (value.detach().double() if torch.is_tensor(value) else value)
        for name, value in output.items()
        if name != "loss" and (isinstance(value, int | float) or getattr(value, "ndim", None) == 0)
    }
