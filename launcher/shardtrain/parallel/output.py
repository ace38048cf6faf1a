"""Gives a loss the whole of an output that lies on several ranks, or whose logits were never stored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from shardtrain.core.axis import Axis
from shardtrain.core.batch import IGNORED, Batch, MicroBatch
from shardtrain.core.output import LocalOutput, Output, check_targets
from shardtrain.parallel.context.positions import in_whole_rows
from shardtrain.parallel.fused_head import FusedHead, Targets
from shardtrain.parallel.lazy_logits import LazyLogits, LogitsNeeded
from shardtrain.parallel.tensor.loss import Vocabulary

Loss = Callable[[Output, Batch], tuple[torch.Tensor, Any]]


class Score(NamedTuple):
    """This rank's share of a micro-batch's sums. Those of the context ranks add up to the whole."""

    loss: torch.Tensor
    metrics: Any
    num_targets: int


@dataclass(frozen=True)
class Scorer:
    """Runs the last stage and the loss."""

    vocabulary: Vocabulary
    head: FusedHead | None
    context: Axis

    def score(
        self,
        forward: Callable[[], Any],
        loss_of: Loss,
        micro: MicroBatch,
        batch: Batch,
        move: Callable[[Any], Any],
        loss_factor: float,
    ) -> Score:
        """`batch` is this rank's `micro` as `move` put it on the device.

        The caller must multiply the loss by `loss_factor` and by nothing else before the backward pass.
        """
        targets = None
        if self.head and torch.is_tensor(tokens := micro.entries.get("targets")):
            # Found on the host, because the number of them decides the shapes.
            counts = (tokens.flatten() != IGNORED) & bool(micro.num_targets)
            counted = None if counts.all() else move(counts.nonzero().flatten())
            targets = Targets(batch["targets"], counted, loss_factor)
        raw = self.head.predicting(targets, forward) if self.head else forward()
        output = _ShardedOutput(raw, micro, batch, self)
        loss, metrics = loss_of(output, move(micro.whole.entries) if micro.whole else batch)
        output.is_plain.append(output.is_cross_entropy(loss))
        if self.head and isinstance(lazy := getattr(raw, "logits", raw), LazyLogits):
            loss = self.head.settle(lazy, targets, loss, is_plain=any(output.is_plain))

        num_targets = micro.num_targets if output.is_local else output.num_targets
        if not num_targets:
            # A mean over no targets is NaN, which must reach neither the gradients nor the reported loss.
            for leaf in tree_leaves(raw):
                if type(leaf) is torch.Tensor and leaf.grad_fn is not None:
                    leaf.register_hook(torch.zeros_like)
            return Score(loss.float().nan_to_num(0, 0, 0) * 0, {}, 0)
        if self.context.rank and not output.is_local:
            # Every context rank has the whole loss. Each needs its gradient, but the value counts once.
            return Score((loss - loss.detach()).float(), {}, 0)
        return Score(loss.float(), metrics, num_targets)


class _ShardedOutput(Output):
    def __init__(self, raw: Any, micro: MicroBatch, batch: Batch, scorer: Scorer) -> None:
        self._micro, self._whole, self._scorer = micro, micro.whole or micro, scorer
        super().__init__(raw, batch, self._whole.num_targets)
        self.is_local = False
        self.is_plain: list[bool] = []
        """Gets one item after the loss. Backward reads it, and must not keep this object's tensors alive."""
        self._sums: list[tuple[torch.Tensor, object]] = []

    def cross_entropy(self) -> torch.Tensor:
        total = -self._log_probs.sum()
        self._sums.append((total, total.grad_fn))
        return total

    def log_probs(self) -> torch.Tensor:
        # A copy, so that editing it cannot change what `cross_entropy` means.
        return self._log_probs.clone()

    @property
    def logits(self) -> torch.Tensor:
        return self._logits

    def local(self) -> LocalOutput:
        if isinstance(getattr(self.raw, "logits", self.raw), LazyLogits):
            raise LogitsNeeded("the objective reads them")
        self.is_local = True
        return LocalOutput(
            self.raw, self._batch, self._micro.num_targets, self._scorer.vocabulary.summed_loss
        )

    def is_cross_entropy(self, loss: torch.Tensor) -> bool:
        """An edit in place gives a tensor another node."""
        return any(loss is total and loss.grad_fn is node for total, node in self._sums)

    @cached_property
    def _logits(self) -> torch.Tensor:
        logits, vocabulary = super().logits, self._scorer.vocabulary
        if isinstance(logits, LazyLogits):
            raise LogitsNeeded("the objective reads them")
        if vocabulary.size:
            before = vocabulary.first_token
            logits = _join(
                F.pad(logits, (before, vocabulary.size - before - logits.size(-1))), vocabulary.axis
            )
        return self._whole_rows(logits)

    @cached_property
    def _log_probs(self) -> torch.Tensor:
        logits, vocabulary = super().logits, self._scorer.vocabulary
        rows = self._whole.entries["targets"].shape if self._micro.whole else logits.shape[:-1]
        check_targets(self._whole.entries, (*rows, vocabulary.size or logits.size(-1)))
        if isinstance(logits, LazyLogits):
            return self._whole_rows(logits.log_probs())
        is_plain = self.is_plain
        return self._whole_rows(vocabulary.log_probs(logits, self._batch["targets"], lambda: any(is_plain)))

    def _whole_rows(self, part: torch.Tensor) -> torch.Tensor:
        if self._micro.sources is not None:
            return part.index_select(1, self._batch["documents"].sources)
        axis = self._scorer.context
        if axis.size == 1:
            return part
        return _join(in_whole_rows(part, axis, self._whole.entries["token_positions"].size(1)), axis)


class _Join(torch.autograd.Function):
    """Adds up parts that are zero where other ranks have theirs. All ranks then get the same gradient."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, axis: Axis) -> torch.Tensor:
        return axis.all_reduce(part.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grads[0], None


_join: Callable[..., torch.Tensor] = _Join.apply
