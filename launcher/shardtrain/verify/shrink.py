"""Cuts a run down until this machine can verify it, keeping the way it is split."""

import logging
import math
import re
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
# For each parameter: a weight and its gradient; the optimizer's state, and the copies that rank 0 is sent;
# the plain process's state, and what it compares; and a frozen weight, with a copy while it is read.
_WORKING_BYTES, _STATE_BYTES, _PLAIN_BYTES, _FROZEN_BYTES = 8, 24, 40, 8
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
    _announce(f"to need fewer than its {sizes.world_size} CPU ranks", _fewer_ranks(config, sizes))
    if config.model.pretrained and config.checkpoint.resume is not None:
        log.info("Starting from model.pretrained, not from checkpoint.resume.")
        config.checkpoint.resume = None
    if config.checkpoint.init_optimizer:
        log.info("Starting with a fresh optimizer, not with that of checkpoint.init_from.")
    config.model.fetch()
    if trainer.attention_dropout != "exact":
        log.info(
            "Using trainer.attention_dropout=exact, because a fused kernel's masks depend on the layout."
        )
        trainer.attention_dropout = "exact"
    if isinstance(config.data, TextSettings) and config.model.estimated_parameters():
        _announce("to keep each step short", _fewer_tokens(config, config.data, sizes))
        reason = (
            f"because the ranks and the plain process would need about {_bytes_needed(config) / 2**30:.0f} "
            f"GiB, and may take {_bytes_allowed() / 2**30:.0f} GiB of this machine's memory"
        )
        _announce(reason, _smaller_model(config, sizes))
    return config, arrange(config, num_gpus)


def _announce(reason: str, changes: Iterator[str]) -> None:
    if made := ", ".join(changes):
        log.info(f"Shrunk {reason}: {made}.")


def _fewer_ranks(config: Config, sizes: ParallelDims) -> Iterator[str]:
    parallel = config.parallel
    parallel.dp, config.trainer.micro_batch_size = sizes.dp, sizes.micro_batch_size
    if sizes.device == "cpu" and sizes.world_size > _MAX_RANKS and sizes.dp > 2:
        given = parallel.replicas if parallel.zero else 1
        replicas = min(given, 2)
        dp = replicas * min(max(sizes.dp // given, 1), 2)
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


def _fewer_tokens(config: Config, data: TextSettings, sizes: ParallelDims) -> Iterator[str]:
    trainer, parameters = config.trainer, config.model.estimated_parameters() or 0

    def is_slow() -> bool:
        return 6 * parameters * trainer.batch_size * data.sample_length > _MAX_FLOPS

    if is_slow() and (batch_size := int(config.parallel.dp) * sizes.pp * 2) < trainer.batch_size:
        trainer.batch_size, trainer.micro_batch_size = batch_size, 1
        yield f"trainer.batch_size={batch_size} trainer.micro_batch_size=1"
    # A shorter sample could lose a record's whole completion.
    has_prompts = config.generates or any(part.prompt_field for part in (data, *data.parts().values()))
    if is_slow() and not has_prompts and (seq_len := -(-64 // sizes.tp) * sizes.tp) < data.sample_length:
        data.seq_len = seq_len
        yield f"data.seq_len={seq_len}"


def _smaller_model(config: Config, sizes: ParallelDims) -> Iterator[str]:
    """Only lack of memory is a reason, since the user's own weights are what they want verified."""
    candidates, lora = config.model.smaller(max(sizes.pp * sizes.virtual_stages, 2)), config.lora
    while _bytes_needed(config) > _bytes_allowed() and (candidate := next(candidates, None)):
        config.model, change = candidate
        # An adapter to start from fits only the model that it was made for.
        lora.init_from = config.checkpoint.init_from = None
        yield change
        # The layers that a target names by number may be gone.
        targets = [re.sub(r"(?<![^.])[][\d?*!-]+(?![^.])", "*", name) for name in lora.target_list or ()]
        if targets != list(lora.target_list or ()):
            lora.targets = list(dict.fromkeys(targets))
            yield f"lora.targets=[{','.join(lora.targets)}]"


def _bytes_needed(config: Config) -> int:
    parallel = config.parallel
    copies = int(parallel.dp) * parallel.cp
    if config.lora.rank:
        per_parameter = _FROZEN_BYTES * (copies + 1)
    else:
        unsharded = parallel.replicas if parallel.zero else copies
        per_parameter = _WORKING_BYTES * copies + _STATE_BYTES * unsharded + _PLAIN_BYTES
    ranks = int(parallel.dp) * parallel.ranks_per_sample
    return (config.model.estimated_parameters() or 0) * per_parameter + ranks * _BYTES_PER_RANK


def _bytes_allowed() -> int:
    """The rest is for activations and for other programs."""
    return host_memory() * 3 // 4
