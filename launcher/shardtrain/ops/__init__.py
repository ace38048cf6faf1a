"""The fused kernels, as CuPy's RawKernels, as C++ on the host or in plain torch."""

from shardtrain.ops.backend import Activation, GradScaling, LogitTransform, Mask
from shardtrain.ops.cross_entropy import softmax_gradient_, softmax_statistics
from shardtrain.ops.layers import add_rms_norm, cheaply_kept, dropout, glu, rms_norm, rotate
from shardtrain.ops.passes import adamw_, clip_factor, count_zeros, grad_stats, measure, scale_
from shardtrain.ops.reference import combine, scrambled
from shardtrain.ops.selection import select

__all__ = [
    "Activation",
    "GradScaling",
    "LogitTransform",
    "Mask",
    "adamw_",
    "add_rms_norm",
    "cheaply_kept",
    "clip_factor",
    "combine",
    "count_zeros",
    "dropout",
    "glu",
    "grad_stats",
    "measure",
    "rms_norm",
    "rotate",
    "scale_",
    "scrambled",
    "select",
    "softmax_gradient_",
    "softmax_statistics",
]
