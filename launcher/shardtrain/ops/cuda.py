"""The kernels on CUDA tensors, as CuPy RawKernels from kernels/cuda.

CuPy only compiles and launches. Memory and streams are torch's, and nothing here waits for the GPU.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardtrain.core.io.paths import shipped
from shardtrain.ops.backend import AdamStep, AdamTensors, Columns, GradScaling, Tensors
from shardtrain.ops.fused import THREADS, Argument, FusedBackend
from shardtrain.ops.table import Tables

OPTIONS = ("--std=c++17", "--fmad=false")  # no fused multiply-add: see kernels/common.h
_LAYER_THREADS = 256  # kernels/cuda/layers.cu has the same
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


class CudaKernels(FusedBackend):
    name, rows_per_sum = "cuda", 32

    def __init__(self, cupy: Any, device: torch.device) -> None:
        self._cupy, self._device, self._tables = cupy, device, Tables(device)
        self._kernels = {
            name: cupy.RawKernel(source(file), name, OPTIONS)
            for file, names in KERNELS.items()
            for name in names
        }

    def measure(self, tensors: Tensors, norm_type: float, scaling: GradScaling) -> torch.Tensor:
        num_chunks, table, num_rows = self._table([tensors])
        norm, p = _NORMS.get(norm_type, _NORMS[None]), np.float64(norm_type)
        partials = torch.empty(num_chunks, 4, dtype=torch.float64, device=self._device)
        record = torch.empty(3, dtype=torch.float64, device=self._device)
        self._launch(f"measure_{norm}", num_chunks, table, num_rows, p, scaling.stored_limit, partials)
        unscale, threads = np.float64(scaling.unscale), 32 * min(1 + num_chunks // 128, 32)
        self._launch(f"join_{norm}", 1, partials, num_chunks, p, unscale, record, threads=threads)
        return record

    def scale_(self, tensors: Tensors, scaling: GradScaling) -> None:
        self._launch("scale", *self._table([tensors]), *_scaling_arguments(scaling))

    def adamw_(self, tensors: AdamTensors, step: AdamStep, scaling: GradScaling) -> None:
        self._launch("adamw", *self._table(tensors), *_scaling_arguments(scaling), *map(float, step))

    def _table(self, columns: Columns) -> tuple[int, torch.Tensor, int]:
        rows, num_chunks = self._tables.of(columns)
        stream = torch.cuda.current_stream(self._device).cuda_stream
        return num_chunks, _uploaded(rows.tobytes(), self._device, stream), len(rows)

    def _launch_teams(self, name: str, height: int, team: int, *arguments: Argument) -> None:
        assert height * team <= 2**32 - _LAYER_THREADS, "the kernels number their threads in 32 bits"
        blocks = -(-height * team // _LAYER_THREADS)
        self._launch(name, blocks, height, team, *arguments, threads=_LAYER_THREADS)

    def _launch(self, name: str, height: int, *arguments: Argument, threads: int = THREADS) -> None:
        if height == 0:  # CuPy would launch one block even for an empty grid.
            return
        cuda, stream = self._cupy.cuda, torch.cuda.current_stream(self._device)
        with cuda.Device(self._device.index), cuda.Stream.from_external(stream):
            self._kernels[name]((height,), (threads,), tuple(map(_typed, arguments)))


@lru_cache(maxsize=1024)
def _uploaded(table: bytes, device: torch.device, stream: int) -> torch.Tensor:
    """A cached device copy of a table. Buckets keep their addresses, so most steps upload nothing.

    A copy is used only on the stream that made it, so stream order keeps it valid even after it is evicted.
    CUDA stages pageable memory before it returns, so the host's table need not outlive this call.
    """
    return torch.frombuffer(bytearray(table), dtype=torch.int64).to(device, non_blocking=True)


def _scaling_arguments(scaling: GradScaling) -> tuple[Argument, ...]:
    clip = (1.0, scaling.clip) if isinstance(scaling.clip, torch.Tensor) else (float(scaling.clip), None)
    return float(scaling.unscale), scaling.limit, *clip


def _typed(argument: Argument) -> np.generic:
    """CuPy passes a NumPy scalar as exactly its type."""
    if isinstance(argument, torch.Tensor):
        return np.uint64(argument.data_ptr())
    if argument is None:
        return np.uint64(0)
    if isinstance(argument, np.float64):
        return argument
    return np.float32(argument) if isinstance(argument, float) else np.int64(argument)
