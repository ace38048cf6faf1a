"""What a back end is asked to do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from shardtrain.ops.layer_kernels import PlainLayers

Tensors = Sequence[torch.Tensor]
Columns = Sequence[Tensors | None]
"""Lists of equal length, whose nth tensors have equal sizes. Only the first list is never None."""


@dataclass(frozen=True)
class GradScaling:
    """The effective gradient is clamp(g × unscale, ±clamp) × clip. With no clamp, the factors act as one."""

    unscale: float = 1.0
    clamp: float | None = None
    clip: torch.Tensor | float = 1.0
    """The clipping factor. If it is a tensor it is 0-dim float32, and the host never reads it from a GPU."""

    @property
    def limit(self) -> float:
        """The clamp as the kernels take it, where infinity means none."""
        return _within_fp32(math.inf if self.clamp is None else self.clamp)

    @property
    def stored_limit(self) -> float:
        """The same bound on gradients that are not yet unscaled."""
        return _within_fp32(self.limit / self.unscale if self.unscale else math.inf)


def _within_fp32(bound: float) -> float:
    return bound if bound <= torch.finfo(torch.float32).max else math.inf


class AdamStep(NamedTuple):
    """One update's coefficients, in the order of the kernels' struct."""

    decay: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    root_correction: float
    eps: float
    step_size: float
    alpha: float


class AdamTensors(NamedTuple):
    """One update's lists, in the order of the kernels' columns."""

    masters: Tensors
    grads: Tensors
    exp_avgs: Tensors
    exp_avg_sqs: Tensors
    weights: Tensors | None
    slows: Tensors | None


class LogitTransform(NamedTuple):
    """The softmax sees cap × tanh(scale × logit / cap), or with a cap of 0, scale × logit."""

    scale: float = 1.0
    cap: float = 0.0

    def applied_(self, logits: torch.Tensor) -> torch.Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class SoftmaxRows(NamedTuple):
    """The rows of one softmax call. Every field but `logits` is a contiguous vector, with one entry a row."""

    logits: torch.Tensor
    targets: torch.Tensor
    log_totals: torch.Tensor
    picked: torch.Tensor | None
    """Where to write the targets' logits. If it is None, `log_totals` is an input and not an output."""
    weights: torch.Tensor | None
    """Each row's weight in the loss. If they are given, the gradient overwrites the logits."""
    transform: LogitTransform


class Mask(NamedTuple):
    """Which elements dropout keeps. kernels/common.h has the arithmetic."""

    keys: torch.Tensor
    """One int64 a row: its identity in the low half, and the number of its first column in the high half."""
    site: int
    """32 bits that stand for the seed and the place in the model."""
    first_column: int
    rate: float

    @property
    def threshold(self) -> int:
        """An element is kept if its 32 random bits come to this or more."""
        return min(round(self.rate * 2**32), 2**32 - 1)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0


class Backend(Protocol):
    """Runs the passes on one device. Lists are not empty."""

    name: str
    layers: PlainLayers

    def measure(self, tensors: Tensors, norm_type: float, scaling: GradScaling) -> torch.Tensor: ...

    def scale_(self, tensors: Tensors, scaling: GradScaling) -> None: ...

    def adamw_(self, tensors: AdamTensors, step: AdamStep, scaling: GradScaling) -> None: ...

    def cross_entropy(self, rows: SoftmaxRows) -> None: ...

    def dropout(self, rows: torch.Tensor, mask: Mask) -> torch.Tensor: ...

    def dequantize_nf4(self, packed: torch.Tensor, group: int, result: torch.Tensor) -> None: ...


class Unavailable(Exception):
    """A fused back end cannot run here. The message is one line with the cause and the fix."""


class Irregular(Exception):
    """A fused back end was given a tensor that is strided, elsewhere or of another dtype. Nothing changed."""
