"""The model takes the whole batch, and returns its own mean loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardtrain.core.errors import ShardtrainError
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.objective import Loss, returned_metrics

if TYPE_CHECKING:
    from collections.abc import Sequence

    from shardtrain.core.batches.batch import Batch
    from shardtrain.core.batches.output import Output


@dataclass
class ModelLoss(CausalLM):
    head = None
    scores_each_token = False

    def prepare(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        return batch

    def count(self, batch: Batch) -> int | None:
        return int(batch["num_targets"].long().sum()) if "num_targets" in batch else None

    def inputs(self, batch: Batch) -> tuple[tuple[Any, ...], Batch]:
        return (), batch

    def loss(self, output: Output, batch: Batch) -> Loss:
        import torch

        from shardtrain.core.batches.batch import describe

        raw = output.raw
        loss = raw.get("loss") if isinstance(raw, dict) else getattr(raw, "loss", raw)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ShardtrainError(
                "With data=custom the model must return its mean loss, or have it in .loss, "
                f"not {describe(loss)}."
            )
        return loss.float().reshape(()) * output.num_targets, returned_metrics(output)
