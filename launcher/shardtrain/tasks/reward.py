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
from shardtrain.data.read.conversations import DIALOGUES, conversation_of
from shardtrain.data.read.fields import Record, first_given
from shardtrain.data.read.pairs import prompt_name, read_answer, read_pair
from shardtrain.data.read.prompts import Answer, answer_name
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.objective import Loss
from shardtrain.tasks.preference import PairTask, answer_sums, pairs, reward_metrics

if TYPE_CHECKING:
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
        known = self.model.classes or ()
        return known if len(known) == 1 else ("LABEL_0",)

    def sequence_of(self, answer: Answer, record: Record, tokenizer: Tokenizer) -> Example:
        sequence, padding = super().sequence_of(answer, record, tokenizer), self.model.padding or 0
        ids = sequence["input_ids"]
        start, end = sequence["loss_mask"].argmax(), np.flatnonzero(ids != padding).max(initial=0) + 1
        counts = np.arange(end + 1) >= min(start, end)
        return {"input_ids": np.append(ids[:end], padding), "loss_mask": counts}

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

    def loss(self, output: Output, batch: Batch) -> Loss:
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
        elif name := first_given(record, *DIALOGUES):
            answers = [conversation_of(record, record[name], allow_empty=True)]
        else:
            raise Refusal(
                f"{record.where}: the record has no answer to score. Give it 'prompt' and 'completion', "
                f"'messages', or {data.chosen_field!r} and {data.rejected_field!r}."
            )
        sequences = (self.sequence_of(each, record, tokenizer) for each in answers)
        return [{"input_ids": sequence["input_ids"][:-1]} for sequence in sequences]

    def prediction(self, record: Record, tokenizer: Tokenizer, outputs: list[NDArray[Any]]) -> dict[str, Any]:
        scores = [logits[-1].item() for logits in outputs]
        return {"prediction": {"chosen": scores[0], "rejected": scores[1]} if len(scores) > 1 else scores[0]}


def _margin(record: Record) -> NDArray[np.float64]:
    given = record.get("margin")
    try:
        margin = 0.0 if given in (None, "") else float(given)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise Refusal(f"{record.where}: 'margin' is {given!r:.40}, not a number. Make it one, or remove it.")
    return np.array(margin)
