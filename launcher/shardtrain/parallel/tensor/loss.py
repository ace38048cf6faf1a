"""Cross-entropy over logits that may be split by token. It never gathers them, or widens them whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardtrain import ops
from shardtrain.core.axis import Axis
from shardtrain.core.batch import IGNORED
from shardtrain.core.gradient import is_unsaved

_UNCHANGED = ops.LogitTransform()


@dataclass(frozen=True)
class Vocabulary:
    """The ranks that share the logits, and the token that this rank's begin with."""

    axis: Axis = Axis()  # noqa: RUF009 (immutable)
    first_token: int = 0

    def summed_loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The fp32 sum over counted targets, the same on every rank of the axis."""
        apply: Callable[..., torch.Tensor] = _CrossEntropy.apply
        return apply(logits.flatten(0, -2), targets.flatten(), self, is_unsaved(logits))


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, targets: torch.Tensor, vocabulary: Vocabulary, reusable: bool
    ) -> torch.Tensor:
        ctx.reusable = reusable
        counted, columns = targets != IGNORED, targets - vocabulary.first_token  # [N]
        statistics = ops.softmax_statistics(logits, columns, _UNCHANGED)
        totals, picked = vocabulary.axis.all_gather(statistics).unbind(1)  # [ranks, N]
        log_totals = totals.logsumexp(0)
        ctx.save_for_backward(logits, log_totals, columns, counted)
        return (log_totals - picked.sum(0)).masked_fill(~counted, 0).sum()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        logits, log_totals, columns, counted = ctx.saved_tensors
        # Where nothing else needs the logits, their gradient takes their place.
        result = logits.detach() if ctx.reusable else logits.clone()
        ops.softmax_gradient_(result, columns, _UNCHANGED, counted * grads[0].float(), log_totals)
        return result, None, None, None
