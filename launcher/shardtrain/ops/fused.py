"""The kernels that work row by row. They take the same arguments on the host and on a GPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from shardtrain.ops.backend import DTYPE_CODES, Activation, Mask, SoftmaxRows
from shardtrain.ops.reference import Backend

Argument = Tensor | int | float | np.float64 | bytes | None
"""Passed as an address, an int64, a float, a double, the address of a struct or a null pointer.

Nothing checks them against the kernel's signature, so an int must never stand for a float.
"""

THREADS = 128  # kernels/cuda/access.cuh has the same
_PACK_BYTES, _LARGEST_TEAM = 16, 256


class FusedBackend(Backend):
    """A subclass launches the kernels. This class only allocates their results, as the planner needs."""

    rows_per_sum: int | None = None
    """How many rows of a norm's weight gradient are added in one partial sum. None is all of them."""

    def _launch(self, name: str, height: int, *arguments: Argument, threads: int = THREADS) -> None:
        """Runs a kernel on `height` rows. A GPU gives each a block of `threads`."""

    def _launch_teams(self, name: str, height: int, team: int, *arguments: Argument) -> None:
        """For kernels/cuda/layers.cu, where a GPU gives each row a `team` of threads within a block."""
        self._launch(name, height, *arguments)

    def cross_entropy(self, rows: SoftmaxRows) -> None:
        logits, (height, width) = rows.logits, rows.logits.shape
        sizes = DTYPE_CODES[logits.dtype], logits.stride(0) * logits.itemsize, width
        arguments = logits, *sizes, *rows[1:5], *map(float, rows.transform)
        # With wide blocks only a few rows are in progress at once, so they all fit in the L2 cache.
        self._launch("cross_entropy", height, *arguments, threads=32 * min(1 + width // 1024, 16))

    def dropout(self, rows: Tensor, mask: Mask) -> Tensor:
        result, (height, width) = torch.empty_like(rows), rows.shape
        numbers = mask.site, mask.first_column, mask.threshold, mask.scale
        self._launch("dropout", height, width, DTYPE_CODES[rows.dtype], rows, result, mask.keys, *numbers)
        return result

    def dequantize_nf4(self, packed: Tensor, group: int, result: Tensor) -> None:
        sizes = result.size(1), group.bit_length() - 1, DTYPE_CODES[result.dtype]
        self._launch("dequantize_nf4", len(packed), packed.size(1), packed, *sizes, result)

    def rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        dense = x.contiguous()
        total, result = x if residual is None else torch.empty_like(dense), torch.empty_like(dense)
        operands = dense, _dense(residual), weight.contiguous(), total, result
        self._launch_teams("rms_norm", *_by_row(x, _norm_team(x)), *operands, eps, offset)
        return result, total

    def rms_norm_backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, sum_grad: Tensor | None, eps: float, offset: float
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        x, grad, (rows, *sizes) = x.contiguous(), grad.contiguous(), _by_row(x, _norm_team(x))
        result, scales = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)
        operands = x, weight.contiguous(), grad, _dense(sum_grad), result, scales
        self._launch_teams("rms_norm_backward", rows, *sizes, *operands, eps, offset)

        def of_weight() -> Tensor:
            group = self.rows_per_sum or rows
            sums = scales.new_empty(-(-rows // group), len(weight))
            _, *sizes = _by_row(x, _packs(x, len(weight)))
            self._launch_teams("rms_norm_weight", len(sums), *sizes, rows, group, x, grad, scales, sums)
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
        self._launch_teams("glu", *sizes, gate, gate.stride(0), up, up.stride(0), *rest)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
        x, (samples, heads, length, channels), width = _with_dense_rows(x), x.shape, cos.size(-1)
        steps = length * heads * channels, channels, heads * channels, 1
        result = x.new_empty_strided(x.shape, steps)
        if width < channels:
            result[..., width:] = x[..., width:]
        sizes = samples * length, heads * _packs(x, width // 2), width, DTYPE_CODES[x.dtype]
        tables = cos.contiguous(), sin.contiguous(), len(cos) * length
        self._launch_teams(
            "rotate", *sizes, length, heads, channels, x, *x.stride()[:3], *tables, result, int(backward)
        )
        return result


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
