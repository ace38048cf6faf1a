"""What a rank holds besides its tensors. `benchmarks/planner.py --calibration` checks the CPU's figures."""

from shardtrain.planner.buckets import Usage

_MIB = 2**20

CPU_SHARED = 200 * _MIB
"""The part of a process that all the ranks of a host have in common."""
# A CPU rank also holds Python, torch and gloo, and the gaps that aligned allocations leave in malloc's heap.
_CPU_PROCESS, _CPU_GAPS = 300 * _MIB, 0.55
# A real peak moves from run to run, and a forecast that is too low does more harm than one that is too high.
_CPU_MARGIN = 0.1
# These GPU figures are allowances, and were never measured. They cover the CUDA context with cuBLAS and NCCL,
# fragmentation in torch's caching allocator, and the process on the host.
_GPU_CONTEXT, _GPU_GAPS, _GPU_PROCESS = 2048 * _MIB, 0.05, 2048 * _MIB


def runtime_usage(device: str, tensor_bytes: int, heap_bytes: int, idle_bytes: int = 0) -> Usage:
    """`heap_bytes` is the peak of a CPU rank's activations. The heap keeps that size after they are freed."""
    if device == "cpu":
        spare = round(_CPU_GAPS * heap_bytes + _CPU_MARGIN * tensor_bytes)
        return Usage({("host", "runtime"): _CPU_PROCESS + spare + idle_bytes})
    on_device = _GPU_CONTEXT + round(_GPU_GAPS * tensor_bytes)
    return Usage({("device", "runtime"): on_device, ("host", "runtime"): _GPU_PROCESS})
