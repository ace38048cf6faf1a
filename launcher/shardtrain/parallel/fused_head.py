"""The output layer and the softmax as one operation, so that the full logits never exist.

It takes the counted positions a chunk at a time, and gives their targets' log-probabilities. The backward
pass computes each chunk's logits again, which suits any loss. A loss that is just the summed cross-entropy
is spared that: its gradient is known beforehand, so it is computed while the logits are first at hand.
So is that of distillation.

Shapes: N counted positions; C channels; V tokens on this rank.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from shardtrain import lora, ops
from shardtrain.core import scratch
from shardtrain.core.compiling import uncompiled
from shardtrain.core.gradient import ALIGNMENT, Function, Gradient, Product, aligned_parts
from shardtrain.core.layout import Layout
from shardtrain.parallel.distillation import Distiller
from shardtrain.parallel.lazy_logits import LazyLogits, LogitsNeeded
from shardtrain.parallel.tensor.loss import Vocabulary

log = logging.getLogger(__name__)

# The logits in a chunk. Each chunk reads the whole weight and its gradient, so it must not be too small.
_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**27}
_FEWEST_ROWS = 256


@dataclass
class Targets:
    tokens: torch.Tensor
    """[B, T], as the objective has them."""
    counted: torch.Tensor | None
    """The flat positions that count, or None if all do."""
    loss_factor: float
    """What the summed loss is multiplied by before the backward pass."""
    is_plain: bool = False
    """The loss has turned out to be the one whose gradient is known beforehand, and nothing else."""
    distiller: Distiller | None = None
    """If set, that loss is distillation's, and not the summed cross-entropy."""
    keeps_states: bool = False
    states: torch.Tensor | None = None
    """[N, C]: with `keeps_states`, the head's input, from which it then computes nothing."""
    temperature: float = 1.0

    def tempered(self, transform: ops.LogitTransform) -> ops.LogitTransform:
        return ops.LogitTransform(transform.scale / self.temperature, transform.cap / self.temperature)

    def of_counted(self, flat: torch.Tensor) -> torch.Tensor:
        return flat if self.counted is None else flat[self.counted]

    def of_all(self, values: torch.Tensor) -> torch.Tensor:
        """[B, T, ...], with zeros where the targets do not count."""
        if self.counted is not None:
            every = values.new_zeros(self.tokens.numel(), *values.shape[1:])
            values = every.index_copy_(0, self.counted, values)
        return values.view(*self.tokens.shape, *values.shape[1:])


