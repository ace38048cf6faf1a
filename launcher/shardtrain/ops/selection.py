"""Which back end runs on each device."""

import logging
from collections.abc import Iterable
from functools import cache

import torch

from shardtrain.core.errors import Refusal, suggest
from shardtrain.core.io.progress import activity
from shardtrain.ops.backend import DTYPE_CODES, Unavailable
from shardtrain.ops.compiler import instruction_set, load_library
from shardtrain.ops.cuda import CudaKernels
from shardtrain.ops.cupy_install import import_cupy, one_line
from shardtrain.ops.fused import FusedBackend
from shardtrain.ops.native import NativeKernels
from shardtrain.ops.reference import REFERENCE, Backend
from shardtrain.ops.selfcheck import failed_pass

_log = logging.getLogger(__name__)
_MODES = ("auto", "fused", "torch")
_ON_META = FusedBackend()

_mode = "auto"
_chosen: dict[torch.device, Backend] = {}


def select(mode: str, devices: Iterable[torch.device], *, bitwise: bool = False) -> list[str]:
    """Sets this process's choice, readies the back ends for `devices` and returns their names.

    torch cuts its sums and its vector loops by thread, so with `bitwise` only our own kernels get several.
    """
    global _mode
    if mode not in _MODES:
        raise Refusal(f"trainer.kernels cannot be {mode!r}. {suggest(mode, _MODES)}")
    _mode = mode
    _chosen.clear()
    # A tensor reports `cuda` as `cuda:0`, and `cpu:0` as `cpu`.
    backends = [backend_for(torch.empty(0, device=device).device) for device in devices]
    for backend in backends:
        if isinstance(backend, NativeKernels):
            backend.keep_threads(torch.get_num_threads() if bitwise else None)
    if bitwise:
        torch.set_num_threads(1)
    return list(dict.fromkeys(backend.name for backend in backends))


def backend_for(device: torch.device) -> Backend:
    if device not in _chosen:
        try:
            _chosen[device] = REFERENCE if _mode == "torch" else fused_backend(device)
        except Unavailable as cause:
            if _mode == "fused":
                raise Refusal(f"trainer.kernels=fused cannot be met on {device}: {cause}") from cause
            _log.warning("Using plain torch on %s, which is slower than the fused kernels: %s", device, cause)
            _chosen[device] = REFERENCE
    return _chosen[device]


def backend_of(x: torch.Tensor) -> Backend:
    """For a kernel that works on the rows of `x`."""
    if x.dtype not in DTYPE_CODES or not x.numel():
        return REFERENCE
    return _ON_META if x.is_meta else backend_for(x.device)


def host_kernels(device: torch.device) -> NativeKernels | None:
    """Those whose products are worth using. Off x86, torch's may have hardware that ours do not use."""
    kernels = backend_for(device) if device.type == "cpu" else None
    return kernels if isinstance(kernels, NativeKernels) and instruction_set().startswith("AVX") else None


@cache
def fused_backend(device: torch.device) -> Backend:
    """Built and checked against torch. Raises `Unavailable`."""
    if device.type == "cpu":
        return _checked(NativeKernels(load_library()), device, "Point CXX at another compiler.")
    if device.type != "cuda":
        raise Unavailable("there are none for this kind of device.")
    cupy = import_cupy()
    fix = "Update CuPy and the NVIDIA driver, and check that CuPy's CUDA version is torch's."
    try:
        with activity("Compiling the CUDA kernels"):
            return _checked(CudaKernels(cupy, device), device, fix)
    except Unavailable:
        raise
    except Exception as error:  # CuPy's errors, from NVRTC, the driver and the loader, share no base
        _log.debug("The CUDA kernels failed", exc_info=True)
        raise Unavailable(f"CuPy could not run the kernels ({one_line(error)}). {fix}") from error


def _checked(backend: Backend, device: torch.device, fix: str) -> Backend:
    if name := failed_pass(backend, device):
        raise Unavailable(f"the {name} kernel disagreed with torch in its self-check. {fix}")
    return backend
