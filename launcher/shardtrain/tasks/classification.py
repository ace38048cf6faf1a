"""Predicts one class, or one number, for each text or pair of texts."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Classes, Example
from shardtrain.data.read.fields import Record
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.labelled import NUMBER, LabelledTask, Labels, listed, softmax, where
from shardtrain.tasks.objective import Loss, Predictions

if TYPE_CHECKING:
    from torch import Tensor

    from shardtrain.core.batches.batch import Batch
    from shardtrain.core.batches.output import Output

log = logging.getLogger(__name__)

_UNLABELLED = "-1"
_AS_CLASSES = "set data.regression=false to make each value a class"


@dataclass
class Classification(LabelledTask):
    """As in transformers, a head with a single output predicts a number, by its squared error."""

    head = "classification"
    data_keys = *LabelledTask.data_keys, "regression", "skip_unlabelled"

    def labels(self, record: Record) -> list[str]:
        if not self.has_text(record):
            return []
        value = record.field(self.label_field, "data.label_field")
        if isinstance(value, list):
            raise Refusal(
                f"{record.where}: {self.label_field!r} is a list. Use objective=multi_label for several "
                "labels of a text, or objective=token_classification for one of each word."
            )
        if (label := self.name_of(record, "" if value is None else value)).lower() in ("", "nan"):
            raise Refusal(f"{record.where}: {self.label_field!r} is empty. Label the record, or remove it.")
        return [label]

    def choose_classes(self, labels: Labels) -> Classes:
        field, total = self.label_field, sum(found.records for found in labels.values())
        if not labels:
            raise Refusal("data.path holds no labelled text. Name a file that does.")
        chosen = self.data.regression
        if len(labels) > 1 and (_is_regression(labels) if chosen is None else chosen):
            known = self.model.classes or ()
            return known if len(known) == 1 else (field,)
        if self._is_unlabelled(labels):
            labels = {name: found for name, found in labels.items() if name != _UNLABELLED}
        if len(labels) < 2:
            raise Refusal(
                f"data.path: every record has the label {next(iter(labels), _UNLABELLED)[:60]!r}, and a "
                "single class leaves nothing to learn. Add records with other labels, or name another field "
                f"than data.label_field={field}."
            )
        if len(labels) == total > 100:
            raise Refusal(
                f"data.label_field={field} has {total:,} different values in {total:,} records, too many to "
                "be classes. Name the field with the labels, or set data.regression=true to predict a "
                "number."
            )
        for name in labels:
            parts = [part.strip() for part in re.split("[,;|]", name)]
            if chosen is None and len(parts) > 1 and all(part in labels for part in parts):
                raise Refusal(
                    f"{where(labels, name)} joins other labels. Use objective=multi_label if a text can have "
                    f"several, or {_AS_CLASSES}."
                )
        classes = self.named_classes(labels)
        log.info(f"{len(classes):,} classes: {listed(classes)}.")
        return classes

    def encode(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        assert self.classes is not None
        if self.data.regression not in (None, len(self.classes) == 1):
            raise Refusal("data.regression differs from what this run was trained with. Leave it out.")
        return [
            self.framed(record, tokenizer) | {"targets": np.array(target)}
            for label in self.labels(record)
            if (target := self._target(record, label, self.classes)) is not None
        ]

    def describe(self, example: Example) -> str:
        target = example["targets"].item()
        return f"label: {self.classes[target] if self.classes and len(self.classes) > 1 else target}"

    def stand_in(self) -> Example:
        return {"input_ids": np.zeros(1, np.int64), "targets": np.array(0)}

    def count(self, batch: Batch) -> None:
        """Each record counts once."""

    def loss(self, output: Output, batch: Batch) -> Loss:
        import torch.nn.functional as F

        logits, targets = output.logits.float(), batch["targets"]  # [B, classes], [B]
        if logits.size(1) == 1:
            loss = (logits[:, 0] - targets.float()).square().sum()
            return loss, {"correlations": Predictions(logits[:, 0], targets, _correlations)}
        predicted, finish = logits.argmax(1), partial(_f1_scores, num_classes=logits.size(1))
        return F.cross_entropy(logits, targets, reduction="sum"), {
            "accuracy": (predicted == targets).sum(),
            "f1_scores": Predictions(predicted, targets, finish),
        }

    def prediction(self, record: Record, tokenizer: Tokenizer, outputs: list[NDArray[Any]]) -> dict[str, Any]:
        (logits,), classes = outputs, self.classes or ()
        if len(logits) == 1:
            return {"prediction": logits.item()}
        scores = dict(zip(classes, softmax(logits).tolist(), strict=True))
        return {"prediction": classes[logits.argmax()], "prediction_scores": scores}

    def _target(self, record: Record, label: str, classes: Classes) -> float | int | None:
        skips = self.data.skip_unlabelled
        if label == _UNLABELLED and label not in classes and (len(classes) > 1 if skips is None else skips):
            record.note("record(s) with the label -1 were left out as unlabelled")
            return None
        if len(classes) == 1:
            if not NUMBER.fullmatch(label):
                raise Refusal(
                    f"{record.where}: the label {label[:60]!r} is not a number, and the labels are numbers "
                    f"to predict. Correct the record, or {_AS_CLASSES}."
                )
            return float(label)
        return self.index_of(record, label)

    def _is_unlabelled(self, labels: Labels) -> bool:
        """On the Hub, -1 marks records with no label. But it is a class in a scale such as -1, 0, 1."""
        if _UNLABELLED not in labels or self.data.skip_unlabelled is not None:
            return bool(self.data.skip_unlabelled)
        others = labels.keys() - {_UNLABELLED}
        share = labels[_UNLABELLED].records / sum(found.records for found in labels.values())
        is_scale = others == {"1"} or "-2" in others or (others == {"0", "1"} and share > 0.1)
        if is_scale:
            log.info(
                "The label -1 is a class here. If it marks records with no label, set "
                "data.skip_unlabelled=true."
            )
        return not is_scale


def _is_regression(labels: Labels) -> bool:
    """A few labels such as N/A among fractions are faults to name, and no reason to make classes."""
    with_comma = [name for name in labels if re.fullmatch(r"[-+]?\d+,\d+", name)]
    if with_comma and all(NUMBER.fullmatch(name.replace(",", ".")) for name in labels):
        raise Refusal(
            f"{where(labels, with_comma[0])} may be a number with a comma. Write numbers with a decimal "
            f"point and no commas, use objective=multi_label if it lists two labels, or {_AS_CLASSES}."
        )
    numbers = {name: found.records for name, found in labels.items() if NUMBER.fullmatch(name)}
    has_fraction = any(not float(name).is_integer() for name in numbers)
    return has_fraction and 2 * sum(numbers.values()) > sum(found.records for found in labels.values())


def _f1_scores(predicted: Tensor, targets: Tensor, num_classes: int) -> dict[str, float]:
    """The mean F1 of the classes that occur or are predicted. With two classes, also that of the second."""
    hits = targets[predicted == targets].bincount(minlength=num_classes)
    totals = predicted.bincount(minlength=num_classes) + targets.bincount(minlength=num_classes)
    each = 2 * hits.double() / totals.clamp(min=1)
    return {"f1": float(each[totals > 0].mean())} | ({"binary_f1": float(each[1])} if len(each) == 2 else {})


def _correlations(predicted: Tensor, targets: Tensor) -> dict[str, float]:
    """They are NaN where either side is constant."""
    return {
        "pearson": _pearson(predicted.double(), targets),
        "spearman": _pearson(_ranks(predicted), _ranks(targets)),
    }


def _pearson(x: Tensor, y: Tensor) -> float:
    x, y = x - x.mean(), y - y.mean()
    return float(x @ y / (x @ x * (y @ y)).sqrt())


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    ranks: Tensor = (counts.cumsum(0) - (counts.double() - 1) / 2)[places]
    return ranks.masked_fill(values.isnan(), np.nan)
