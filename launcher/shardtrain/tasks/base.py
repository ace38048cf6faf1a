"""A task: how a record becomes an example, how examples become a batch, and what the loss is."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Example, ExampleBuilder
from shardtrain.data.read.fields import Record
from shardtrain.data.settings import TextSettings, within_source
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.objective import Objective

if TYPE_CHECKING:
    from shardtrain.core.batches.batch import Batch

PROMPT_KEYS = "prompt_field", "template", "chat_template", "allow_empty", "allow_omissions"
TEXT_KEYS = *PROMPT_KEYS, "completion_field", "messages_field", "text_field", "pack", "isolate"
_TASKS_KEYS = *TEXT_KEYS, "chosen_field", "rejected_field", "label_field", "regression", "skip_unlabelled"


class Task(ExampleBuilder, Objective):
    """A subclass needs only `encode` and `loss`."""

    head: ClassVar[str | None] = "causal_lm"
    data_keys: ClassVar[tuple[str, ...]] = "chat_template", "text_field", "label_field"
    """Which of the `data.*` keys that depend on the task it follows. The others are refused."""
    max_text_fields: ClassVar[int] = 1
    counts_tokens: ClassVar[bool] = True
    """Whether `count` gives a number of tokens. If not, a run shows its speed in samples."""
    rate_factors: ClassVar[tuple[float, float]] = 1.0, 1.0
    """Its default learning rates over those of fine-tuning: for all the weights, and for LoRA."""
    casts_floats = False
    prototype: Example | None = None
    """An example from the data, if that has been read."""

    def check_data(self, data: TextSettings) -> None:
        """Refuses settings that it would ignore, before any file is read."""
        for name, part in {"": data, **data.parts()}.items():
            with within_source(name):
                self._check_keys(part)

    def _check_keys(self, data: TextSettings) -> None:
        for entry in fields(data):
            value = getattr(data, entry.name)
            is_set = value != entry.default and (value or entry.name in ("regression", "skip_unlabelled"))
            if is_set and entry.name in _TASKS_KEYS and entry.name not in self.data_keys:
                raise Refusal(f"data.{entry.name} does not apply to {self.title()}. Leave one of them out.")
        if not 1 <= len(data.text_fields) <= self.max_text_fields:
            raise Refusal(
                f"data.text_field lists {len(data.text_fields)} fields. Name one, or to classify a pair "
                "its two, as in data.text_field=[premise,hypothesis]."
            )

    def title(self) -> str:
        return f"the objective {type(self).__name__}"

    @property
    def predicts(self) -> bool:
        """If not, `shardtrain predict` asks the built-in task with the same head."""
        return type(self).prediction is not Task.prediction

    def input_fields(self) -> list[str]:
        """As `fields`, for records that need no label or answer."""
        return []

    def to_predict(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        """The sequences that the model reads to make a prediction for the record."""
        raise NotImplementedError(f"{type(self).__name__} needs a to_predict(record, tokenizer) method.")

    def prediction(self, record: Record, tokenizer: Tokenizer, outputs: list[NDArray[Any]]) -> dict[str, Any]:
        """The fields that the record gains, from each sequence's logits, or a language model's completion."""
        raise NotImplementedError

    def example(self, size: int, seq_len: int) -> Batch:
        """A full micro-batch as `prepare` takes it, with any values. The planner goes by its shapes."""
        from shardtrain.data.sample.rows import Shape, collated, rows_of

        example = dict(self.prototype or self.stand_in())
        length = seq_len + ("loss_mask" in example)
        for name in self.split(example)[0]:
            example[name] = np.resize(example[name], length * self.sequences)
        example["lengths"] = np.full(self.sequences, length)
        return collated(self, [example] * size, rows_of(self, [example] * size), Shape(False, size), seq_len)


@dataclass
class BuiltInTask(Task):
    """Its fields are the config's `objective` section."""

    _target_: str = ""

    @classmethod
    def target(cls) -> str:
        return f"{cls.__module__}.{cls.__name__}"

    def title(self) -> str:
        return f"objective={type(self).__module__.rpartition('.')[2]}"

    def check(self) -> None:
        """Refuses settings that contradict each other."""
