"""Cross-entropy over logits that may be split by token. It never gathers them, or widens them whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from shardtrain.core.axis import Axis
from shardtrain.core.batch import IGNORED
from shardtrain.core.gradient import is_unsaved

# Logits are widened a slab at a time: one that stays in cache on a CPU, and few launches on a GPU.
SLAB_ELEMENTS = {"cpu": 2**18, "cuda": 2**26}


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
        counted = targets != IGNORED  # [N]
        index = targets - vocabulary.first_token
        here = (index >= 0) & (index < logits.size(1))
        index = index.masked_fill(~here, 0).unsqueeze(1)  # [N, 1]
        local_totals = logits.new_empty(len(logits), dtype=torch.float32)
        for rows in _slabs(logits):
            torch.logsumexp(logits[rows].float(), 1, out=local_totals[rows])
        local_picked = logits.gather(1, index).squeeze(1).float().masked_fill(~here, 0)
        totals, picked = vocabulary.axis.all_gather(torch.stack([local_totals, local_picked])).unbind(1)
        log_total = totals.logsumexp(0)  # [N]
        ctx.save_for_backward(logits, log_total, index, here, counted)
        return (log_total - picked.sum(0)).masked_fill(~counted, 0).sum()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        logits, log_total, index, here, counted = ctx.saved_tensors
        weight, one_hot = (counted * grads[0]).unsqueeze(1), here.float().unsqueeze(1)
        # Where nothing else needs the logits, their gradient takes their place.
        result = logits.detach() if ctx.reusable else torch.empty_like(logits)
        for rows in _slabs(logits):
            probabilities = (logits[rows].float() - log_total[rows, None]).exp_()
            result[rows] = probabilities.scatter_add_(1, index[rows], -one_hot[rows]).mul_(weight[rows])
        return result, None, None, None


def _slabs(logits: torch.Tensor) -> Iterator[slice]:
    height = max(SLAB_ELEMENTS[logits.device.type] // logits.size(1), 1)
    return (slice(start, start + height) for start in range(0, len(logits), height))
