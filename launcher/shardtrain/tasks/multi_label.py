"""Predicts which of several labels each text or pair of texts has."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Classes, Example, Form
from shardtrain.data.read.fields import Record
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.labelled import LabelledTask, Labels, as_list, canonical, listed
from shardtrain.tasks.objective import Loss, Predictions

if TYPE_CHECKING:
    from torch import Tensor

    from shardtrain.core.batches.batch import Batch
    from shardtrain.core.batches.output import Output

log = logging.getLogger(__name__)

_FLAGS = {"0": False, "1": True, "false": False, "true": True}


@dataclass
class MultiLabel(LabelledTask):
    columns: list[str] | None = None
    """A field for each label, which holds 0 or 1. Unset: `data.label_field` lists a record's labels."""

    head = "multi_label"
    _recognised = "label"
    _may_be_flags = False
    _num_flags = 0
    """The length of the lists, if they hold a 0 or a 1 for each class in place of names."""

    @property
    def label_field(self) -> str:
        return self.data.label_field or self._recognised

    def fields(self) -> list[str]:
        return [*self.data.text_fields, *(self.columns or filter(None, [self.data.label_field]))]

    def form(self, first: Record | None) -> Form:
        if self.columns and self.data.label_field:
            raise Refusal("objective.columns and data.label_field both name the labels. Give one of them.")
        if first is not None and not self.columns:
            self._recognised = "labels" if "labels" in first else "label"
            values = self._values(first)
            # Only flags repeat, or are written as 1.0 or true.
            if _are_flags(values) and (_repeats(values) or isinstance(values[0], float | bool)):
                self._num_flags = len(values)
            self._may_be_flags = not self._num_flags and len(values) == 2 and _are_flags(values)
        return "records"

    def labels(self, record: Record) -> list[str]:
        if not self.has_text(record):
            return []
        if self.columns:
            flags = [record.field(name, "objective.columns") for name in self.columns]
            return self._flagged(record, self.columns, flags)
        values = self._values(record)
        if self._num_flags:
            return self._flagged(record, self._flag_names, values)
        if _are_flags(values) and _repeats(values):
            raise Refusal(
                f"{record.where}: {self.label_field!r} has a 0 or a 1 for each class, and the first record "
                "lists its classes' numbers. Write all in one way, with flags as 0.0 and 1.0."
            )
        return [self.name_of(record, value) for value in values]

    def choose_classes(self, labels: Labels) -> Classes:
        classes = tuple(self.columns or self._flag_names) or self.named_classes(labels)
        if not labels:
            raise Refusal("No record of data.path has a label. Name the field with them in data.label_field.")
        if self._may_be_flags and labels.keys() == {"0", "1"} and labels["0"].records == labels["1"].records:
            raise Refusal(
                f"{labels['0'].first}: {self.label_field!r} may be a flag for each of two classes, or name "
                "both. Write flags as 0.0 and 1.0, or give the classes names."
            )
        if (known := self.model.classes) and (self._num_flags == len(known) or set(classes) == set(known)):
            classes = known
        log.info(f"{len(classes):,} labels: {listed(classes)}.")
        return classes

    def encode(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        if not self.has_text(record):
            return []
        flags = np.zeros(len(self.classes or ()), bool)
        flags[[self.index_of(record, label) for label in self.labels(record)]] = True
        return [self.framed(record, tokenizer) | {"labels": flags}]

    def describe(self, example: Example) -> str:
        return "labels: " + ", ".join(np.array(self.classes)[example["labels"]])

    def stand_in(self) -> Example:
        return {"input_ids": np.zeros(1, np.int64), "labels": np.zeros(len(self.classes or "ab"), bool)}

    def inputs(self, batch: Batch) -> tuple[tuple[Any, ...], Batch]:
        """A transformers model that is given `labels` computes a loss of its own."""
        return super().inputs({name: value for name, value in batch.items() if name != "labels"})

    def loss(self, output: Output, batch: Batch) -> Loss:
        """A record costs the mean binary cross-entropy of its classes, as in transformers."""
        import torch.nn.functional as F

        logits, wanted = output.logits.float(), batch["labels"]  # [B, classes]
        losses = F.binary_cross_entropy_with_logits(logits, wanted.float(), reduction="none")
        predicted = logits > 0
        return losses.mean(1).sum(), {
            "accuracy": (predicted == wanted).all(1).sum(),
            "micro_f1": (2 * (predicted & wanted).sum(), predicted.sum() + wanted.sum()),
            "f1_scores": Predictions(predicted, wanted, _macro_f1),
        }

    def prediction(self, record: Record, tokenizer: Tokenizer, outputs: list[NDArray[Any]]) -> dict[str, Any]:
        shares = np.exp(-np.logaddexp(0, -outputs[0], dtype=np.float64))
        scores = dict(zip(self.classes or (), shares.tolist(), strict=True))
        return {"prediction": [name for name in scores if scores[name] > 0.5], "prediction_scores": scores}

    @property
    def _flag_names(self) -> list[str]:
        return [str(number) for number in range(self._num_flags)]

    def _values(self, record: Record) -> list[Any]:
        return as_list(record, self.label_field, "data.label_field", "[,;|]")

    def _flagged(self, record: Record, names: list[str], values: list[Any]) -> list[str]:
        if len(values) != len(names) or not _are_flags(values):
            raise Refusal(
                f"{record.where}: the labels must be {len(names)} values of 0 or 1, not {str(values)[:80]}."
            )
        return [name for name, value in zip(names, values, strict=True) if _FLAGS[canonical(str(value))]]


def _are_flags(values: list[Any]) -> bool:
    return bool(values) and all(canonical(str(value)) in _FLAGS for value in values)


def _repeats(values: list[Any]) -> bool:
    return len(set(map(str, values))) < len(values)


def _macro_f1(predicted: Tensor, wanted: Tensor) -> dict[str, float]:
    """The mean F1 of the classes that occur or are predicted."""
    hits, totals = (predicted & wanted).sum(0).double(), predicted.sum(0) + wanted.sum(0)
    return {"f1": float((2 * hits / totals)[totals > 0].mean())}
