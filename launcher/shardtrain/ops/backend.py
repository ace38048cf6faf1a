"""The arguments of the kernels, and the errors of a fused back end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
import torch.nn.functional as F

# kernels/common.h has the same codes.
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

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
    return float(bound) if bound <= torch.finfo(torch.float32).max else math.inf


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
        return 1 / (1 - float(self.rate)) if self.rate < 1 else 0.0


class Activation(Enum):
    """x × sigmoid(a x + b x³), by its a and b."""

    SILU = 1.0, 0.0
    GELU_TANH = 2 * math.sqrt(2 / math.pi), 0.044715 * 2 * math.sqrt(2 / math.pi)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.silu(x) if self is Activation.SILU else F.gelu(x, approximate="tanh")

    def backward(self, grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        (linear, cubic), square = self.value, x * x
        share = (x * (linear + cubic * square)).sigmoid()
        return grad * (share + share * (1 - share) * x * (linear + 3 * cubic * square))


class Unavailable(Exception):
    """A fused back end cannot run here. The message is one line with the cause and the fix."""


class Irregular(Exception):
    """A fused back end was given a tensor that is strided, elsewhere or of another dtype. Nothing changed."""
