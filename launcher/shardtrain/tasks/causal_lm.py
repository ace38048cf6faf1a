"""Predicts each next token: of text, of completions, or of an assistant's turns."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Example, Form
from shardtrain.data.read.conversations import DIALOGUES, Conversation, conversation_of, messages_in, text_of
from shardtrain.data.read.fields import Record, first_given
from shardtrain.data.read.prompts import (
    ALPACA_TEMPLATE,
    Answer,
    Prompted,
    holds_messages,
    read_question,
    refuse_template,
)
from shardtrain.data.settings import PLAIN_TEMPLATE, TextSettings, within_source
from shardtrain.data.text.answers import decode_completion, encode_answer, encode_prompt
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.base import TEXT_KEYS, BuiltInTask
from shardtrain.tasks.objective import Loss, returned_metrics

if TYPE_CHECKING:
    from shardtrain.core.batches.batch import Batch
    from shardtrain.core.batches.output import Output

log = logging.getLogger(__name__)

_ALPACA = "instruction", "output"
_PAIRS = ("prompt", "completion"), _ALPACA


@dataclass
class CausalLM(BuiltInTask):
    data_keys = TEXT_KEYS
    # A dataset of the user's own may bring the model float inputs.
    scores_each_token = casts_floats = True

    def check_data(self, data: TextSettings) -> None:
        super().check_data(data)
        for name, part in data.parts().items():
            if (part.prompt_field is None) != (part.completion_field is None):
                given, missing = ("prompt", "completion") if part.prompt_field else ("completion", "prompt")
                with within_source(name):
                    raise Refusal(
                        f"data.{given}_field is set, but data.{missing}_field is not. "
                        "Set both, or use data.text_field to train on all of one field."
                    )

    def fields(self) -> list[str]:
        data = self.data
        if data.prompt_field and data.completion_field:
            return [data.prompt_field, data.completion_field, *data.template_fields()]
        return [data.messages_field] if data.messages_field else data.text_fields

    def form(self, first: Record | None) -> Form:
        data = self.data
        is_named = bool(data.prompt_field or data.messages_field)
        if first is None:
            return "records" if is_named else "stream"
        names = self._names(first)
        # For a chat model, a `text` beside other fields is usually the same in another model's format.
        wants_answers = data.chat or (len(names) == 2 and data.template != PLAIN_TEMPLATE)
        has_text = first.get("text") is not None and not wants_answers
        is_text = not is_named and (data.text_field != "text" or has_text)
        if names and is_text:
            keys = "data.prompt_field and data.completion_field" if len(names) > 1 else "data.messages_field"
            log.info(
                f"The field {data.text_field!r} is trained on whole. To learn only the answers, set {keys}."
            )
        if not names or is_text:
            return "stream"
        if not self._is_conversation(first, names):
            if not is_named and names == _ALPACA and data.template == PLAIN_TEMPLATE:
                self.data = replace(data, template=ALPACA_TEMPLATE)
            return "records"
        refuse_template(data)
        return "conversations"

    def texts(self, record: Record) -> Iterable[str]:
        read = self._read(record)
        return map(text_of, read.messages) if isinstance(read, Conversation) else filter(None, read or ())

    def encode(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        if (read := self._read(record)) is None:
            return []
        return encode_answer(tokenizer, read, record, self.data)

    def prepare(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        if not {"input_ids", "targets"} <= batch.keys():
            raise Refusal(
                f"objective=causal_lm needs samples with input_ids and targets, and these have "
                f"{', '.join(batch)}. Return both from the dataset, or choose another objective."
            )
        return batch

    def loss(self, output: Output, batch: Batch) -> Loss:
        return output.cross_entropy(), returned_metrics(output)

    def input_fields(self) -> list[str]:
        return list(filter(None, [self.data.prompt_field or self.data.messages_field]))

    def to_predict(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        if (question := read_question(record, self.data)) is None:
            return []
        return [{"input_ids": np.array(encode_prompt(tokenizer, question.context, record.where))}]

    def prediction(self, record: Record, tokenizer: Tokenizer, outputs: list[NDArray[Any]]) -> dict[str, Any]:
        ids = outputs[0].tolist()
        return {"prediction": decode_completion(tokenizer, ids), "prediction_ids": ids}

    def _names(self, record: Record) -> tuple[str, ...]:
        """The field with the messages, or those with the prompt and the completion, or none."""
        data = self.data
        if data.prompt_field and data.completion_field:
            return data.prompt_field, data.completion_field
        if data.messages_field:
            return (data.messages_field,)
        if name := first_given(record, *DIALOGUES):
            return (name,)
        return next((pair for pair in _PAIRS if all(name in record for name in pair)), ())

    def _is_conversation(self, record: Record, names: tuple[str, ...]) -> bool:
        if len(names) == 1 or self.data.chat or any(holds_messages(record.get(name)) for name in names):
            return True
        # A table holds messages as JSON text. In a completion alone, such text may be what is to be written.
        prompt = record.get(names[0]) if self.data.template == PLAIN_TEMPLATE else None
        return isinstance(prompt, str) and prompt.endswith("]") and bool(messages_in(record.where, prompt))

    def _read(self, record: Record) -> Answer | None:
        """None if the record is empty."""
        if not (names := self._names(record)):
            raise Refusal(
                f"{record.where}: the first record holds a conversation or a prompt with its completion, "
                f"and this one has only {', '.join(map(repr, record)) or 'nothing'}. Mend or remove it."
            )
        if len(names) == 1:
            messages = record.field(names[0], "data.messages_field")
            return conversation_of(record, messages, allow_empty=self.data.allow_empty)
        prompted = Prompted(record, names[0], self.data)
        if (answer := prompted.answer(names[1], "data.completion_field")) is None:
            return None
        if self._is_conversation(record, names):
            return prompted.conversation(answer)
        return prompted.texts(answer)
