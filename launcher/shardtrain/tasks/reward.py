"""A reward model: a head of one output, which learns to score the chosen answer above the rejected one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.batches.columns import IGNORED
from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Classes, Example, LabelCount
from shardtrain.data.read.conversations import conversation_of
from shardtrain.data.read.fields import Record
from shardtrain.data.read.pairs import Answer, prompt_name, read_answer, read_pair
from shardtrain.data.read.prompts import answer_name, dialogue_name
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.objective import Metrics
from shardtrain.tasks.preference import PairTask, answer_sums, pairs, reward_metrics

if TYPE_CHECKING:
    from torch import Tensor

    from shardtrain.core.batches.batch import Batch
    from shardtrain.core.batches.output import Output


@dataclass
class Reward(PairTask):
    """The head scores every position. A sequence's score is that of its last token that is not padding.

    That is where transformers reads it. One token of padding follows, since an example's last is no input.
    """

    head = "reward"
    rate_factors = 0.2, 0.5

    def choose_classes(self, labels: Mapping[str, LabelCount]) -> Classes:
        return self.model.classes if self.model.classes and not self.model.classes[1:] else ("LABEL_0",)

    def sequence_of(self, answer: Answer, record: Record, tokenizer: Tokenizer) -> Example:
        sequence, padding = super().sequence_of(answer, record, tokenizer), self.model.padding or 0
        ids = sequence["input_ids"]
        start, end = sequence["loss_mask"].argmax(), np.flatnonzero(ids != padding).max(initial=0) + 1
        return {
            "input_ids": np.append(ids[:end], padding),
            "loss_mask": np.arange(end + 1) >= min(start, end),
        }

    def encode(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        return [example | {"margin": _margin(record)} for example in super().encode(record, tokenizer)]

    def cut(self, example: Example, record: Record, tokenizer: Tokenizer) -> Example | None:
        """Answers that differ only in the last token, which the model does not read, are equal too."""
        if (cut := super().cut(example, record, tokenizer)) is None:
            return None
        chosen, rejected = (sequence["input_ids"][:-1] for sequence in self.split(cut))
        return None if np.array_equal(chosen, rejected) else cut

    def collate(self, examples: Sequence[Example]) -> dict[str, NDArray[Any]]:
        last = [length - 2 for example in examples for length in example["lengths"]]
        return super().collate(examples) | {"last_positions": np.array(last)}

    def stand_in(self) -> Example:
        return super().stand_in() | {"margin": np.array(0.0)}

    def loss(self, output: Output, batch: Batch) -> tuple[Tensor, Metrics]:
        from torch.nn.functional import logsigmoid

        is_last = batch["token_positions"] == batch["last_positions"][batch["sequence_ids"]]
        scores = answer_sums(output.logits[..., 0].where(is_last & (batch["targets"] != IGNORED), 0), batch)
        chosen, rejected = pairs(scores)
        return -logsigmoid(chosen - rejected - batch["margin"]).sum(), reward_metrics(scores)

    def to_predict(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        """A pair, a prompt with one answer, or a whole conversation."""
        data, prompt = self.data, prompt_name(record, self.data)
        if all(record.get(name) is not None for name in self.fields()):
            answers = read_pair(record, data)
        elif prompt and (name := answer_name(record, data)):
            answers = list(filter(None, [read_answer(record, prompt, name, "data.completion_field", data)]))
        elif name := dialogue_name(record):
            answers = [conversation_of(record, record[name], allow_empty=True)]
        else:
            raise Refusal(
                f"{record.where}: the record has no answer to score. Give it 'prompt' and 'completion', "
                f"'messages', or {data.chosen_field!r} and {data.rejected_field!r}."
            )
        return [
            {"input_ids": self.sequence_of(each, record, tokenizer)["input_ids"][:-1]} for each in answers
        ]

    def prediction(self, record: Record, tokenizer: Tokenizer, outputs: list[NDArray[Any]]) -> dict[str, Any]:
        scores = [logits[-1].item() for logits in outputs]
        return {
            "prediction": dict(zip(("chosen", "rejected"), scores, strict=True)) if scores[1:] else scores[0]
        }


def _margin(record: Record) -> NDArray[np.float64]:
    given = record.get("margin")
    try:
        margin = 0.0 if given in (None, "") else float(given)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise Refusal(f"{record.where}: 'margin' is {given!r:.40}, not a number. Make it one, or remove it.")
    return np.array(margin)
