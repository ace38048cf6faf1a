"""Matrix products on the host, through kernels/cpu/product.h."""

import struct
from functools import cache

import torch
from torch import Tensor

from shardtrain.ops.backend import DTYPE_CODES
from shardtrain.ops.native import NativeKernels

_FIELDS = struct.Struct("19q2f")
_ABSENT = 0, 0, 0, 0
_NATIVE_WITH = {torch.float16: ("amx_fp16",), torch.bfloat16: ("amx_bf16", "avx512_bf16")}


def is_slow_in_torch(dtype: torch.dtype) -> bool:
    """16 bits are slow without instructions for them. In fp32, MKL is at its best only on Intel's CPUs."""
    if dtype == torch.float32:
        return "AMD" in str(_capabilities().get("cpu_name"))
    return dtype in _NATIVE_WITH and not any(map(_capabilities().get, _NATIVE_WITH[dtype]))


@cache
def _capabilities() -> dict[str, object]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def product(
    kernels: NativeKernels,
    added: Tensor | None,
    a: Tensor,
    b: Tensor,
    out: Tensor | None = None,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    """beta × added + alpha × a @ b, summed in fp32. No size is 0, and the operands may differ in dtype."""
    (height, depth), width = a.shape, b.shape[1]
    if out is None:
        out = a.new_empty(height, width)
    elif out.stride(1) != 1:
        return out.copy_(product(kernels, added, a, b, out.new_empty(out.shape), beta, alpha))
    # These names keep any copies alive while the kernel reads them.
    a, b, of_added = _dense_one_way(a), _dense_one_way(b), _ABSENT
    if added is not None and beta:
        added = added if added is out else added.expand(height, width)
        added = added if added.stride(1) == 1 else added.contiguous()
        of_added = _matrix(added)
    fields = *_matrix(a), *_matrix(b), *_matrix(out), *of_added, height, depth, width, alpha, beta
    kernels.run_packed("product", _FIELDS.pack(*fields))
    return out


def _dense_one_way(x: Tensor) -> Tensor:
    return x if 1 in x.stride() else x.clone(memory_format=torch.contiguous_format)


def _matrix(x: Tensor) -> tuple[int, int, int, int]:
    row_step, column_step = x.stride()
    return x.data_ptr(), DTYPE_CODES[x.dtype], row_step, column_step
