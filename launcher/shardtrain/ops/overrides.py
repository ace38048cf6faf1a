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

from shardtrain.ops.dtypes import DTYPE_CODES
from shardtrain.ops.host_products import is_slow_in_torch, product
from shardtrain.ops.native import NativeKernels
from shardtrain.ops.selection import backend_for, host_kernels
from shardtrain.ops.wide_matmul import replacements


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
