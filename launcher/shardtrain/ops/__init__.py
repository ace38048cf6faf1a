"""The two passes over gradients and the cross-entropy, on CuPy RawKernels, host C++ or plain torch."""

from shardtrain.ops.backend import GradScaling, LogitTransform
from shardtrain.ops.cross_entropy import softmax_gradient_, softmax_statistics
from shardtrain.ops.passes import adamw_, clip_factor, measure, scale_
from shardtrain.ops.reference import combine
from shardtrain.ops.selection import select
from shardtrain.ops.statistics import GradStats, count_zeros, grad_stats

__all__ = [
    "GradScaling",
    "GradStats",
    "LogitTransform",
    "adamw_",
    "clip_factor",
    "combine",
    "count_zeros",
    "grad_stats",
    "measure",
    "scale_",
    "select",
    "softmax_gradient_",
    "softmax_statistics",
]
