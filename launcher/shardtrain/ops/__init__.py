"""The two passes over gradients, the cross-entropy and dropout, on RawKernels, host C++ or plain torch."""

from shardtrain.ops.backend import GradScaling, LogitTransform, Mask
from shardtrain.ops.cross_entropy import softmax_gradient_, softmax_statistics
from shardtrain.ops.layer_kernels import Activation
from shardtrain.ops.layers import add_rms_norm, cheaply_kept, glu, rms_norm, rotate
from shardtrain.ops.masking import dropout
from shardtrain.ops.passes import adamw_, clip_factor, measure, scale_
from shardtrain.ops.reference import combine, scrambled
from shardtrain.ops.selection import select
from shardtrain.ops.statistics import GradStats, count_zeros, grad_stats

__all__ = [
    "Activation",
    "GradScaling",
    "GradStats",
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
