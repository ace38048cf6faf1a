"""Cross-entropy over logits that may be split by token. It never gathers them, or widens them whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardtrain import ops
from shardtrain.core.axis import Axis
from shardtrain.core.batch import IGNORED
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.gradient import is_unsaved

_UNCHANGED = ops.LogitTransform()


@dataclass(frozen=True)
class Vocabulary:
    """The ranks that share the logits, and the token that this rank's begin with."""

    axis: Axis = Axis()  # noqa: RUF009 (immutable)
    first_token: int = 0
    size: int | None = None
    """The number of tokens on all ranks together, if they are split."""

    def columns(self, targets: torch.Tensor) -> torch.Tensor:
        """Each target's column in this rank's logits, as the int64 that the kernels read."""
        if targets.is_floating_point():
            raise ShardtrainError(f"The targets are {targets.dtype}. Give each as a token's whole number.")
        return targets.long() - self.first_token

    def summed_loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The fp32 sum over counted targets, the same on every rank of the axis."""
        apply: Callable[..., torch.Tensor] = _CrossEntropy.apply
        return apply(logits.flatten(0, -2), targets.flatten(), self, is_unsaved(logits))

    def losses_(
        self,
        logits: torch.Tensor,
        columns: torch.Tensor,
        transform: ops.LogitTransform,
        weights: torch.Tensor | None,
    ) -> torch.Tensor:
        """Each row's loss, outside autograd. With `weights`, their weighted gradient overwrites `logits`."""
        if self.axis.size == 1:
            log_totals, picked = ops.softmax_statistics(logits, columns, transform, weights).unbind()
            return log_totals - picked
        log_totals, picked = self.statistics(logits, columns, transform)
        if weights is not None:
            ops.softmax_gradient_(logits, columns, transform, weights, log_totals)
        return log_totals - picked

    def statistics(
        self, logits: torch.Tensor, columns: torch.Tensor, transform: ops.LogitTransform
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Over all ranks: the log of each row's sum of exponentials, and its target's logit."""
        totals, picked = self.axis.all_gather(ops.softmax_statistics(logits, columns, transform)).unbind(1)
        return totals.logsumexp(0), picked.sum(0)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, targets: torch.Tensor, vocabulary: Vocabulary, reusable: bool
    ) -> torch.Tensor:
        ctx.reusable = reusable
        counted, columns = targets != IGNORED, vocabulary.columns(targets)  # [N]
        log_totals, picked = vocabulary.statistics(logits, columns, _UNCHANGED)
        ctx.save_for_backward(logits, log_totals, columns, counted)
        return (log_totals - picked).masked_fill(~counted, 0).sum()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        logits, log_totals, columns, counted = ctx.saved_tensors
        # Where nothing else needs the logits, their gradient takes their place.
        result = logits.detach() if ctx.reusable else logits.clone()
        ops.softmax_gradient_(result, columns, _UNCHANGED, counted * grads[0].float(), log_totals)
        return result, None, None, None