class FusedHead:
    sink: Callable[[nn.Parameter, Gradient], None]
    """Takes the weight's gradient, and must write it at once."""

    def __init__(self, layer: nn.Linear, vocabulary: Vocabulary, device_type: str) -> None:
        self.layer, self.vocabulary = layer, vocabulary
        # From the whole vocabulary, so that all tensor ranks cut the same chunks.
        rows = _CHUNK_LOGITS[device_type] * vocabulary.axis.size // Layout.of(layer.weight).shape[0]
        self.chunk_rows = max(rows, _FEWEST_ROWS)
        self.transform: ops.LogitTransform | None = None
        """What the model does to its logits. With None they are computed in full."""
        self.expects_plain_loss = True
        self.gathered: Callable[[], AbstractContextManager[object]] = nullcontext
        """Within it, `logits_of` can read the weights."""
        self._targets: Targets | None = None
        self._is_dry, self._dry_calls = False, 0

    def dry_run(self, forward_and_score: Callable[[], object]) -> None:
        """Learns from one pass, in which the head computes nothing, what becomes of the logits."""
        self._is_dry, self._dry_calls = True, 0
        try:
            forward_and_score()
        except LogitsNeeded as needed:
            self.transform = None
            log.info(f"The logits are computed in full, because {needed.reason}.")
        finally:
            self._is_dry = False

    def predicting(self, targets: Targets | None, forward: Callable[[], Any]) -> Any:
        """Runs a forward pass, whose logits must then go to `settle`."""
        self._targets = targets
        try:
            return forward()
        finally:
            self._targets = None

    def settle(
        self, logits: LazyLogits, targets: Targets | None, loss: torch.Tensor, *, is_plain: bool
    ) -> torch.Tensor:
        """Takes note of what the loss was, and returns the one to start the backward pass from."""
        assert targets is not None
        if self._is_dry:
            self.transform = logits.transform()
        assert logits.transform() == self.transform, "the model changed how it scales its logits"
        assert is_plain or not (targets.distiller and torch.is_grad_enabled()), "its gradient is computed"
        targets.is_plain = is_plain
        self.expects_plain_loss &= is_plain
        # Backward must reach the head even if the loss does not use it, to take back what was expected.
        return loss if is_plain else loss + logits.log_probs()[:0].sum()

    def logits_of(self, states: torch.Tensor) -> torch.Tensor:
        """From [N, C] to [N, V], outside the model's forward pass and with no gradient."""
        assert self.transform is not None
        weight = self.layer.weight
        logits = _project(states, weight, self.layer.bias, _buffer(len(states), len(weight), states))
        return self.transform.applied_(logits)

    @uncompiled
    def forward(self, unfused: Callable[[torch.Tensor], torch.Tensor], input: torch.Tensor) -> torch.Tensor:
        weight, targets = self.layer.weight, self._targets
        if targets is not None and (self._is_dry or (targets.keeps_states and self.transform is not None)):
            self._dry_calls += self._is_dry
            if self._dry_calls > 1:
                raise LogitsNeeded("the model uses its output layer twice")
            if targets.keeps_states:
                targets.states = targets.of_counted(input.flatten(0, -2))
            log_probs = input.new_zeros(input.shape[:-1], dtype=torch.float32)
        elif targets is not None and self.transform is not None:
            is_known = self.expects_plain_loss or targets.distiller
            early = targets.loss_factor if is_known and torch.is_grad_enabled() else 0.0
            added_rows = lora.own_rows(self.layer) if lora.has_rows(self.layer) else (None, None)
            log_probs = _LogProbs.apply(self, targets, early, input, weight, self.layer.bias, *added_rows)
        else:
            return unfused(input)
        # It has one element, because the planner counts every meta tensor as memory.
        return LazyLogits.of(log_probs, torch.empty((), device="meta").expand(*input.shape[:-1], len(weight)))


def _buffer(height: int, width: int, like: torch.Tensor) -> torch.Tensor:
    # Matmuls are fastest when each row of their result starts on an aligned address.
    return scratch.empty([height, width + -width % ALIGNMENT], like.dtype, like.device)[:, :width]


def _project(inputs: torch.Tensor, weight: torch.Tensor, bias: Any, buffer: torch.Tensor) -> torch.Tensor:
    logits = buffer[: len(inputs)]
    for part in aligned_parts(len(weight), inputs):
        torch.mm(inputs, weight[part].T, out=logits[:, part])
    return logits if bias is None else logits.add_(bias)


