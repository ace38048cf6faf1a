"""Predicts one class, or one number, for each text or pair of texts."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F

from shardtrain.core.batch import IGNORED, Batch
from shardtrain.core.output import Output
from shardtrain.objectives.base import Metrics, Objective, Predictions


class Classification(Objective):
    """As in transformers, a head with a single output is trained by its squared error.

    `targets` is int64 [B]: a class's index, or the bits of a float64, which no cast to 16 bits then rounds.
    """

    def example(self, size: int, seq_len: int) -> Batch:
        return super().example(size, seq_len) | {"targets": torch.zeros(size, dtype=torch.int64)}

    def prepare(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        return batch | {"attention_mask": attention_mask(batch)}

    def loss(self, output: Output, batch: Batch) -> tuple[torch.Tensor, Metrics]:
        logits, targets = output.logits.float(), batch["targets"]  # [B, classes], [B]
        counted = targets != IGNORED
        if logits.size(1) == 1:
            predicted, wanted = logits[:, 0], targets.masked_fill(~counted, 0).view(torch.float64)
            loss = (predicted - wanted.float()).masked_fill(~counted, 0).square().sum()
            return loss, {"correlations": Predictions(predicted, wanted, counted, correlations)}
        predicted, finish = logits.argmax(1), partial(f1_scores, num_classes=logits.size(1))
        return F.cross_entropy(logits, targets, reduction="sum"), {
            "accuracy": (predicted == targets).sum(),
            "f1_scores": Predictions(predicted, targets, counted, finish),
        }


def attention_mask(batch: Batch) -> torch.Tensor:
    """A row that is all padding attends to its first position, since attention over nothing is undefined."""
    mask: torch.Tensor = (batch["document_ids"] >= 0).long()
    mask[:, 0] = 1
    return mask


def f1_scores(predicted: torch.Tensor, targets: torch.Tensor, num_classes: int) -> dict[str, float]:
    """The mean F1 of the classes that occur or are predicted. With two classes, also that of the second."""
    hits = targets[predicted == targets].bincount(minlength=num_classes)
    totals = torch.cat([predicted, targets]).bincount(minlength=num_classes)
    each = 2 * hits.double() / totals.clamp(min=1)
    return {"f1": float(each[totals > 0].mean())} | ({"binary_f1": float(each[1])} if len(each) == 2 else {})


def correlations(predicted: torch.Tensor, targets: torch.Tensor) -> dict[str, float]:
    """They are NaN where either side is constant."""
    return {
        "pearson": _pearson(predicted.double(), targets),
        "spearman": _pearson(_ranks(predicted), _ranks(targets)),
    }


def _pearson(x: torch.Tensor, y: torch.Tensor) -> float:
    x, y = x - x.mean(), y - y.mean()
    return float(x @ y / (x @ x * (y @ y)).sqrt())


def _ranks(values: torch.Tensor) -> torch.Tensor:
    """Equal values share the mean of their ranks."""
    _, places, counts = torch.unique(values, return_inverse=True, return_counts=True)
    ranks: torch.Tensor = (counts.cumsum(0) - (counts.double() - 1) / 2)[places]
    return ranks.masked_fill(values.isnan(), torch.nan)
