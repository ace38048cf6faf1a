"""The memory of the frozen models that a task reads: a teacher, a reference, and reward models."""

from functools import cache

import torch

from shardtrain.config.other_models import pretrained_spec, reward_models
from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema import Config
from shardtrain.planner.buckets import Usage
from shardtrain.tasks.distill import Distill
from shardtrain.tasks.grpo import GRPO
from shardtrain.tasks.preference import AnchoredTask


def lasting_models(config: Config, sizes: ParallelDims, dtype: torch.dtype, num_shards: int) -> Usage:
    """Those that stay for the whole run. A teacher's passes keep nothing but their last states."""
    task, usage = config.objective, Usage()
    if isinstance(task, Distill):
        count, vocab_size, width = _sizes(str(task.teacher))
        tokens = config.trainer.batch_size // sizes.dp * (config.data.sample_length or 0) // sizes.cp
        usage = _split(count, config, sizes, num_shards)
        usage["device", "buffers"] = vocab_size * width // sizes.tp * (config.parallel.zero == 3)
        usage["host", "activations"] = tokens * width
    elif isinstance(task, GRPO):
        if task.beta:
            count = _sizes(task.reference)[0] if task.reference else config.model.estimated_parameters() or 0
            usage = _split(count, config, sizes, num_shards)
        # Every rank holds the reward models whole.
        usage["device", "weights"] += sum(
            s.estimated_parameters() or 0 for s in reward_models(config).values()
        )
    return Usage({key: count * dtype.itemsize for key, count in usage.items()})


def passing_reference(config: Config, sizes: ParallelDims, dtype: torch.dtype, num_shards: int) -> Usage:
    """One that `objective.reference` names scores every answer before the first step, and is then freed."""
    if not (isinstance(task := config.objective, AnchoredTask) and task.reference):
        return Usage()
    usage = _split(_sizes(task.reference)[0], config, sizes, num_shards)
    return Usage({key: count * dtype.itemsize for key, count in usage.items()})


def _split(count: int, config: Config, sizes: ParallelDims, num_shards: int) -> Usage:
    """A rank's weights, if the tensor and pipeline ranks share them evenly."""
    parts = sizes.tp * sizes.pp * (num_shards if config.parallel.zero == 3 else 1)
    return Usage({("host" if config.trainer.offload_params else "device", "weights"): count // parts})


@cache
def _sizes(name: str) -> tuple[int, int, int]:
    """Its number of parameters, and the shape of its table of tokens."""
    spec = pretrained_spec(name)
    shapes = [parameter.shape for parameter in spec.build().parameters()]
    table = next((shape for shape in shapes if len(shape) == 2 and shape[0] == spec.vocab_size), (0, 0))
    return sum(shape.numel() for shape in shapes), table[0], table[1]
