"""What a rank holds besides its tensors. `benchmarks/planner.py` checks the CPU's figures."""

from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema import Config
from shardtrain.planner.buckets import Usage

_MIB = 2**20

CPU_SHARED = 200 * _MIB
"""The part of a process that all the ranks of a host have in common."""
# A CPU rank also holds Python, torch, gloo and MKL's buffers, and the gaps in malloc's heap.
_CPU_PROCESS, _CPU_GAPS = 320 * _MIB, 0.55
# An expert rank gets another number of tokens in every pass, and often more than its share.
_UNEVEN_EXPERTS = 0.65
# Recomputation frees each layer's tensors between others that stay, which leaves more gaps.
_RECOMPUTED = 0.4
_TRANSFORMERS = 60 * _MIB
# oneDNN multiplies 16-bit numbers, and keeps the code that it makes for each shape. Experts and records have
# new shapes in every pass.
_ONEDNN, _ONEDNN_CACHE = 15 * _MIB, 55 * _MIB
# A real peak moves from run to run, and a forecast that is too low does more harm than one that is too high.
_CPU_MARGIN = 0.02
# These GPU figures are allowances, and were never measured. They cover the CUDA context with cuBLAS, NCCL's
# buffers, which one rank alone never makes, fragmentation in torch's allocator, and the process on the host.
_GPU_CONTEXT, _NCCL, _GPU_GAPS, _GPU_PROCESS = 768 * _MIB, 1280 * _MIB, 0.05, 2048 * _MIB


def runtime_usage(
    config: Config, sizes: ParallelDims, tensors: Usage, heap_bytes: int = 0, idle_bytes: int = 0
) -> Usage:
    """`heap_bytes` is the peak of a CPU rank's activations, if it has run. The heap keeps that size."""
    held = ("device", "host") if sizes.device == "cpu" else ("device",)
    tensor_bytes = sum(size for (place, _), size in tensors.items() if place in held)
    if sizes.device != "cpu":
        on_device = _GPU_CONTEXT + _NCCL * (sizes.world_size > 1) + round(_GPU_GAPS * tensor_bytes)
        return Usage({("device", "runtime"): on_device, ("host", "runtime"): _GPU_PROCESS})
    size = _CPU_PROCESS + _TRANSFORMERS * bool(config.model.slow_imports)
    if heap_bytes and config.trainer.precision != "fp32":
        has_records = any(getattr(config.data, key, None) for key in ("chat", "prompt_field", "label_field"))
        size += _ONEDNN + _ONEDNN_CACHE * bool(has_records or config.model.experts_visited())
    gaps = _CPU_GAPS + _UNEVEN_EXPERTS * (sizes.ep > 1) + _RECOMPUTED * sizes.recompute
    spare = round(gaps * heap_bytes + _CPU_MARGIN * tensor_bytes)
    return Usage({("host", "runtime"): size + spare + idle_bytes})
