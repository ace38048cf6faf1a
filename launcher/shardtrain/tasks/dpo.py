"""Direct preference optimization: raises the chosen answer over the rejected one, against a reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from shardtrain.core.config.settings import BelowOne, NotNegative
from shardtrain.core.errors import Refusal
from shardtrain.tasks.objective import Loss
from shardtrain.tasks.preference import AnchoredTask, PairTask, answer_sums, pairs, reward_metrics

if TYPE_CHECKING:
    from shardtrain.core.batches.batch import Batch, GlobalBatch, MicroBatch
    from shardtrain.core.batches.output import Output
    from shardtrain.tasks.models import Models


@dataclass
class DPO(AnchoredTask, PairTask):
    loss: Literal["sigmoid", "ipo", "hinge", "robust"] = "sigmoid"  # type: ignore[assignment]
    """What a pair costs."""
    label_smoothing: BelowOne = 0.0
    """For `loss=robust`, the share of pairs whose labels are the wrong way round."""
    sft_weight: NotNegative = 0.0
    """Adds this many times the mean cross-entropy of the chosen answers' tokens."""

    def check(self) -> None:
        if self.label_smoothing and self.loss != "robust":
            raise Refusal("objective.label_smoothing needs objective.loss=robust. Add that, or remove it.")
        if self.label_smoothing >= 0.5:
            raise Refusal("objective.label_smoothing must be below 0.5, where the labels would say nothing.")

    def before_step(self, step: GlobalBatch, models: Models) -> list[MicroBatch]:
        import torch

        batch = self.with_reference(step.micro_batches, models)
        if not self.sft_weight:
            return batch
        own = sum(int(pairs(m.entries["answer_lengths"])[0].sum()) for m in batch if m.num_targets)
        mean_length = models.total(torch.tensor(own)) / step.num_targets
        return [micro.adding(chosen_length=mean_length) for micro in batch]

    def example(self, size: int, seq_len: int) -> Batch:
        batch = super().example(size, seq_len)
        return batch | {"chosen_length": batch["answer_lengths"][0]}

    def summed_loss(self, output: Output, batch: Batch) -> Loss:
        from torch.nn.functional import logsigmoid

        log_probs = answer_sums(output.log_probs(), batch)
        ratios = log_probs - batch["reference"]
        chosen, rejected = pairs(ratios / batch["answer_lengths"] if self.loss == "ipo" else ratios)
        margins, flipped = self.beta * (chosen - rejected), self.label_smoothing
        if self.loss == "ipo":
            losses = (chosen - rejected - 1 / (2 * self.beta)).square()
        elif self.loss == "hinge":
            losses = (1 - margins).relu()
        else:
            losses = flipped * logsigmoid(-margins) - (1 - flipped) * logsigmoid(margins)
            losses = losses / (1 - 2 * flipped)
        if self.sft_weight:
            # The mean over the pairs then makes it a mean over the tokens.
            losses = losses - self.sft_weight * pairs(log_probs)[0] / batch["chosen_length"]
        return losses.sum(), reward_metrics(self.beta * ratios)
