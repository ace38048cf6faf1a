"""ORPO: fine-tunes on the chosen answer, and raises its odds over the rejected one's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardtrain.core.config.settings import Positive
from shardtrain.tasks.objective import Loss
from shardtrain.tasks.preference import PairTask, answer_sums, pairs, reward_metrics

if TYPE_CHECKING:
    from shardtrain.core.batches.batch import Batch
    from shardtrain.core.batches.output import Output


@dataclass
class ORPO(PairTask):
    beta: Positive = 0.1
    """The weight of the odds ratio, beside the chosen answer's cross-entropy."""

    rate_factors = 0.1, 0.25

    def loss(self, output: Output, batch: Batch) -> Loss:
        from torch.nn.functional import logsigmoid

        means = answer_sums(output.log_probs(), batch) / batch["answer_lengths"]
        # An answer that is certain to within rounding would have infinite odds.
        chosen, rejected = pairs(means - (-means.clamp(max=-1e-9).expm1()).log())
        losses = -pairs(means)[0] - self.beta * logsigmoid(chosen - rejected)
        return losses.sum(), reward_metrics(self.beta * means)
