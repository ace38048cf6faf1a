"""The memory that a frozen teacher adds to each rank. Its passes keep nothing but their last states."""

from functools import cache

import torch

from shardtrain.config.other_models import pretrained_spec
from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema import Config
from shardtrain.planner.buckets import Usage
from shardtrain.tasks.distill import Distill


def teacher_usage(config: Config, sizes: ParallelDims, dtype: torch.dtype, num_shards: int) -> Usage:
    """It takes the tensor and pipeline ranks to share the weights evenly."""
    if not isinstance(config.objective, Distill):
        return Usage()
    count, vocab_size, width = _sizes(str(config.objective.teacher))
    is_sharded = config.parallel.zero == 3
    tokens = config.trainer.batch_size // sizes.dp * (config.data.sample_length or 0) // sizes.cp
    weights = count // (sizes.tp * sizes.pp * (num_shards if is_sharded else 1))
    counts = {
        ("host" if config.trainer.offload_params else "device", "weights"): weights,
        ("device", "buffers"): vocab_size * width // sizes.tp * is_sharded,
        ("host", "activations"): tokens * width,
    }
    return Usage({key: count * dtype.itemsize for key, count in counts.items()})


@cache
def _sizes(name: str) -> tuple[int, int, int]:
    """Its number of parameters, and the shape of its table of tokens."""
    spec = pretrained_spec(name)
    shapes = [parameter.shape for parameter in spec.build().parameters()]
    table = next((shape for shape in shapes if len(shape) == 2 and shape[0] == spec.vocab_size), (0, 0))
    return sum(shape.numel() for shape in shapes), table[0], table[1]
