"""The passes on CUDA tensors, as CuPy RawKernels from kernels/cuda.

CuPy only compiles and launches. Memory and streams are torch's, and nothing here waits for the GPU.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardtrain.core.io.paths import shipped
from shardtrain.ops.backend import AdamStep, AdamTensors, Columns, GradScaling, Mask, SoftmaxRows, Tensors
from shardtrain.ops.dtypes import DTYPE_CODES
from shardtrain.ops.layer_kernels import Argument, FusedLayers, PlainLayers
from shardtrain.ops.table import Tables

OPTIONS = ("--std=c++17", "--fmad=false")  # no fused multiply-add: see kernels/common.h
_THREADS = 128  # kernels/cuda/access.cuh has the same
_LAYER_THREADS = 256  # and kernels/cuda/layers.cu this
_NORMS = {1.0: "one", 2.0: "two", float("inf"): "largest", None: "general"}
KERNELS = {
    "measure.cu": [f"{stage}_{norm}" for stage in ("measure", "join") for norm in _NORMS.values()],
    "scale.cu": ["scale"],
    "adamw.cu": ["adamw"],
    "cross_entropy.cu": ["cross_entropy"],
    "dropout.cu": ["dropout"],
    "layers.cu": ["rms_norm", "rms_norm_backward", "rms_norm_weight", "glu", "rotate"],
    "nf4.cu": ["dequantize_nf4"],
}


def source(file: str) -> str:
    return _with_includes(shipped("kernels") / "cuda" / file)


def _with_includes(path: Path) -> str:
    """Headers are pasted in, so that the text that keys CuPy's cache changes with them."""
    text = path.read_text(encoding="utf-8")
    return re.sub(r'(?m)^#include "(.+)"$', lambda match: _with_includes(path.parent / match[1]), text)


class CudaKernels:
    name = "cuda"

    def __init__(self, cupy: Any, device: torch.device) -> None:
        self._cupy = cupy
        self._device, self._tables = device, Tables(device)
        self.layers: PlainLayers = FusedLayers(self._launch_rows, sums_in_groups=True)
        self._kernels = {
            name: cupy.RawKernel(source(file), name, OPTIONS)
            for file, names in KERNELS.items()
            for name in names
        }

    def measure(self, tensors: Tensors, norm_type: float, scaling: GradScaling) -> torch.Tensor:
        table, num_rows, num_chunks = self._table([tensors])
        norm, p = _NORMS.get(norm_type, _NORMS[None]), np.float64(norm_type)
        partials = torch.empty(num_chunks, 4, dtype=torch.float64, device=self._device)
        record = torch.empty(3, dtype=torch.float64, device=self._device)
        self._launch(
            f"measure_{norm}", num_chunks, table, num_rows, p, np.float32(scaling.stored_limit), partials
        )
        threads = 32 * min(1 + num_chunks // 128, 32)
        self._launch(
            f"join_{norm}",
            1,
            partials,
            np.int64(num_chunks),
            p,
            np.float64(scaling.unscale),
            record,
            threads=threads,
        )
        return record

    def scale_(self, tensors: Tensors, scaling: GradScaling) -> None:
        table, num_rows, num_chunks = self._table([tensors])
        self._launch("scale", num_chunks, table, num_rows, *_scaling_arguments(scaling))

    def adamw_(self, tensors: AdamTensors, step: AdamStep, scaling: GradScaling) -> None:
        table, num_rows, num_chunks = self._table(tensors)
        self._launch(
            "adamw", num_chunks, table, num_rows, *_scaling_arguments(scaling), *map(np.float32, step)
        )

    def cross_entropy(self, rows: SoftmaxRows) -> None:
        logits, (height, width) = rows.logits, rows.logits.shape
        sizes = DTYPE_CODES[logits.dtype], logits.stride(0) * logits.itemsize, width
        vectors = (np.uint64(0) if vector is None else vector for vector in rows[1:5])
        arguments = logits, *map(np.int64, sizes), *vectors, *map(np.float32, rows.transform)
        # With wide blocks only a few rows are in progress at once, so they all fit in the L2 cache.
        self._launch("cross_entropy", height, *arguments, threads=32 * min(1 + width // 1024, 16))

    def dropout(self, rows: torch.Tensor, mask: Mask) -> torch.Tensor:
        result, (height, width) = torch.empty_like(rows), rows.shape
        sizes = map(np.int64, (width, DTYPE_CODES[rows.dtype]))
        numbers = map(np.int64, (mask.site, mask.first_column, mask.threshold))
        self._launch("dropout", height, *sizes, rows, result, mask.keys, *numbers, np.float32(mask.scale))
        return result

    def dequantize_nf4(self, packed: torch.Tensor, group: int, result: torch.Tensor) -> None:
        sizes = map(np.int64, (result.size(1), group.bit_length() - 1, DTYPE_CODES[result.dtype]))
        self._launch("dequantize_nf4", len(packed), np.int64(packed.size(1)), packed, *sizes, result)

    def _launch_rows(self, name: str, height: int, team: int, *arguments: Argument) -> None:
        assert height * team <= 2**32 - _LAYER_THREADS, "the kernels number their threads in 32 bits"
        typed = map(_typed, (height, team, *arguments))
        self._launch(name, -(-height * team // _LAYER_THREADS), *typed, threads=_LAYER_THREADS)

    def _table(self, columns: Columns) -> tuple[torch.Tensor, np.int64, int]:
        rows, num_chunks = self._tables.of(columns)
        stream = torch.cuda.current_stream(self._device).cuda_stream
        return _uploaded(rows.tobytes(), self._device, stream), np.int64(len(rows)), num_chunks

    def _launch(
        self, name: str, blocks: int, *arguments: torch.Tensor | np.generic, threads: int = _THREADS
    ) -> None:
        """CuPy does not check arguments, so each is a NumPy scalar of exactly the kernel's type."""
        if blocks == 0:  # CuPy would launch one block even for an empty grid.
            return
        packed = tuple(
            np.uint64(each.data_ptr()) if isinstance(each, torch.Tensor) else each for each in arguments
        )
        cuda = self._cupy.cuda
        with (
            cuda.Device(self._device.index),
            cuda.Stream.from_external(torch.cuda.current_stream(self._device)),
        ):
            self._kernels[name]((blocks,), (threads,), packed)


@lru_cache(maxsize=1024)
def _uploaded(table: bytes, device: torch.device, stream: int) -> torch.Tensor:
    """A cached device copy of a table. Buckets keep their addresses, so most steps upload nothing.

    A copy is used only on the stream that made it, so stream order keeps it valid even after it is evicted.
    CUDA stages pageable memory before it returns, so the host's table need not outlive this call.
    """
    return torch.frombuffer(bytearray(table), dtype=torch.int64).to(device, non_blocking=True)


def _scaling_arguments(scaling: GradScaling) -> tuple[torch.Tensor | np.generic, ...]:
    clip = scaling.clip
    either = (np.float32(1), clip) if isinstance(clip, torch.Tensor) else (np.float32(clip), np.uint64(0))
    return np.float32(scaling.unscale), np.float32(scaling.limit), *either


def _typed(argument: Argument) -> torch.Tensor | np.generic:
    if isinstance(argument, torch.Tensor):
        return argument
    if argument is None:
        return np.uint64(0)
    return np.float32(argument) if isinstance(argument, float) else np.int64(argument)
