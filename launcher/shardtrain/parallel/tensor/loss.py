"""Log-probabilities from logits that may be split by token. It never gathers them, or widens them whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardtrain import ops
from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import IGNORED
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.gradient import Function, is_unsaved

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
        return -self.log_probs(logits, targets).sum()

    def log_probs(
        self, logits: torch.Tensor, targets: torch.Tensor, is_only_use: Callable[[], bool] = lambda: False
    ) -> torch.Tensor:
        """In fp32, and the same on every rank of the axis. It is 0 where a target does not count.

        The backward pass asks `is_only_use` whether nothing else in the loss has used the logits.
        """
        may_overwrite = is_only_use if is_unsaved(logits) else lambda: False
        return _LogProbs.apply(logits.flatten(0, -2), targets.flatten(), self, may_overwrite).view_as(targets)

    def statistics(
        self,
        logits: torch.Tensor,
        columns: torch.Tensor,
        transform: ops.LogitTransform,
        weights: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Over all ranks: the log of each row's sum of exponentials, and its target's logit.

        With `weights`, the gradient of the rows' weighted losses overwrites `logits`.
        """
        if self.axis.size == 1:
            log_totals, picked = ops.softmax_statistics(logits, columns, transform, weights).unbind()
            return log_totals, picked
        totals, picked = self.axis.all_gather(ops.softmax_statistics(logits, columns, transform)).unbind(1)
        log_totals = totals.logsumexp(0)
        if weights is not None:
            ops.softmax_gradient_(logits, columns, transform, weights, log_totals)
        return log_totals, picked.sum(0)


class _LogProbs(Function):
    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, targets: torch.Tensor, vocabulary: Vocabulary, may_overwrite: Any
    ) -> torch.Tensor:
        ctx.may_overwrite = may_overwrite
        ignored, columns = targets == IGNORED, vocabulary.columns(targets)  # [N]
        log_totals, picked = vocabulary.statistics(logits, columns, _UNCHANGED)
        ctx.save_for_backward(logits, log_totals, columns, ignored)
        return (picked - log_totals).masked_fill(ignored, 0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        logits, log_totals, columns, ignored = ctx.saved_tensors
        # Where nothing else needs the logits, their gradient takes their place.
        result = logits.detach() if ctx.may_overwrite() else logits.clone()
        ops.softmax_gradient_(result, columns, _UNCHANGED, -grad.masked_fill(ignored, 0), log_totals)
        return result, None, None, None
