"""The output layer and the cross-entropy as one operation, so that the full logits never exist.

It takes the counted positions a chunk at a time, and computes each chunk's gradients while its logits are
at hand, which is still in the forward pass. So it must be told what the loss will be multiplied by.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from shardtrain import ops
from shardtrain.core import scratch
from shardtrain.core.compiling import uncompiled
from shardtrain.core.gradient import ALIGNMENT, Gradient, Product, aligned_parts
from shardtrain.core.layout import Layout
from shardtrain.parallel.lazy_logits import LazyLogits, LogitsNeeded
from shardtrain.parallel.tensor.loss import Vocabulary

log = logging.getLogger(__name__)

# The logits in a chunk. Each chunk reads the whole weight and its gradient, so it must not be too small.
_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**27}
_FEWEST_ROWS = 256


@dataclass(frozen=True)
class Targets:
    tokens: torch.Tensor
    """[B, T], as the objective has them."""
    counted: torch.Tensor | None
    """The flat positions that count, or None if all do."""
    loss_factor: float
    """What the summed loss is multiplied by before the backward pass."""


class FusedHead:
    sink: Callable[[nn.Parameter, Gradient], None]
    """Takes the weight's gradient, during the forward pass."""

    def __init__(self, layer: nn.Linear, vocabulary: Vocabulary, device_type: str) -> None:
        self._layer, self._vocabulary = layer, vocabulary
        # From the whole vocabulary, so that all tensor ranks cut the same chunks.
        self._chunk_rows = (
            _CHUNK_LOGITS[device_type] * vocabulary.axis.size // Layout.of(layer.weight).shape[0]
        )
        self._unfused = layer.forward
        self._transform: ops.LogitTransform | None = None
        self._targets: Targets | None = None
        self._is_rehearsing, self._calls_rehearsed = False, 0
        layer.forward = self._forward  # type: ignore[method-assign]

    def rehearse(self, forward_and_score: Callable[[], object]) -> None:
        """Learns from one pass, in which the head computes nothing, what the model does to its logits."""
        self._is_rehearsing, self._calls_rehearsed = True, 0
        try:
            forward_and_score()
        except LogitsNeeded as use:
            log.info(f"The logits are computed in full, because the model uses {use}.")
        finally:
            self._is_rehearsing = False

    @contextmanager
    def predicting(self, targets: Targets) -> Iterator[None]:
        """Wraps a forward pass, whose logits then go to `summed_loss` and nowhere else."""
        self._targets = targets
        try:
            yield
        finally:
            self._targets = None

    def summed_loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if not isinstance(logits, LazyLogits):
            return self._vocabulary.summed_loss(logits, targets)
        if self._is_rehearsing:
            self._transform = logits.transform()
        assert logits.transform() == self._transform, "the model changed how it scales its logits"
        return logits.loss()

    @uncompiled
    def _forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        if self._is_rehearsing:
            self._calls_rehearsed += 1
            if self._calls_rehearsed > 1:
                raise LogitsNeeded("its output layer twice")
            loss = input.new_zeros((), dtype=torch.float32)
        elif self._transform is None or self._targets is None:
            return self._unfused(input)
        else:
            compute = partial(self._compute, self._targets, self._transform, torch.is_grad_enabled())
            loss = _Precomputed.apply(compute, input, weight, bias)  # type: ignore[no-untyped-call]
        # It has one element, because the planner counts every meta tensor as memory.
        return LazyLogits.of(loss, torch.empty((), device="meta").expand(*input.shape[:-1], len(weight)))

    def _compute(
        self, targets: Targets, transform: ops.LogitTransform, trains: bool, x: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """The summed loss, and the gradients of the input and the bias. Shapes: N counted positions."""
        weight, bias, counted = self._layer.weight, self._layer.bias, targets.counted
        every, columns = x.reshape(-1, x.size(-1)), self._vocabulary.columns(targets.tokens.flatten())
        inputs, columns = (
            (every, columns) if counted is None else (every[counted], columns[counted])
        )  # [N, C]
        losses = inputs.new_empty(len(inputs), dtype=torch.float32)
        input_grads = torch.empty_like(inputs) if trains and x.requires_grad else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if trains and bias is not None else None

        num_chunks = max(-(-len(inputs) // max(self._chunk_rows, _FEWEST_ROWS)), 1)
        height, width, parts = (
            max(-(-len(inputs) // num_chunks), 1),
            len(weight),
            aligned_parts(len(weight), x),
        )
        # Matmuls are fastest when each row of their result starts on an aligned address.
        buffer = scratch.empty([height, width + -width % ALIGNMENT], x.dtype, x.device)[:, :width]
        factors = torch.full([height], targets.loss_factor, dtype=torch.float32, device=x.device)
        for rows in (slice(start, start + height) for start in range(0, len(inputs), height)):
            chunk = inputs[rows]
            logits = buffer[: len(chunk)]
            for part in parts:
                torch.mm(chunk, weight[part].T, out=logits[:, part])
            if bias is not None:
                logits += bias
            losses[rows] = self._vocabulary.losses_(
                logits, columns[rows], transform, factors[: len(chunk)] if trains else None
            )
            # `logits` now holds their gradient.
            for number, part in enumerate(parts if input_grads is not None else ()):
                assert input_grads is not None
                input_grads[rows].addmm_(logits[:, part], weight[part], beta=min(number, 1))
            if trains and weight.requires_grad:
                self.sink(cast(nn.Parameter, weight), Product(logits, chunk))
            if bias_grad is not None:
                bias_grad += logits.sum(0, dtype=torch.float32)
        if input_grads is not None and counted is not None:
            input_grads = torch.zeros_like(every).index_copy_(0, counted, input_grads)
        return losses.sum(), None if input_grads is None else input_grads.view(x.shape), bias_grad


class _Precomputed(torch.autograd.Function):
    """The weight is an argument so that autograd still announces when its gradient is complete."""

    @staticmethod
    def forward(
        ctx: Any, compute: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> Any:
        loss, *gradients = compute(x)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input_grads, bias_grad = ctx.saved_tensors
        return None, input_grads, None, bias_grad
