"""Gives a loss the whole of an output that lies on several ranks, or whose logits were never stored."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import IGNORED, Batch, MicroBatch
from shardtrain.core.batches.columns import TEMPERATURE
from shardtrain.core.batches.output import LocalOutput, Output, check_targets
from shardtrain.core.batches.soft_targets import KEEPS_LOGITS, SOFT_TARGETS, KeptLogits, finite
from shardtrain.core.gradient import with_backward
from shardtrain.parallel.context.positions import in_whole_rows
from shardtrain.parallel.distillation import Distiller
from shardtrain.parallel.fused_head import FusedHead, Targets
from shardtrain.parallel.lazy_logits import LazyLogits, LogitsNeeded
from shardtrain.parallel.tensor.loss import Vocabulary
from shardtrain.parallel.tensor.region import all_reduce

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
        targets, soft, keeps = None, batch.get(SOFT_TARGETS), KEEPS_LOGITS in batch
        if (self.head or soft or keeps) and torch.is_tensor(tokens := micro.entries.get("targets")):
            # Found on the host, because the number of them decides the shapes.
            counts = (tokens.flatten() != IGNORED) & bool(micro.num_targets)
            counted = None if counts.all() else move(counts.nonzero().flatten())
            distiller = soft and Distiller(soft, self.vocabulary, batch["targets"].device)
            targets = Targets(batch["targets"], counted, loss_factor, distiller=distiller, keeps_states=keeps)
            targets.temperature = batch.get(TEMPERATURE, 1.0)
        # Before the forward pass, since the ranks may take different paths within it.
        with soft.teacher.gathered() if soft else nullcontext():
            raw = self.head.predicting(targets, forward) if self.head else forward()
            output = _ShardedOutput(raw, micro, batch, targets, self)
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
    def __init__(
        self, raw: Any, micro: MicroBatch, batch: Batch, targets: Targets | None, scorer: Scorer
    ) -> None:
        self._micro, self._whole, self._targets, self._scorer = micro, micro.whole or micro, targets, scorer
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

    def kept_logits(self) -> KeptLogits:
        logits, head, vocabulary = super().logits, self._scorer.head, self._scorer.vocabulary
        assert self._targets is not None
        size, split = vocabulary.size or logits.size(-1), (vocabulary.axis, vocabulary.first_token)
        if head and self._targets.states is not None and isinstance(logits, LazyLogits):
            return KeptLogits(self._targets.states.cpu(), size, *split, head.logits_of, head.gathered)
        return KeptLogits(finite(self._targets.of_counted(logits.flatten(0, -2))).cpu(), size, *split)

    def distillation(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        logits, targets, context = super().logits, self._targets, self._scorer.context
        assert targets is not None and targets.distiller is not None
        self._check_targets(logits)
        if isinstance(logits, LazyLogits):
            # The head has computed the gradient already, and backward has only to reach it.
            cross_entropy = carrier = -logits.log_probs().sum()
        else:
            tokens, rows = map(targets.of_counted, (targets.tokens.flatten(), logits.flatten(0, -2)))
            cross_entropy, carrier = targets.distiller.of_stored(finite(rows), tokens)
        own = torch.stack([targets.distiller.divergence, cross_entropy.detach()])
        divergence, cross_entropy = context.all_reduce(own)
        total = divergence + targets.distiller.soft.ce_weight * cross_entropy + (carrier - carrier.detach())
        self._sums.append((total, total.grad_fn))
        return total, divergence, cross_entropy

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
            after = vocabulary.size - before - logits.size(-1)
            logits = _join(F.pad(logits, (before, after)), vocabulary.axis)
        return self._whole_rows(logits)

    @cached_property
    def _log_probs(self) -> torch.Tensor:
        logits, vocabulary = super().logits, self._scorer.vocabulary
        self._check_targets(logits)
        if isinstance(logits, LazyLogits):
            return self._whole_rows(logits.log_probs())
        is_plain, logits = self.is_plain, self._tempered(logits)
        return self._whole_rows(vocabulary.log_probs(logits, self._batch["targets"], lambda: any(is_plain)))

    def _check_targets(self, logits: torch.Tensor) -> None:
        rows = self._whole.entries["targets"].shape if self._micro.whole else logits.shape[:-1]
        check_targets(self._whole.entries, (*rows, self._scorer.vocabulary.size or logits.size(-1)))

    def _whole_rows(self, part: torch.Tensor) -> torch.Tensor:
        if self._micro.sources is not None:
            return part.index_select(1, self._batch["documents"].sources)
        axis = self._scorer.context
        if axis.size == 1:
            return part
        return _join(in_whole_rows(part, axis, self._whole.entries["token_positions"].size(1)), axis)


def _join(part: torch.Tensor, axis: Axis) -> torch.Tensor:
    """Adds up parts that are zero where other ranks have theirs. All ranks then get the same gradient."""
    return with_backward(part, partial(all_reduce, axis=axis), lambda grad: grad)
