"""16-bit matmuls at fp32 speed, on CPUs that have no fast 16-bit arithmetic.

Storage stays 16-bit. Operands are widened, multiplied in fp32 and the result is rounded, so values
overflow just as they do on a GPU. It replaces kernels below autograd: any model gets it, backward too,
and no other operation pays anything.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_NATIVE_WITH = {torch.float16: ("amx_fp16",), torch.bfloat16: ("amx_bf16", "avx512_bf16")}
# A widened tile stays small enough for malloc to reuse, where a fresh mapping would fault on every page.
_TILE_ELEMENTS = 2**22
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_WIDENED_WHOLE = (
    "bmm",
    "baddbmm",
    _ATTENTION,
    f"{_ATTENTION}_backward",
    "convolution",
    "convolution_backward",
)


def replacements(dtype: torch.dtype, device: torch.device) -> dict[str, Callable[..., Any]]:
    """What stands in for each slow operation, by its name."""
    if device.type != "cpu" or dtype not in _NATIVE_WITH or _is_native(dtype):
        return {}
    found: dict[str, Callable[..., Any]] = {name: partial(_widened, name, dtype) for name in _WIDENED_WHOLE}
    found |= {"mm": partial(_product, None), "addmm": _product, "addmm_": _product_into}
    return found | {"mm.out": partial(_product, None), "addmm.out": _product}


@contextmanager
def wide_matmuls(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, replacement in replacements(dtype, device).items():
                original = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, partial(_choose, dtype, replacement, original), "CPU", with_keyset=True)
        yield


def _is_native(dtype: torch.dtype) -> bool:
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(capabilities.get(name) for name in _NATIVE_WITH[dtype])


def _choose(
    dtype: torch.dtype,
    replacement: Callable[..., Any],
    original: Any,
    keys: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Mixed operands go to torch, so that they fail here as they would on any other machine.
    if args[0].dtype == args[1].dtype == dtype:
        return replacement(*args, **kwargs)
    return original.call_boxed(keys, *args, **kwargs)


def _widened(name: str, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

    result = getattr(torch.ops.aten, name).default(
        *map(widen, args), **{k: widen(v) for k, v in kwargs.items()}
    )
    if name == _ATTENTION:
        output, log_sum_exp = result
        return output.to(dtype), log_sum_exp
    if isinstance(result, torch.Tensor):
        return result.to(dtype)
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in result)


def _product(
    bias: torch.Tensor | None,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """beta × bias + alpha × a @ b, in tiles along the longest of the three dims."""
    (height, depth), width = a.shape, b.size(1)
    result = a.new_empty(height, width) if out is None else out
    if result.shape != (height, width):
        result.resize_(height, width)
    added = None if bias is None or beta == 0 else bias.expand(height, width)

    def finish(index: tuple[slice, ...], total: torch.Tensor) -> None:
        if alpha != 1:
            total *= alpha
        result[index] = total if added is None else total.add_(added[index], alpha=beta)

    _, middle, longest = sorted((height, depth, width))
    # No tile is thinner than the operand that all tiles share, or each would spend its time re-reading that.
    step = max(_TILE_ELEMENTS // max(middle, 1), middle, 1)
    tiles = [slice(start, start + step) for start in range(0, longest, step)]
    if len(tiles) <= 1:
        finish((), _float(a) @ _float(b))
    elif longest == height:
        wide = _float(b)
        for tile in tiles:
            finish((tile,), _float(a[tile]) @ wide)
    elif longest == width:
        wide = _float(a)
        for tile in tiles:
            finish((slice(None), tile), wide @ _float(b[:, tile]))
    else:
        total = torch.zeros(height, width)
        for tile in tiles:
            total.addmm_(_float(a[:, tile]), _float(b[tile]))
        finish((), total)
    return result


def _product_into(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: float) -> torch.Tensor:
    return _product(total, a, b, out=total, **factors)


def _float(matrix: torch.Tensor) -> torch.Tensor:
    """Widens along whichever dim is dense, so that a transposed operand is not reordered."""
    return matrix.T.float().T if matrix.stride(0) == 1 and matrix.stride(1) != 1 else matrix.float()
