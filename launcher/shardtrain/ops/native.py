"""The passes on host tensors, through the C++ in kernels/cpu."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_double, c_float, c_int, c_int64, c_void_p, py_object
from typing import Any

import torch

from shardtrain.ops.backend import (
    AdamStep,
    AdamTensors,
    Columns,
    GradScaling,
    Irregular,
    Mask,
    SoftmaxRows,
    Tensors,
    Unavailable,
)
from shardtrain.ops.dtypes import DTYPE_CODES
from shardtrain.ops.layer_kernels import Argument, FusedLayers, PlainLayers
from shardtrain.ops.table import Table, build_table, empty_rows, must_be_fp32

_HOST = torch.device("cpu")
_TABLE = (c_void_p, c_void_p, c_int64, c_int64)
_C_TYPES: dict[type, Any] = {int: c_int64, float: c_float, bytes: c_char_p}
_Coefficients = c_float * len(AdamStep._fields)


class _ExchangeApi(ctypes.Structure):
    """The start of DLPack's DLPackExchangeAPI."""

    _fields_ = (("major", c_int), ("minor", c_int), ("others", c_void_p * 4), ("describe", c_void_p))


class NativeKernels:
    name = "native"

    def __init__(self, library: ctypes.CDLL) -> None:
        try:
            self._torch = ctypes.CDLL(torch._C.__file__)
            self._parallel_for: Any = self._torch.torch_parallel_for
        except AttributeError:
            raise Unavailable("this torch does not share its threads. Install torch 2.11 or later.") from None
        self.own_threads: int | None = None
        self._measure = ctypes.CFUNCTYPE(None, *_TABLE, c_double, c_float, c_double, c_void_p)(
            ("measure", library)
        )
        self._scale = ctypes.CFUNCTYPE(None, *_TABLE, c_float, c_float, c_float)(("scale", library))
        self._adamw = ctypes.CFUNCTYPE(None, *_TABLE, c_float, c_float, c_float, c_void_p)(("adamw", library))
        self._cross_entropy = ctypes.CFUNCTYPE(
            None, c_void_p, c_int64, c_void_p, *[c_int64] * 3, *[c_void_p] * 4, c_float, c_float
        )(("cross_entropy", library))
        self._gelu = ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_int64, *[c_void_p] * 3)(("gelu", library))
        self._dropout = ctypes.CFUNCTYPE(
            None, c_void_p, *[c_int64] * 3, *[c_void_p] * 3, *[c_int64] * 3, c_float
        )(("dropout", library))
        self._dequantize_nf4 = ctypes.CFUNCTYPE(
            None, c_void_p, c_int64, c_int64, c_void_p, *[c_int64] * 3, c_void_p
        )(("dequantize_nf4", library))
        self._quantize_nf4 = ctypes.CFUNCTYPE(None, c_void_p, c_int64, *[c_void_p] * 3)(
            ("quantize_nf4", library)
        )
        # The kernels release the GIL, but this function reads Python objects and keeps it.
        self._fill_column = ctypes.PYFUNCTYPE(
            c_int64, c_void_p, c_void_p, py_object, c_void_p, c_int64, c_int64, c_int, c_bool
        )(("fill_column", library))
        self._describe, self._library = _dlpack_describer(), library
        self._bound: dict[str, Any] = {}
        self.layers: PlainLayers = FusedLayers(self._launch_rows, sums_in_groups=False)

    def keep_threads(self, count: int | None) -> None:
        """These kernels go on using `count` threads while torch has one. With None they follow torch."""
        self._parallel_for, self.own_threads = self._torch.torch_parallel_for, count
        if count and hasattr(self._torch, "omp_set_num_threads"):
            wrap = ctypes.CFUNCTYPE(*[c_void_p] * 3, c_int)(("with_own_threads", self._library))
            self._parallel_for = wrap(self._parallel_for, self._torch.omp_set_num_threads, count)

    def measure(self, tensors: Tensors, norm_type: float, scaling: GradScaling) -> torch.Tensor:
        record = torch.empty(3, dtype=torch.float64, device=_HOST)
        self._run(
            self._measure, [tensors], norm_type, scaling.stored_limit, scaling.unscale, record.data_ptr()
        )
        return record

    def scale_(self, tensors: Tensors, scaling: GradScaling) -> None:
        self._run(self._scale, [tensors], scaling.unscale, scaling.limit, float(scaling.clip))

    def adamw_(self, tensors: AdamTensors, step: AdamStep, scaling: GradScaling) -> None:
        self._run(
            self._adamw, tensors, scaling.unscale, scaling.limit, float(scaling.clip), _Coefficients(*step)
        )

    def cross_entropy(self, rows: SoftmaxRows) -> None:
        logits, (height, width) = rows.logits, rows.logits.shape
        sizes = DTYPE_CODES[logits.dtype], logits.stride(0) * logits.itemsize, width
        vectors = (None if vector is None else vector.data_ptr() for vector in rows[1:5])
        self._cross_entropy(self._parallel_for, height, logits.data_ptr(), *sizes, *vectors, *rows.transform)

    def dropout(self, rows: torch.Tensor, mask: Mask) -> torch.Tensor:
        result = torch.empty_like(rows)
        addresses = rows.data_ptr(), result.data_ptr(), mask.keys.data_ptr()
        numbers = mask.site, mask.first_column, mask.threshold, mask.scale
        self._dropout(self._parallel_for, *rows.shape, DTYPE_CODES[rows.dtype], *addresses, *numbers)
        return result

    def dequantize_nf4(self, packed: torch.Tensor, group: int, result: torch.Tensor) -> None:
        sizes = result.size(1), group, DTYPE_CODES[result.dtype]
        self._dequantize_nf4(self._parallel_for, *packed.shape, packed.data_ptr(), *sizes, result.data_ptr())

    def quantize_nf4(self, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scales = torch.empty_like(blocks, dtype=torch.uint8), blocks.new_empty(len(blocks))
        self._quantize_nf4(self._parallel_for, len(blocks), *(t.data_ptr() for t in (blocks, codes, scales)))
        return codes, scales

    def gelu(self, x: torch.Tensor, output_grads: torch.Tensor | None = None) -> torch.Tensor:
        """GELU's tanh form, or with `output_grads` its gradient. Both are contiguous, and of one dtype."""
        result, grads = torch.empty_like(x), None if output_grads is None else output_grads.data_ptr()
        self._gelu(
            self._parallel_for, x.numel(), DTYPE_CODES[x.dtype], x.data_ptr(), grads, result.data_ptr()
        )
        return result

    def run_packed(self, name: str, fields: bytes) -> None:
        """For a kernel that takes one struct, which is quicker to pass than its many fields."""
        self._call(name, self.own_threads or torch.get_num_threads(), fields)

    def _launch_rows(self, name: str, height: int, team: int, *arguments: Argument) -> None:
        addresses = (
            x.data_ptr() if isinstance(x, torch.Tensor) else 0 if x is None else x for x in arguments
        )
        self._call(name, height, *addresses)

    def _call(self, name: str, *arguments: Any) -> None:
        """The first call tells the types. An address is passed as a number."""
        if name not in self._bound:
            types = (_C_TYPES[type(x)] for x in arguments)
            self._bound[name] = ctypes.CFUNCTYPE(None, c_void_p, *types)((name, self._library))
        self._bound[name](self._parallel_for, *arguments)

    def table(self, columns: Columns) -> Table:
        """Builds the same table as `build_table`, in a tenth of the time."""
        if self._describe is None:
            return build_table(columns, _HOST)
        rows = empty_rows(columns)
        extent = (rows.ctypes.data, len(rows), rows.strides[0])
        for column, tensors in enumerate(columns):
            if tensors is not None:
                only_fp32 = must_be_fp32(column, len(columns))
                try:
                    num_chunks = self._fill_column(
                        self._describe,
                        ctypes.pythonapi.PyList_GetItem,
                        list(tensors),
                        *extent,
                        column,
                        only_fp32,
                    )
                except (RuntimeError, BufferError):  # torch cannot describe a tensor, such as a sparse one
                    raise Irregular from None
                if num_chunks < 0:
                    raise Irregular
        return Table(rows, num_chunks)

    def _run(self, kernel: Any, columns: Columns, *arguments: object) -> None:
        rows, num_chunks = self.table(columns)
        kernel(self._parallel_for, rows.ctypes.data, len(rows), num_chunks, *arguments)


def _dlpack_describer() -> int | None:
    """The address of torch's `dltensor_from_py_object_no_sync`, if it has one in DLPack 1.x's form."""
    open_capsule = ctypes.PYFUNCTYPE(POINTER(_ExchangeApi), py_object, c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    try:
        api = open_capsule(getattr(torch.Tensor, "__dlpack_c_exchange_api__", None), b"dlpack_exchange_api")[
            0
        ]
    except ValueError:
        return None
    return api.describe if api.major == 1 else None
