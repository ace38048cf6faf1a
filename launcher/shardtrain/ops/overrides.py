"""Replaces slow CPU kernels of torch's while a run lasts.

They are replaced below autograd, so any model gets ours, in the backward pass too, and no other operation
pays anything.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from shardtrain.ops.backend import DTYPE_CODES
from shardtrain.ops.host_products import is_slow_in_torch, product
from shardtrain.ops.native import NativeKernels
from shardtrain.ops.selection import backend_for, host_kernels
from shardtrain.ops.tiles import tiled_product

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_WIDENED_WHOLE = "bmm", "baddbmm", _ATTENTION, f"{_ATTENTION}_backward", "convolution", "convolution_backward"


@contextmanager
def faster_cpu_kernels(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    overrides = {name: partial(_widening, dtype, wide) for name, wide in replacements(dtype, device).items()}
    if isinstance(kernels := backend_for(device), NativeKernels):
        overrides |= dict.fromkeys(("gelu", "gelu_backward"), partial(_gelu, kernels))
    slow = set(filter(is_slow_in_torch, (dtype, torch.float32)))
    if (host := host_kernels(device)) and host.own_threads:
        slow.add(torch.float32)  # torch's product would have only one thread.
    if slow and host:
        for name in "mm", "mm.out", "addmm", "addmm.out", "addmm_":
            overrides[name] = partial(_product, host, slow, name == "addmm_")
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, override in overrides.items():
                original = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, partial(override, original), "CPU", with_keyset=True)
        yield


def replacements(dtype: torch.dtype, device: torch.device) -> dict[str, Callable[..., Any]]:
    """On a CPU with no fast 16-bit arithmetic, what stands in for each slow operation, by its name.

    Operands are widened, multiplied in fp32 and the result is rounded, so values overflow as on a GPU.
    """
    if device.type != "cpu" or dtype.itemsize != 2 or not is_slow_in_torch(dtype):
        return {}
    found: dict[str, Callable[..., Any]] = {name: partial(_widened, name, dtype) for name in _WIDENED_WHOLE}
    found |= dict.fromkeys(("mm", "mm.out"), partial(tiled_product, None))
    found |= dict.fromkeys(("addmm", "addmm.out"), tiled_product)
    return found | {"addmm_": lambda total, *args, **kwargs: tiled_product(total, *args, out=total, **kwargs)}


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


def _widening(
    dtype: torch.dtype, wide: Callable[..., Any], original: Any, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    # Mixed operands go to torch, so that they fail here as they would on any other machine.
    if args[0].dtype == args[1].dtype == dtype:
        return wide(*args, **kwargs)
    return original.call_boxed(keys, *args, **kwargs)


def _product(
    kernels: NativeKernels,
    dtypes: set[torch.dtype],
    in_place: bool,
    original: Any,
    keys: Any,
    /,
    *args: torch.Tensor,
    **options: Any,
) -> Any:
    """torch gets whatever is unusual, so that it raises its own errors."""
    added, (a, b) = args[0] if len(args) == 3 else None, args[-2:]
    out, dtype = added if in_place else options.get("out"), a.dtype
    if dtype in dtypes and b.dtype == dtype and a.ndim == b.ndim == 2:
        (height, depth), (rows, width) = a.shape, b.shape
        shapes = (height, width), (width,)
        if (
            depth == rows
            and height * depth * width
            and (added is None or (added.dtype == dtype and added.shape in shapes))
            and (out is None or (out.dtype == dtype and out.shape == shapes[0]))
        ):
            return product(kernels, added, a, b, out, options.get("beta", 1), options.get("alpha", 1))
    return original.call_boxed(keys, *args, **options)


def _gelu(kernels: NativeKernels, original: Any, keys: Any, /, *tensors: torch.Tensor, **options: str) -> Any:
    *output_grads, x = tensors
    alike = all(t.dtype == x.dtype and t.shape == x.shape and t.is_contiguous() for t in tensors)
    if options.get("approximate") == "tanh" and alike and x.dtype in DTYPE_CODES:
        return kernels.gelu(x, *output_grads)
    return original.call_boxed(keys, *tensors, **options)
