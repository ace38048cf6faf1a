"""What a rank holds besides its tensors. `benchmarks/planner.py --calibration` shows how the CPU's fit."""

from shardtrain.planner.buckets import Usage

_MIB = 2**20

CPU_SHARED = 200 * _MIB
"""The part of a process that all the ranks of a host have in common."""
# Python, torch and gloo; and the holes that aligned allocations leave in malloc's heap.
_CPU_PROCESS, _CPU_GAPS = 300 * _MIB, 0.4
# Allowances, never measured: the CUDA context with cuBLAS and NCCL; the holes in torch's cache; the host.
_GPU_CONTEXT, _GPU_GAPS, _GPU_PROCESS = 2048 * _MIB, 0.05, 2048 * _MIB


def runtime_usage(device: str, device_bytes: int, heap_bytes: int, idle_bytes: int = 0) -> Usage:
    """A CPU rank's heap once held `heap_bytes` of activations. It never shrinks, though some now lie idle."""
    if device == "cpu":
        return Usage({("host", "runtime"): _CPU_PROCESS + round(_CPU_GAPS * heap_bytes) + idle_bytes})
    on_device = _GPU_CONTEXT + round(_GPU_GAPS * device_bytes)
    return Usage({("device", "runtime"): on_device, ("host", "runtime"): _GPU_PROCESS})
