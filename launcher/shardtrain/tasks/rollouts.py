"""What the tasks that learn from the model's own completions share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from shardtrain.data.examples import Example, Form
from shardtrain.data.read.conversations import Conversation
from shardtrain.data.read.fields import Record
from shardtrain.data.read.prompts import read_question, refuse_template
from shardtrain.data.text.answers import encode_prompt
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.base import Task

if TYPE_CHECKING:
    from shardtrain.core.batches.batch import MicroBatch
    from shardtrain.tasks.models import Models, Rollout

STATISTICS = "statistics"
"""The entry with a whole batch's metrics, each a sum and a count. Only one of its micro-batches has it."""


class Prompts(Task):
    """Reads the data for such a task."""

    data_keys = "prompt_field", "completion_field", "messages_field", "template", "chat_template"

    def title(self) -> str:
        return "an objective that samples its own completions"

    def fields(self) -> list[str]:
        return list(filter(None, [self.data.prompt_field or self.data.messages_field]))

    def form(self, first: Record | None) -> Form:
        question = None if first is None else read_question(first, self.data)
        is_chat = isinstance(question.context, Conversation) if question else self.data.chat
        if is_chat:
            refuse_template(self.data)
        return "conversations" if is_chat else "records"

    def encode(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        """One token stands in for the completion, so that a prompt with no room for any is overlong."""
        if (question := read_question(record, self.data)) is None:
            return []
        if self.data.completion_field and question.answer is None:
            record.note(f"record(s) have no answer in data.completion_field={self.data.completion_field}")
        prompt = encode_prompt(tokenizer, question.context, record.where)
        return [example_of(prompt, prompt[-1:])]


def example_of(prompt: Sequence[int], completion: Sequence[int]) -> Example:
    ids = np.array([*prompt, *completion])
    return {"input_ids": ids, "loss_mask": np.arange(len(ids)) >= len(prompt)}


def dealt(
    examples: list[Example], first: int, statistics: Mapping[str, Sequence[float]], models: Models
) -> list[MicroBatch]:
    """As `Models.dealt`. The micro-batch with the first example reports the statistics."""
    entry = {STATISTICS: {name: tuple(pair) for name, pair in statistics.items()}}
    return [
        micro.adding(**entry) if micro.places and (micro.places.samples == first).any() else micro
        for micro in models.dealt(examples, first)
    ]


def micro_batches_of(rollouts: Sequence[Rollout], first: int, models: Models) -> list[MicroBatch]:
    examples = [example_of(each.prompt_ids, each.completion_ids) for each in rollouts]
    return dealt(examples, first, statistics_of(rollouts), models)


def statistics_of(rollouts: Sequence[Rollout]) -> dict[str, tuple[float, int]]:
    names = list(rollouts[0].scores)
    rewards = {"reward": summed([each.reward for each in rollouts])} if names else {}
    if len(names) > 1:
        rewards |= {f"reward_{name}": summed([each.scores[name] for each in rollouts]) for name in names}
    return rewards | {
        "length": summed([len(each.completion_ids) for each in rollouts]),
        "cut_off": summed([each.is_cut_off for each in rollouts]),
    }


def summed(values: Sequence[float | None]) -> tuple[float, int]:
    """As a metric: the sum of those that apply, and their number."""
    given = [value for value in values if value is not None]
    return float(sum(given)), len(given)
