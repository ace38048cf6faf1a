"""What a rank holds besides its tensors. These are the planner's only fitted numbers."""

from shardtrain.config.arrangement import Arrangement
from shardtrain.config.schema import Config
from shardtrain.planner.buckets import Usage

_MIB = 2**20

CPU_PROCESS = 300 * _MIB
"""Python, torch and gloo in a rank that trains a tiny model."""
CPU_SHARED = 200 * _MIB
"""The part of that which all the ranks of a host have in common."""

# Allowances, never measured: the CUDA context with cuBLAS and NCCL, and the gaps in torch's allocator.
_GPU_CONTEXT, _GPU_GAPS, _GPU_PROCESS = 2048 * _MIB, 0.05, 2048 * _MIB


def runtime_usage(config: Config, sizes: Arrangement, tensors: Usage) -> Usage:
    if sizes.device == "cpu":
        return Usage({("host", "runtime"): CPU_PROCESS})
    gaps = round(_GPU_GAPS * sum(size for (place, _), size in tensors.items() if place == "device"))
    return Usage({("device", "runtime"): _GPU_CONTEXT + gaps, ("host", "runtime"): _GPU_PROCESS})
