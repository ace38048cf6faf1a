"""The built-in objectives."""

from collections.abc import Sequence
from typing import Any

import torch

from shardtrain.core.batch import IGNORED, Batch, describe
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.objectives.base import Metrics, Objective


class CausalLM(Objective):
    """Predicts each next token."""

    accepts_split_logits = scores_each_token = True

    @property
    def loss_is_cross_entropy(self) -> bool:  # type: ignore[override]
        return type(self).score is CausalLM.score

    def prepare(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        if not {"input_ids", "targets"} <= batch.keys():
            raise Refusal(
                f"objective=causal_lm needs samples with input_ids and targets, and these have "
                f"{', '.join(batch)}. Return both from the dataset, or choose another objective."
            )
        targets = batch["targets"]
        if len(wrong := targets[(targets < 0) & (targets.long() != IGNORED)]):
            raise ShardtrainError(f"A target is {wrong[0]}. Mark those that do not count with {IGNORED}.")
        # Found on the host, because reading it from a GPU would stall the step.
        return batch | {"largest_target": int(targets.max())}

    def score(self, output: Any, batch: Batch, count: int) -> tuple[torch.Tensor, Metrics]:
        logits, targets = getattr(output, "logits", output), batch["targets"]
        if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != targets.shape:
            raise ShardtrainError(
                f"For input_ids of shape {list(targets.shape)} the model gave {describe(logits)}. "
                "It must return logits of shape [batch, position, token], or an object with .logits."
            )
        num_logits = self.split_vocabulary_size or logits.size(-1)
        if (largest := batch["largest_target"]) >= num_logits:
            raise ShardtrainError(
                f"The data has token {largest}, but the model gives only {num_logits} logits. "
                "Make the model's vocabulary larger, or choose a smaller tokenizer."
            )
        return self.cross_entropy_kernel(logits, targets), _returned_metrics(output, count)


class ModelLoss(Objective):
    """The model takes the whole batch, and returns its own mean loss."""

    def count(self, batch: Batch) -> int | None:
        return int(batch["num_targets"].long().sum()) if "num_targets" in batch else None

    def inputs(self, batch: Batch) -> tuple[tuple[Any, ...], Batch]:
        return (), batch

    def score(self, output: Any, batch: Batch, count: int) -> tuple[torch.Tensor, Metrics]:
        loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", output)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ShardtrainError(
                "With data=custom the model must return its mean loss, or have it in .loss, "
                f"not {describe(loss)}."
            )
        return loss.float().reshape(()) * count, _returned_metrics(output, count)


def _returned_metrics(output: Any, count: int) -> Metrics:
    """The single numbers that a model returns beside its loss or logits. Each is a mean over the targets."""
    if not isinstance(output, dict):
        output = output._asdict() if hasattr(output, "_asdict") else getattr(output, "__dict__", {})
    return {
        str(name): 1.0 * count * (value.detach().double() if torch.is_tensor(value) else value)
        for name, value in output.items()
        if name != "loss" and (isinstance(value, int | float) or getattr(value, "ndim", None) == 0)
    }
