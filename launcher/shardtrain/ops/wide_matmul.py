"""16-bit matmuls at fp32 speed, on CPUs that have no fast 16-bit arithmetic.

Storage stays 16-bit. Operands are widened, multiplied in fp32 and the result is rounded, so values
overflow just as they do on a GPU. overrides.py puts these in place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shardtrain.ops.host_products import is_slow_in_torch
from shardtrain.ops.tiles import tiled_product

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
    if device.type != "cpu" or dtype.itemsize != 2 or not is_slow_in_torch(dtype):
        return {}
    found: dict[str, Callable[..., Any]] = {name: partial(_widened, name, dtype) for name in _WIDENED_WHOLE}
    found |= {"mm": partial(tiled_product, None), "addmm": tiled_product, "addmm_": _product_into}
    return found | {"mm.out": partial(tiled_product, None), "addmm.out": tiled_product}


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


def _product_into(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: float) -> torch.Tensor:
    return tiled_product(total, a, b, out=total, **factors)
