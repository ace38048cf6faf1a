"""What the layers of layers.py ask of a back end: in plain torch, and as launches of the fused kernels."""

from collections.abc import Callable
from enum import Enum
from math import pi, sqrt

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.ops.dtypes import DTYPE_CODES

Argument = Tensor | int | float | None
Launch = Callable[..., None]
"""Takes a kernel's name, its rows, a GPU's threads for each row, and then each Argument."""

_PACK_BYTES, _LARGEST_TEAM, _ROWS_PER_SUM = 16, 256, 32


class Activation(Enum):
    """x × sigmoid(a x + b x³), by its a and b."""

    SILU = 1.0, 0.0
    GELU_TANH = 2 * sqrt(2 / pi), 0.044715 * 2 * sqrt(2 / pi)

    def __call__(self, x: Tensor) -> Tensor:
        return F.silu(x) if self is Activation.SILU else F.gelu(x, approximate="tanh")

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        (linear, cubic), square = self.value, x * x
        share = (x * (linear + cubic * square)).sigmoid()
        return grad * (share + share * (1 - share) * x * (linear + 3 * cubic * square))


class PlainLayers:
    """The definition. It computes in fp32 or more, and rounds each result once."""

    def rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        """The result, and what it is the norm of."""
        total = x if residual is None else x + residual
        return (_wide(total) * _scale(total, eps)).mul_(_wide(weight) + offset).to(x.dtype), total

    def rms_norm_backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, sum_grad: Tensor | None, eps: float, offset: float
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """The input's gradient, and a way to get the weight's."""
        scale = _scale(x, eps)
        normed, weighted = _wide(x) * scale, grad * (_wide(weight) + offset)
        found = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)).mul_(scale)
        found = found if sum_grad is None else found.add_(sum_grad)
        return found.to(x.dtype), lambda: (normed * grad).reshape(-1, len(weight)).sum(0)

    def glu(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return activation(_wide(gate)).mul_(up).to(gate.dtype)

    def glu_backward(
        self, gate: Tensor, up: Tensor, grad: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        wide = _wide(gate)
        of_gate = activation.backward(_wide(grad) * up, wide)
        return of_gate.to(gate.dtype), (activation(wide) * grad).to(gate.dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
        half = cos.size(-1) // 2
        cos, sin = cos[:, None], torch.cat([-sin[..., :half], sin[..., half:]], -1)[:, None]
        turning, result = _wide(x[..., : 2 * half]), x.clone()
        crossed = (turning * sin).roll(half, -1) if backward else turning.roll(half, -1) * sin
        result[..., : 2 * half] = turning * cos + crossed
        return result


class FusedLayers(PlainLayers):
    """The host's and the GPU's kernels take the same arguments, which kernels/cuda/layers.cu describes."""

    def __init__(self, launch: Launch, *, sums_in_groups: bool) -> None:
        self._launch, self._sums_in_groups = launch, sums_in_groups

    def rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        dense = x.contiguous()
        total, result = x if residual is None else torch.empty_like(dense), torch.empty_like(dense)
        operands = dense, _dense(residual), weight.contiguous(), total, result
        self._launch("rms_norm", *_by_row(x, _norm_team(x)), *operands, eps, offset)
        return result, total

    def rms_norm_backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, sum_grad: Tensor | None, eps: float, offset: float
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        x, grad, (rows, *sizes) = x.contiguous(), grad.contiguous(), _by_row(x, _norm_team(x))
        result, scales = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)
        operands = x, weight.contiguous(), grad, _dense(sum_grad), result, scales
        self._launch("rms_norm_backward", rows, *sizes, *operands, eps, offset)

        def of_weight() -> Tensor:
            group = _ROWS_PER_SUM if self._sums_in_groups else rows
            sums = scales.new_empty(-(-rows // group), len(weight))
            _, *sizes = _by_row(x, _packs(x, len(weight)))
            self._launch("rms_norm_weight", len(sums), *sizes, rows, group, x, grad, scales, sums)
            return sums.sum(0)

        return result, of_weight

    def glu(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        result = gate.new_empty(gate.shape)
        self._glu(gate, up, None, result, None, *activation.value)
        return result

    def glu_backward(
        self, gate: Tensor, up: Tensor, grad: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        results = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
        self._glu(gate, up, grad.contiguous(), *results, *activation.value)
        return results

    def _glu(self, gate: Tensor, up: Tensor, *rest: Argument) -> None:
        # The two halves of one product's output are read where they are.
        gate, up = (_with_dense_rows(x.reshape(-1, x.size(-1))) for x in (gate, up))
        sizes = _by_row(gate, _packs(gate, gate.size(1)))
        self._launch("glu", *sizes, gate, gate.stride(0), up, up.stride(0), *rest)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
        x, (samples, heads, length, channels), width = _with_dense_rows(x), x.shape, cos.size(-1)
        steps = length * heads * channels, channels, heads * channels, 1
        result = x.new_empty_strided(x.shape, steps)
        if width < channels:
            result[..., width:] = x[..., width:]
        sizes = samples * length, heads * _packs(x, width // 2), width, DTYPE_CODES[x.dtype]
        tables = cos.contiguous(), sin.contiguous(), len(cos) * length
        self._launch(
            "rotate", *sizes, length, heads, channels, x, *x.stride()[:3], *tables, result, int(backward)
        )
        return result


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _scale(x: Tensor, eps: float) -> Tensor:
    return (_wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _by_row(x: Tensor, team: int) -> tuple[int, int, int, int]:
    return x.numel() // x.size(-1), team, x.size(-1), DTYPE_CODES[x.dtype]


def _packs(x: Tensor, width: int) -> int:
    return -(-width * x.itemsize // _PACK_BYTES)


def _norm_team(x: Tensor) -> int:
    """A power of two, so that the threads of a row can add their sums."""
    return min(1 << (_packs(x, x.size(-1)) - 1).bit_length(), _LARGEST_TEAM)
