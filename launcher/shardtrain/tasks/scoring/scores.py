"""Metrics that are no mean over examples, and so are computed from all predictions together."""

import torch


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
