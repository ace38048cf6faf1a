"""What the tasks that judge whole answers share: reading them, and summing over each one's tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.config.settings import Positive
from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Example, Form, joined
from shardtrain.data.read.conversations import Conversation
from shardtrain.data.read.fields import Record
from shardtrain.data.read.pairs import different_prompts, equal_answers, read_pair
from shardtrain.data.read.prompts import Answer
from shardtrain.data.text.answers import encode_answer
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.base import PROMPT_KEYS, BuiltInTask
from shardtrain.tasks.objective import Metrics

if TYPE_CHECKING:
    from torch import Tensor

    from shardtrain.core.batches.batch import Batch, MicroBatch
    from shardtrain.tasks.models import Model, Models


@dataclass
class AnswerTask(BuiltInTask):
    """Each record counts once. Its batches have `answer_lengths` and `sequence_keys`, by sequence."""

    data_keys: ClassVar[tuple[str, ...]] = PROMPT_KEYS
    scores_each_token, counts_tokens = True, False
    rate_factors = 0.02, 0.1

    def answers(self, record: Record) -> list[Answer]:
        """Empty if the whole record is."""
        raise NotImplementedError

    def form(self, first: Record | None) -> Form:
        answers = [] if first is None else self.answers(first)
        is_chat = isinstance(answers[0], Conversation) if answers else self.data.chat
        return "conversations" if is_chat else "records"

    def sequence_of(self, answer: Answer, record: Record, tokenizer: Tokenizer) -> Example:
        sequence, *others = encode_answer(tokenizer, answer, record, self.data)
        if others:
            raise Refusal(
                f"{record.where}: an answer has several turns, and the chat template rewrites the earlier "
                "ones. Make those part of the prompt, or set data.chat_template to one that keeps them."
            )
        return sequence

    def collate(self, examples: Sequence[Example]) -> dict[str, NDArray[Any]]:
        sequences = [sequence for example in examples for sequence in self.split(example)]
        return super().collate(examples) | {
            "answer_lengths": np.array([sequence["loss_mask"].sum() for sequence in sequences]),
            "sequence_keys": np.array(list(map(_key, sequences))),
        }

    def count(self, batch: Batch) -> None:
        """Each record counts once."""


@dataclass
class PairTask(AnswerTask):
    """An example's first sequence has the chosen answer, and its second the rejected one."""

    data_keys = *AnswerTask.data_keys, "chosen_field", "rejected_field"
    sequences = 2

    def fields(self) -> list[str]:
        return [self.data.chosen_field, self.data.rejected_field]

    def answers(self, record: Record) -> list[Answer]:
        return read_pair(record, self.data)

    def encode(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        if not (both := [self.sequence_of(each, record, tokenizer) for each in self.answers(record)]):
            return []
        if len({each["input_ids"][: each["loss_mask"].argmax()].tobytes() for each in both}) > 1:
            fix = "The chat template frames them differently, as when only one has reasoning"
            raise different_prompts(record, f"{fix}. Set the record's chat_template_kwargs, or remove it")
        example = joined(both) | {"lengths": np.array([len(each["input_ids"]) for each in both])}
        if self._are_equal(example):
            raise equal_answers(record)
        return [example]

    def cut(self, example: Example, record: Record, tokenizer: Tokenizer) -> Example | None:
        """Answers that differ only past the cut leave nothing to learn."""
        cut = super().cut(example, record, tokenizer)
        return None if cut is None or self._are_equal(cut) else cut

    def _are_equal(self, example: Example) -> bool:
        return len({sequence["input_ids"].tobytes() for sequence in self.split(example)}) == 1


@dataclass
class AnchoredTask(AnswerTask):
    """It measures each answer's log-probability against that of a reference model."""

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


def answer_sums(values: Tensor, batch: Batch) -> Tensor:
    """From a value for each position to each sequence's sum. In float64 the layout's order does not show."""
    owners, values = batch["sequence_ids"].flatten().clamp(min=0), values.flatten().double()
    return values.new_zeros(len(batch["sequence_keys"])).index_add(0, owners, values)


def pairs(by_sequence: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen answers' values, and the rejected ones'."""
    return by_sequence[::2], by_sequence[1::2]


def reward_metrics(rewards: Tensor) -> Metrics:
    chosen, rejected = pairs(rewards.detach())
    return {
        "reward_accuracy": (chosen > rejected).sum(),
        "reward_margin": (chosen - rejected).sum(),
        "chosen_reward": chosen.sum(),
        "rejected_reward": rejected.sum(),
    }


def _key(sequence: Example) -> int:
    """It depends on the tokens alone, so a number that is kept under it holds in any batch or file."""
    content = sequence["input_ids"].astype("<i4").tobytes() + sequence["loss_mask"].tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)
