"""A task that measures each answer's log-probability against that of a reference model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardtrain.core.config.settings import Positive
from shardtrain.tasks.preference import AnswerTask, answer_sums

if TYPE_CHECKING:
    from torch import Tensor

    from shardtrain.core.batches.batch import Batch, MicroBatch
    from shardtrain.tasks.models import Model, Models


@dataclass
class AnchoredTask(AnswerTask):
    beta: Positive = 0.1
    """How strongly the model is held to the reference."""
    reference: str | None = None
    """A Hugging Face name or folder with the same tokenizer. Unset: the model as the run first had it."""

    def to_score(self, batch: list[MicroBatch], models: Models) -> list[MicroBatch]:
        """All the micro-batches that the reference must score for a step."""
        return batch

    def scores(self, model: Model, micro: MicroBatch) -> Tensor:
        """Each answer's log-probability, on the host."""
        return answer_sums(model.log_probs(micro), micro.entries)

    def with_reference(self, batch: list[MicroBatch], models: Models) -> list[MicroBatch]:
        scores = models.reference_scores(self, batch)
        return [micro.adding(reference=own) for micro, own in zip(batch, scores, strict=True)]

    def example(self, size: int, seq_len: int) -> Batch:
        batch = super().example(size, seq_len)
        return batch | {"reference": batch["answer_lengths"].double()}
