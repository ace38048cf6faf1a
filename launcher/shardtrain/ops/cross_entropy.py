"""Cross-entropy over rows of logits, in fp32, with no temporary of their size.

`targets` are int64 columns of `logits`. One that is out of range, as when another rank has that token, picks
nothing.
"""

import torch

from shardtrain.ops.backend import LogitTransform, SoftmaxRows
from shardtrain.ops.reference import REFERENCE
from shardtrain.ops.selection import backend_of


def softmax_statistics(
    logits: torch.Tensor,
    targets: torch.Tensor,
    transform: LogitTransform,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """[2, rows]: the log of each row's sum of exponentials, and its target's logit.

    With `weights`, the same pass does the work of `softmax_gradient_`.
    """
    statistics = logits.new_empty((2, len(logits)), dtype=torch.float32)
    _run(SoftmaxRows(logits, targets.contiguous(), statistics[0], statistics[1], weights, transform))
    return statistics


def softmax_gradient_(
    logits: torch.Tensor,
    targets: torch.Tensor,
    transform: LogitTransform,
    weights: torch.Tensor,
    log_totals: torch.Tensor,
) -> None:
    """Overwrites `logits` with the gradient of the sum of each row's loss times its fp32 weight."""
    _run(SoftmaxRows(logits, targets.contiguous(), log_totals, None, weights, transform))


def _run(rows: SoftmaxRows) -> None:
    assert rows.targets.dtype == torch.int64, "the kernels read the targets' raw memory"
    if rows.logits.numel():
        backend = backend_of(rows.logits) if rows.logits.stride(1) == 1 else REFERENCE
        backend.cross_entropy(rows)
