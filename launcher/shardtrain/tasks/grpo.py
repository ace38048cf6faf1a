"""GRPO: samples a group of completions for each prompt, and learns from how their rewards differ."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from annotated_types import Interval

from shardtrain.core.batches.columns import IGNORED, TEMPERATURE
from shardtrain.core.config.settings import Count, NotNegative, Positive
from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Example
from shardtrain.tasks.base import BuiltInTask
from shardtrain.tasks.objective import Loss
from shardtrain.tasks.rollouts import STATISTICS, dealt, example_of, micro_batches_of, statistics_of, summed

if TYPE_CHECKING:
    from shardtrain.core.batches.batch import Batch, GlobalBatch, MicroBatch
    from shardtrain.core.batches.output import Output
    from shardtrain.tasks.models import Models, Rollout

_LEAST_SPREAD = 1e-4


@dataclass
class GRPO(BuiltInTask):
    rewards: list[str] = field(default_factory=list)
    """Each is `exact_match`, `final_number`, `module.function` or a reward model. They are summed."""
    group_size: Annotated[int, Interval(ge=2, le=2**20)] = 8
    """Completions for each prompt. `trainer.batch_size` counts the prompts."""
    beta: NotNegative = 0.0
    """How strongly the model is held to the reference. With 0, none is loaded."""
    clip: Positive = 0.2
    """A token stops learning once its probability has moved by this share since it was sampled."""
    iterations: Count = 1
    """How many steps learn from each batch of completions."""
    reference: str | None = None
    """A Hugging Face name or folder with the same tokenizer. Unset: the model as the run first had it."""

    token_columns = {**BuiltInTask.token_columns, "advantages": 0, "sampled": 0}  # noqa: RUF012 (a ClassVar)
    generates = scores_each_token = True
    rate_factors, loss_unit = (0.05, 0.2), 1.0

    @property
    def updates_per_batch(self) -> int:
        return self.iterations

    def check(self) -> None:
        if not self.rewards:
            raise Refusal(
                "objective=grpo needs a reward. Add 'objective.rewards=[final_number]', or name your own as "
                "module.function, or a reward model."
            )
        if self.reference and not self.beta:
            raise Refusal(
                "objective.reference has no effect while objective.beta is 0. Set both, or neither."
            )

    def before_step(self, step: GlobalBatch, models: Models) -> list[MicroBatch]:
        if not step.is_training:
            return self._to_validate(step, models)
        if self.carried is None or self.carried["position"] != step.position:
            self.carried = self._sampled(step, models)
        batch = self._dealt(self.carried, models)
        if self.beta:
            reference = models.frozen(self.reference)
            batch = [micro.adding(reference=reference.log_probs(micro)) for micro in batch]
        return batch

    def example(self, size: int, seq_len: int) -> Batch:
        batch = super().example(size, seq_len)
        return batch | dict.fromkeys(("advantages", "reference"), batch["targets"].float())

    def loss(self, output: Output, batch: Batch) -> Loss:
        metrics, counts = dict(batch.get(STATISTICS, {})), batch["targets"] != IGNORED
        if "mean_reward" in batch:
            return -batch["mean_reward"] * output.num_targets, metrics
        log_probs, advantages = output.log_probs(), batch["advantages"]
        ratios = (log_probs - batch.get("sampled", log_probs.detach())).exp()
        plain, clipped = ratios * advantages, ratios.clamp(1 - self.clip, 1 + self.clip) * advantages
        costs = -plain.minimum(clipped)
        if self.iterations > 1:
            metrics["clipped"] = ((clipped < plain) & counts).sum()
        if self.beta:
            gaps = batch["reference"] - log_probs
            divergences = (gaps.expm1() - gaps).where(counts, 0)
            costs, metrics["kl"] = costs + self.beta * divergences, divergences.sum()
        return costs.where(counts, 0).sum(), metrics

    def _sampled(self, step: GlobalBatch, models: Models) -> dict[str, Any]:
        """All that the steps on this batch need, for the whole of it, so that any layout can go on."""
        rollouts = models.rollouts(step, self.group_size)
        groups = [rollouts[at : at + self.group_size] for at in range(0, len(rollouts), self.group_size)]
        advantages = list(map(_advantages, groups))
        rewards = [each.reward for each in rollouts if each.reward is not None]
        sampled = {
            "position": step.position,
            "tokens": [(each.prompt_ids, each.completion_ids) for each in rollouts],
            "advantages": [each for group in advantages for each in group],
            STATISTICS: statistics_of(rollouts)
            | {
                "reward_std": summed([stdev(rewards)] if len(rewards) > 1 else []),
                "no_signal": summed([not any(group) for group in advantages]),
            },
        }
        if self.iterations == 1:
            return sampled
        own = []
        for micro in self._dealt(sampled, models):
            assert micro.places is not None
            counts = micro.entries["targets"] != IGNORED
            owners, log_probs = micro.places.samples[counts], models.policy.log_probs(micro)[counts]
            own += [(int(number), log_probs[owners == number].tolist()) for number in owners.unique()]
        return sampled | {"log_probs": [values for _, values in sorted(models.gathered(own))]}

    def _dealt(self, sampled: dict[str, Any], models: Models) -> list[MicroBatch]:
        examples: list[Example] = []
        for number, (prompt, completion) in enumerate(sampled["tokens"]):
            example = example_of(prompt, completion)
            example["advantages"] = np.full(len(example["input_ids"]), sampled["advantages"][number], "f4")
            if "log_probs" in sampled:
                example["sampled"] = np.array([0] * len(prompt) + sampled["log_probs"][number], "f4")
            examples.append(example)
        batch = dealt(examples, sampled["position"] * self.group_size, sampled[STATISTICS], models)
        return [micro.adding(**{TEMPERATURE: models.generation.training_temperature}) for micro in batch]

    def _to_validate(self, step: GlobalBatch, models: Models) -> list[MicroBatch]:
        """One completion for each prompt. GRPO's loss shows no progress, so this one is minus the reward."""
        import torch

        rollouts = models.rollouts(step, 1)
        mean = torch.tensor(fmean([each.reward for each in rollouts if each.reward is not None] or [0]))
        batch = micro_batches_of(rollouts, 0, models)
        return [replace(micro, num_targets=micro.num_records).adding(mean_reward=mean) for micro in batch]


def _advantages(group: list[Rollout]) -> list[float]:
    """A completion to which no reward applies is left out of its group, and teaches nothing."""
    rewards = [each.reward for each in group if each.reward is not None]
    if len(set(rewards)) < 2:
        return [0.0] * len(group)
    mean, spread = fmean(rewards), stdev(rewards) + _LEAST_SPREAD
    return [0.0 if each.reward is None else (each.reward - mean) / spread for each in group]
