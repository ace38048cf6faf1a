"""Cuts a run down until this machine can rehearse it, keeping the way it is split."""

import logging
import math
from collections.abc import Iterator
from copy import deepcopy

from shardtrain.config.parallel_dims import ParallelDims, arrange
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.errors import Refusal
from shardtrain.data.settings import TextSettings
from shardtrain.planner.capacity import host_memory

log = logging.getLogger(__name__)

_MAX_RANKS = 16
_BYTES_PER_RANK = 300 * 2**20
# A few seconds of a laptop's time for each step.
_MAX_FLOPS = 4e11


def rehearsal(config: Config, num_gpus: int) -> tuple[Config, ParallelDims]:
    """Says what it changes."""
    config = deepcopy(config)
    parallel, trainer = config.parallel, config.trainer
    if num_gpus < parallel.ranks_per_sample * (1 if parallel.dp == AUTO else int(parallel.dp)):
        if num_gpus or trainer.device == "cuda":
            log.info(f"Running on CPU ranks, because this machine has {num_gpus} GPUs.")
        trainer.device = "cpu"
    sizes = arrange(config, num_gpus)
    changes = list(_fewer_ranks(config, sizes))
    if config.model.pretrained and config.checkpoint.resume is not None:
        log.info("Starting from model.pretrained, not from checkpoint.resume.")
        config.checkpoint.resume = None
    if config.checkpoint.init_optimizer:
        log.info("Starting with a fresh optimizer, not with that of checkpoint.init_from.")
    config.model.fetch()
    if (config.model.dropout or config.lora.dropout) and not config.keys_dropout:
        log.info("Dropout is off, because in this run torch's generators draw its masks.")
        config.model.dropout = config.lora.dropout = 0.0
    if trainer.attention_dropout != "exact":
        log.info(
            "Using trainer.attention_dropout=exact, because a fused kernel's masks depend on the layout."
        )
        trainer.attention_dropout = "exact"
    if isinstance(config.data, TextSettings) and config.model.estimated_parameters():
        changes += _less_work(config, config.data, sizes)
    if changes:
        log.info(f"Shrunk to fit this machine: {', '.join(changes)}.")
    return config, arrange(config, num_gpus)


def _fewer_ranks(config: Config, sizes: ParallelDims) -> Iterator[str]:
    parallel = config.parallel
    parallel.dp, config.trainer.micro_batch_size = sizes.dp, sizes.micro_batch_size
    if sizes.device == "cpu" and sizes.world_size > _MAX_RANKS and sizes.dp > 2:
        replicas = min(parallel.replicas, 2) if parallel.zero else 1
        dp = replicas * min(max(sizes.dp // (parallel.replicas if parallel.zero else 1), 1), 2)
        config.trainer.batch_size = config.trainer.batch_size // sizes.dp * dp
        parallel.dp, parallel.replicas = dp, replicas
        yield f"parallel.dp={dp} parallel.replicas={replicas}" if replicas > 1 else f"parallel.dp={dp}"
        if (ep := math.gcd(sizes.ep, dp * sizes.cp)) < sizes.ep:
            parallel.ep = ep
            yield f"parallel.ep={ep}"
    ranks = int(parallel.dp) * parallel.ranks_per_sample
    if sizes.device == "cpu" and ranks * _BYTES_PER_RANK > host_memory():
        raise Refusal(
            f"{ranks} ranks do not fit in this machine's memory. Verify a smaller parallel.cp, .tp or .pp."
        )


def _less_work(config: Config, data: TextSettings, sizes: ParallelDims) -> Iterator[str]:
    trainer, dp = config.trainer, int(config.parallel.dp)

    def fits() -> bool:
        parameters = config.model.estimated_parameters() or 0
        # Each data rank's state and its copy of the gradients, and the plain process's own.
        held = parameters * (32 * dp * sizes.cp + 40)
        return (
            held < host_memory() / 2 and 6 * parameters * trainer.batch_size * data.sample_length < _MAX_FLOPS
        )

    if not fits() and (batch_size := dp * sizes.pp * 2) < trainer.batch_size:
        trainer.batch_size, trainer.micro_batch_size = batch_size, 1
        yield f"trainer.batch_size={batch_size} trainer.micro_batch_size=1"
    # A shorter sample could lose a record's whole completion.
    has_prompts = any(part.prompt_field for part in (data, *data.parts().values()))
    if not fits() and not has_prompts and (seq_len := -(-64 // sizes.tp) * sizes.tp) < data.sample_length:
        data.seq_len = seq_len
        yield f"data.seq_len={seq_len}"
    for smaller, change in config.model.smaller(max(sizes.pp * sizes.virtual_stages, 2)):
        if not fits():
            # An adapter to start from fits only the model that it was made for.
            config.model, config.lora.init_from, config.checkpoint.init_from = smaller, None, None
            yield change
