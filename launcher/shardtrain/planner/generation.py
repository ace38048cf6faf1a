"""The memory that generating adds to a rank: the key-value cache and the logits."""

import torch

from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema import Config
from shardtrain.planner.buckets import Usage

# A draw holds the logits in fp32, and about three tensors like them.
_BYTES_PER_LOGIT = 16


def cache_usage(config: Config, sizes: ParallelDims, dtype: torch.dtype) -> Usage:
    """It is freed before the step's passes. It takes the tensor and pipeline ranks to share it evenly."""
    group_size, model = getattr(config.objective, "group_size", 1), config.model
    prompts = max(config.generation.batch_size // group_size, 1)
    length = (config.data.sample_length or 0) + 1
    if config.trains_on_samples:
        prompts = min(prompts, -(-config.trainer.batch_size // sizes.data_ranks))
    else:
        length = min(length + config.generation.max_tokens, model.context_length or 2**62)
    cached = model.cached_per_token() * length * dtype.itemsize // (sizes.tp * sizes.pp)
    logits = (model.vocab_size or 0) * _BYTES_PER_LOGIT
    return Usage({("device", "activations"): prompts * group_size * (cached + logits)})
