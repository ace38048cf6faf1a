"""The records that `predict` is given, and what the model reads of each. It does not import torch."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import Advance
from shardtrain.data.examples import Example
from shardtrain.data.read.fields import Record
from shardtrain.data.read.source import Source
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.base import Task


@dataclass(frozen=True)
class Questionnaire:
    source: Source
    task: Task
    tokenizer: Tokenizer

    def records(self, advance: Advance = lambda amount: None) -> Iterator[Record]:
        return self.source.records(self.task.input_fields(), advance)

    def sequences(self, record: Record) -> list[Example]:
        """None of them if the record has nothing to read."""
        model = self.task.model
        sequences = [each for each in self.task.to_predict(record, self.tokenizer) if len(each["input_ids"])]
        for ids in (sequence["input_ids"] for sequence in sequences):
            if len(ids) > (model.context_length or len(ids)):
                raise Refusal(
                    f"{record.where}: the record has {len(ids):,} tokens, and the model takes "
                    f"{model.context_length:,}. Shorten it, split it or remove it."
                )
            if model.vocab_size and ids.max() >= model.vocab_size:
                raise Refusal(
                    f"{record.where}: the record has the token {self.tokenizer.decode([ids.max()])!r}, "
                    f"beyond model.vocab_size={model.vocab_size}. Remove it."
                )
        return sequences

    def checked_count(self) -> int:
        """Reads every record, so that a fault shows before the model is loaded. The source keeps notes."""
        count = 0
        with self.source.reading("Reading the records") as advance:
            for count, record in enumerate(self.records(advance), 1):  # noqa: B007
                if not self.sequences(record):
                    record.note("record(s) have nothing to read, so their prediction is null")
                if "prediction" in list(record):
                    record.note("record(s) have a field 'prediction', which the new one replaces")
                for kind in dict.fromkeys(record.notes):
                    self.source.note(kind, record.where)
        return count
