"""The kernels on host tensors, through the C++ in kernels/cpu."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_double, c_float, c_int, c_int64, c_void_p, py_object
from typing import Any

import numpy as np
import torch

from shardtrain.ops.backend import (
    DTYPE_CODES,
    AdamStep,
    AdamTensors,
    Columns,
    GradScaling,
    Irregular,
    Tensors,
    Unavailable,
)
from shardtrain.ops.fused import THREADS, Argument, FusedBackend
from shardtrain.ops.table import Table, build_table, empty_rows, must_be_fp32

_HOST = torch.device("cpu")
_C_TYPES: dict[type, Any] = {int: c_int64, float: c_float, np.float64: c_double, bytes: c_char_p}
_Coefficients = c_float * len(AdamStep._fields)


class _ExchangeApi(ctypes.Structure):
    """The start of DLPack's DLPackExchangeAPI."""

    _fields_ = (("major", c_int), ("minor", c_int), ("others", c_void_p * 4), ("describe", c_void_p))


class NativeKernels(FusedBackend):
    name = "native"

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._torch = library, ctypes.CDLL(torch._C.__file__)
        if not hasattr(self._torch, "torch_parallel_for"):
            raise Unavailable("this torch does not share its threads. Install torch 2.11 or later.")
        self._bound: dict[str, Any] = {}
        self._describe = _dlpack_describer()
        # The kernels release the GIL, but this function reads Python objects and keeps it.
        self._fill_column = ctypes.PYFUNCTYPE(
            c_int64, c_void_p, c_void_p, py_object, c_void_p, c_int64, c_int64, c_int, c_bool
        )(("fill_column", library))
        self.keep_threads(None)

    def keep_threads(self, count: int | None) -> None:
        """These kernels go on using `count` threads while torch has one. With None they follow torch."""
        self._parallel_for, self.own_threads = self._torch.torch_parallel_for, count
        if count and hasattr(self._torch, "omp_set_num_threads"):
            wrap = ctypes.CFUNCTYPE(*[c_void_p] * 3, c_int)(("with_own_threads", self._library))
            self._parallel_for = wrap(self._parallel_for, self._torch.omp_set_num_threads, count)

    def measure(self, tensors: Tensors, norm_type: float, scaling: GradScaling) -> torch.Tensor:
        record = torch.empty(3, dtype=torch.float64, device=_HOST)
        p, unscale = np.float64(norm_type), np.float64(scaling.unscale)
        self._launch_table("measure", [tensors], p, scaling.stored_limit, unscale, record)
        return record

    def scale_(self, tensors: Tensors, scaling: GradScaling) -> None:
        self._launch_table("scale", [tensors], *_factors(scaling))

    def adamw_(self, tensors: AdamTensors, step: AdamStep, scaling: GradScaling) -> None:
        self._launch_table("adamw", tensors, *_factors(scaling), bytes(_Coefficients(*step)))

    def quantize_nf4(self, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scales = torch.empty_like(blocks, dtype=torch.uint8), blocks.new_empty(len(blocks))
        self._launch("quantize_nf4", len(blocks), blocks, codes, scales)
        return codes, scales

    def gelu(self, x: torch.Tensor, output_grads: torch.Tensor | None = None) -> torch.Tensor:
        """GELU's tanh form, or with `output_grads` its gradient. Both are contiguous, and of one dtype."""
        result = torch.empty_like(x)
        self._launch("gelu", x.numel(), DTYPE_CODES[x.dtype], x, output_grads, result)
        return result

    def run_packed(self, name: str, fields: bytes) -> None:
        """For a kernel that takes one struct, which is quicker to pass than its many fields."""
        self._call(name, self.own_threads or torch.get_num_threads(), fields)

    def table(self, columns: Columns) -> Table:
        """Builds the same table as `build_table`, in a tenth of the time."""
        if self._describe is None:
            return build_table(columns, _HOST)
        rows, readers = empty_rows(columns), (self._describe, ctypes.pythonapi.PyList_GetItem)
        extent = (rows.ctypes.data, len(rows), rows.strides[0])
        for column, tensors in enumerate(columns):
            if tensors is not None:
                only_fp32 = must_be_fp32(column, len(columns))
                try:
                    num_chunks = self._fill_column(*readers, list(tensors), *extent, column, only_fp32)
                except (RuntimeError, BufferError):  # torch cannot describe a tensor, such as a sparse one
                    raise Irregular from None
                if num_chunks < 0:
                    raise Irregular
        return Table(rows, num_chunks)

    def _launch_table(self, name: str, columns: Columns, *arguments: Argument) -> None:
        rows, num_chunks = self.table(columns)
        self._call(name, rows.ctypes.data, len(rows), num_chunks, *map(_plain, arguments))

    def _launch(self, name: str, height: int, *arguments: Argument, threads: int = THREADS) -> None:
        self._call(name, height, *map(_plain, arguments))

    def _call(self, name: str, *arguments: Argument) -> None:
        """A kernel's first call tells its types."""
        if name not in self._bound:
            types = (_C_TYPES[type(x)] for x in arguments)
            self._bound[name] = ctypes.CFUNCTYPE(None, c_void_p, *types)((name, self._library))
        self._bound[name](self._parallel_for, *arguments)


def _plain(argument: Argument) -> Argument:
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else 0 if argument is None else argument


def _factors(scaling: GradScaling) -> tuple[float, float, float]:
    return float(scaling.unscale), scaling.limit, float(scaling.clip)


def _dlpack_describer() -> int | None:
    """The address of torch's `dltensor_from_py_object_no_sync`, if it has one in DLPack 1.x's form."""
    signature = ctypes.PYFUNCTYPE(POINTER(_ExchangeApi), py_object, c_char_p)
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    try:
        api = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")[0]
    except ValueError:
        return None
    return api.describe if api.major == 1 else None
