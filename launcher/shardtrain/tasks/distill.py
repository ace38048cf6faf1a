"""Teaches the model to predict each next token as a frozen teacher does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardtrain.core.config.settings import NotNegative, Positive, Share
from shardtrain.core.errors import Refusal
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.objective import Loss
from shardtrain.tasks.rollouts import STATISTICS, micro_batches_of

if TYPE_CHECKING:
    from shardtrain.core.batches.batch import Batch, GlobalBatch, MicroBatch
    from shardtrain.core.batches.output import Output
    from shardtrain.core.batches.soft_targets import KeptLogits
    from shardtrain.tasks.models import Models


@dataclass
class Distill(CausalLM):
    teacher: str | None = None
    """A Hugging Face name or folder, of any family with the same tokenizer."""
    beta: Share = 0.0
    """0 is KL(teacher‖student), 1 is the reverse, and between them lies the Jensen-Shannon divergence."""
    temperature: Positive = 1.0
    """Divides both models' logits."""
    ce_weight: NotNegative = 0.0
    """Adds this many times the cross-entropy of the data's own tokens."""
    on_policy: bool = False
    """Distils on the student's own completions of the data's prompts, in place of the data's answers."""

    @property
    def generates(self) -> bool:
        return self.on_policy

    def check(self) -> None:
        if not self.teacher:
            raise Refusal("objective=distill needs a teacher. Add objective.teacher=NAME_OR_FOLDER.")
        if self.on_policy and self.ce_weight:
            raise Refusal(
                "objective.ce_weight learns the data's answers, which objective.on_policy does not read. "
                "Leave one of them out."
            )

    def before_step(self, step: GlobalBatch, models: Models) -> list[MicroBatch]:
        from shardtrain.core.batches.soft_targets import KEEPS_LOGITS

        micro_batches = step.micro_batches
        if self.on_policy:
            micro_batches = micro_batches_of(models.rollouts(step, 1), step.position, models)
        teacher, batch = models.frozen(self.teacher), []
        for micro in micro_batches:
            kept = teacher.read(micro.adding(**{KEEPS_LOGITS: True}), lambda output, _: output.kept_logits())
            batch.append(micro.adding(**self._entries(kept)) if kept else micro)
        return batch

    def example(self, size: int, seq_len: int) -> Batch:
        import torch

        from shardtrain.core.batches.soft_targets import KeptLogits

        width = self.model.vocab_size or load_tokenizer(str(self.teacher)).vocab_size
        kept = KeptLogits(torch.zeros(size * seq_len, 1), width, head=lambda states: states.repeat(1, width))
        return super().example(size, seq_len) | self._entries(kept)

    def loss(self, output: Output, batch: Batch) -> Loss:
        loss, divergence, cross_entropy = output.distillation()
        return loss, {"divergence": divergence, "cross_entropy": cross_entropy, **batch.get(STATISTICS, {})}

    def _entries(self, teacher: KeptLogits) -> Batch:
        from shardtrain.core.batches.soft_targets import SOFT_TARGETS, SoftTargets

        return {SOFT_TARGETS: SoftTargets(teacher, self.beta, self.temperature, self.ce_weight)}