class _Sweep:
    """One pass over the chunks, and the gradients that it adds up."""

    def __init__(self, head: FusedHead, targets: Targets, x: torch.Tensor, *weights: Any) -> None:
        """`weights` are the weight, the bias, and the places and values of LoRA's added rows, if any."""
        self._head, self._targets = head, targets
        self._weight, self._bias, self._places, self._added = weights
        self._inputs = targets.of_counted(x.reshape(-1, x.size(-1)))  # [N, C]
        self.columns = targets.of_counted(head.vocabulary.columns(targets.tokens.flatten()))
        self._parts, self._input_needs_grad = aligned_parts(len(self._weight), x), x.requires_grad
        self._input_grads: torch.Tensor | None = None
        self._bias_grad: torch.Tensor | None = None
        self._added_grad: torch.Tensor | None = None

    def chunks(self, *, with_gradients: bool) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each chunk's rows and logits. `with_gradients`, the caller writes their gradient over them."""
        inputs, weight, bias = self._inputs, self._weight, self._bias
        if with_gradients and self._input_needs_grad:
            self._input_grads = torch.empty_like(inputs)
        if with_gradients and bias is not None and bias.requires_grad:
            self._bias_grad = torch.zeros_like(bias, dtype=torch.float32)
        if with_gradients and self._added is not None:
            self._added_grad = torch.zeros_like(self._added, dtype=torch.float32)
        num_chunks = max(-(-len(inputs) // self._head.chunk_rows), 1)
        height = max(-(-len(inputs) // num_chunks), 1)
        buffer = _buffer(height, len(weight), inputs)
        for start in range(0, len(inputs), height):
            rows = slice(start, start + height)
            logits = _project(inputs[rows], weight, bias, buffer)
            if self._added is not None:
                logits.index_add_(1, self._places, inputs[rows] @ self._added.T)
            yield rows, logits
            if with_gradients:
                self._pass_back(rows, logits)

    def gradients(self) -> tuple[torch.Tensor | None, ...]:
        """Of the input, the bias and the added rows."""
        input_grads = None if self._input_grads is None else self._targets.of_all(self._input_grads)
        return input_grads, self._bias_grad, self._added_grad

    def _pass_back(self, rows: slice, logit_grads: torch.Tensor) -> None:
        if self._input_grads is not None:
            for number, part in enumerate(self._parts):
                self._input_grads[rows].addmm_(logit_grads[:, part], self._weight[part], beta=min(number, 1))
        if self._weight.requires_grad:
            parameter = cast(nn.Parameter, self._head.layer.weight)
            self._head.sink(parameter, Product(logit_grads, self._inputs[rows]))
        if self._bias_grad is not None:
            self._bias_grad += logit_grads.sum(0, dtype=torch.float32)
        if self._added_grad is not None:
            own = logit_grads.index_select(1, self._places)
            self._added_grad += own.T @ self._inputs[rows]
            if self._input_grads is not None:
                self._input_grads[rows].addmm_(own, self._added)


class _LogProbs(Function):
    """`early` is the weight of each token's cross-entropy whose gradient the forward pass computes.

    The weight is an argument so that autograd still announces when its gradient is complete.
    """

    @staticmethod
    def forward(ctx: Any, head: FusedHead, targets: Targets, early: float, *operands: Any) -> torch.Tensor:
        assert head.transform is not None
        sweep = _Sweep(head, targets, *operands)
        log_totals, picked = torch.empty(2, len(sweep.columns), device=sweep.columns.device)
        weights = torch.full_like(picked, early)
        for rows, logits in sweep.chunks(with_gradients=bool(early)):
            columns = sweep.columns[rows]
            log_totals[rows], picked[rows] = (
                targets.distiller.statistics(logits, rows.start, columns, head.transform, early)
                if targets.distiller
                else head.vocabulary.statistics(
                    logits, columns, targets.tempered(head.transform), weights[rows] if early else None
                )
            )
        ctx.head, ctx.targets, ctx.early = head, targets, early
        ctx.save_for_backward(*operands, log_totals, *sweep.gradients())
        return targets.of_all(picked - log_totals).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *operands, log_totals, input_grads, bias_grad, added_grad = ctx.saved_tensors
        if not (ctx.early and ctx.targets.is_plain):
            sweep = _Sweep(ctx.head, ctx.targets, *operands)
            weights = -ctx.targets.of_counted(grad.flatten()) - ctx.early
            for rows, logits in sweep.chunks(with_gradients=True):
                columns, transform = sweep.columns[rows], ctx.targets.tempered(ctx.head.transform)
                ops.softmax_gradient_(logits, columns, transform, weights[rows], log_totals[rows])
            input_grads, bias_grad, added_grad = (
                late if early is None else early + late
                for early, late in zip((input_grads, bias_grad, added_grad), sweep.gradients(), strict=True)
            )
        return None, None, None, input_grads, None, bias_grad, None, added_grad
