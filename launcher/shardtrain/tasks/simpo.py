"""SimPO: prefers the answer whose tokens are likelier on average, by a margin. It needs no reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardtrain.core.config.settings import NotNegative, Positive
from shardtrain.tasks.objective import Loss
from shardtrain.tasks.preference import PairTask, answer_sums, pairs, reward_metrics

if TYPE_CHECKING:
    from shardtrain.core.batches.batch import Batch
    from shardtrain.core.batches.output import Output


@dataclass
class SimPO(PairTask):
    beta: Positive = 2.0
    """Turns an answer's mean log-probability into its reward."""
    gamma: NotNegative = 0.5
    """The margin that the chosen answer's reward should have."""

    def loss(self, output: Output, batch: Batch) -> Loss:
        from torch.nn.functional import logsigmoid

        rewards = self.beta * answer_sums(output.log_probs(), batch) / batch["answer_lengths"]
        chosen, rejected = pairs(rewards)
        return -logsigmoid(chosen - rejected - self.gamma).sum(), reward_metrics(rewards)
