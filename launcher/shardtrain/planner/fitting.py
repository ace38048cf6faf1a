"""Before training allocates anything, makes the passes as small as the memory needs them to be."""

import logging

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from shardtrain.config.layout_keys import (
    MICRO_BATCH,
    ORDER_OF_SUMS,
    RECOMPUTE,
    passes_of,
    smaller_passes,
)
from shardtrain.config.overrides import as_overrides
from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.axis import Axis
from shardtrain.core.config.targets import UserTarget
from shardtrain.core.errors import Refusal
from shardtrain.core.parameters import repeated_blocks
from shardtrain.data.store.splits import Records
from shardtrain.planner.buckets import Usage
from shardtrain.planner.capacity import swap_space
from shardtrain.planner.forecast import Forecast, Forecaster
from shardtrain.planner.generation import cache_usage
from shardtrain.planner.hardware import HEADROOM, Hardware, most_ranks_on_a_host
from shardtrain.planner.other_models import lasting_models, passing_reference
from shardtrain.planner.runtime import runtime_usage
from shardtrain.planner.search import Search
from shardtrain.report import text
from shardtrain.run.builders import build_objective
from shardtrain.run.request import Request
from shardtrain.tasks.model_loss import ModelLoss
from shardtrain.tasks.objective import Objective

log = logging.getLogger(__name__)

# These are upper bounds for any layout: the bytes for a parameter, and for a token and each row or column of
# a weight.
_BYTES_PER_PARAMETER, _BYTES_PER_FEATURE = 40, 16
_HOPELESS = 2
"""A run is refused if it needs this many times the memory that there is. No forecast is so far off."""


class _CannotFit(Refusal):
    pass


def fit_passes(request: Request, plain: nn.Module, world: Axis) -> ParallelDims:
    """Warns of a run that may not fit even so, and refuses one that cannot. Every rank must call it."""
    ranks_per_host = most_ranks_on_a_host(world)
    answer: ParallelDims | str = request.dims
    if world.rank == 0 and not request.config.parallel.auto:
        try:
            hardware = Hardware.here(request.config, request.dims.device, ranks_per_host)
            answer = fitted_dims(request, plain, hardware)
        except _CannotFit as error:
            answer = str(error)
        # If the forecast fails, training will either work anyway or hit the same error and explain it.
        except Exception:
            log.debug("The run's memory could not be planned.", exc_info=True)
    # The other ranks wait, so that they cannot use up the memory before the warning is printed.
    if isinstance(answer := world.all_gather_objects(answer)[0], str):
        raise Refusal(answer)
    return answer


def fitted_dims(request: Request, plain: nn.Module, hardware: Hardware) -> ParallelDims:
    config, bound = request.config, upper_bound(request, plain) / (1 - HEADROOM)
    if bound <= hardware.rank_bytes and bound * hardware.ranks_per_host <= hardware.host_bytes:
        return request.dims
    # A user's forward may cache what it computes, and meta tensors must not get into that cache.
    may_run, built_whole = not request.model.runs_user_code, not any(p.is_meta for p in plain.parameters())
    objective = build_objective(config, request.working_folder, request.corpus)
    planner = Forecaster(plain, objective, built_whole=built_whole, may_run=may_run)
    forecast = fitted(planner, config, request.dims, hardware)
    # `data.seq_len` is only a limit for records, and the forecast takes every pass to be full.
    splits = [part.train for part in request.corpus.parts] if request.corpus else []
    _check(forecast, hardware, is_full=not any(isinstance(split, Records) for split in splits))
    if changed := dict(passes_of(forecast.sizes).items() - passes_of(request.dims).items()):
        log.info(f"To fit the memory, this run has {' '.join(sorted(as_overrides(changed)))}.")
    return forecast.sizes


def fitted(planner: Forecaster, config: Config, sizes: ParallelDims, hardware: Hardware) -> Forecast:
    """With the fastest passes that fit, or else with the smallest. Only the keys that are `auto` change."""
    trainer, fixed = config.trainer, set(keys_to_keep(config, planner.plain, planner.objective))
    fixed |= {
        k for k, v in ((MICRO_BATCH, trainer.micro_batch_size), (RECOMPUTE, trainer.recompute)) if v != AUTO
    }
    search = Search(planner, config, hardware, fixed)
    largest = search.candidate(config, sizes)
    if hardware.holds(largest.forecast, HEADROOM) or largest.forecast.model.unknown:
        return largest.forecast
    return (search.fitting([largest]) or [search.leanest([largest])])[0].forecast


def keys_to_keep(config: Config, model: nn.Module, objective: Objective) -> dict[str, str]:
    """The layout keys that would change this run's result or cannot work, each with the reason."""
    reasons = {}
    is_own = isinstance(config.objective, UserTarget) and not objective.scores_each_token
    if is_own or isinstance(objective, ModelLoss):
        reasons[MICRO_BATCH] = "a loss of your own may compare the samples of a micro-batch"
    if config.trainer.bitwise:
        reasons |= dict.fromkeys(ORDER_OF_SUMS, "trainer.bitwise keeps the order of the sums")
    if any(isinstance(module, _BatchNorm) for module in model.modules()):
        reasons |= dict.fromkeys((MICRO_BATCH, RECOMPUTE), "batch norm takes statistics in every pass")
    if config.model.runs_user_code and not (config.model.plan(model) or any(repeated_blocks(model))):
        reasons[RECOMPUTE] = "the model has no blocks to compute again"
    return reasons


def fallback(request: Request, model: nn.Module, objective: Objective) -> dict[str, object] | str:
    """The passes to go on with if the run's own do not fit after all, or why there are none."""
    config, reasons = request.config, keys_to_keep(request.config, model, objective)
    is_chosen = config.parallel.auto and RECOMPUTE not in config.parallel.pinned
    if config.trainer.recompute is False and not is_chosen:
        reasons[RECOMPUTE] = "it was set so"
    if smaller := smaller_passes(config, request.dims, reasons):
        return passes_of(smaller[0])
    causes = (
        f"{key} stays, because {why}."
        for key, why in reasons.items()
        if smaller_passes(config, request.dims, {MICRO_BATCH, RECOMPUTE} - {key})
    )
    return " ".join(["Its passes cannot get smaller.", *causes])


def _check(forecast: Forecast, hardware: Hardware, *, is_full: bool) -> None:
    config, on_cpu = forecast.config, hardware.device == "cpu"
    needs = "This layout needs " + ("at least" if forecast.model.unknown else "about")
    fix = (
        "`shardtrain plan` with the same overrides shows why, and parallel.auto=true looks for one that fits."
    )
    if forecast.needed > (config.parallel.memory_bytes or forecast.needed):
        size = text.size(forecast.needed)
        raise _CannotFit(f"{needs} {size} a rank, and parallel.memory is {config.parallel.memory}. {fix}")
    places = [(hardware.on_a_host(forecast)[1], "a host that allows", hardware.host_bytes, swap_space())]
    if not on_cpu:
        places.insert(0, (forecast.needed, "a GPU that has", hardware.rank_bytes, 0))
    warning = None
    for needed, place, limit, swap in places:
        message = f"{needs} {text.size(needed)} on {place} {text.size(limit)}. {fix}"
        least = needed if is_full else min(needed, max(rank.lasting for rank in forecast.memory))
        if least > _HOPELESS * (limit + swap):
            raise _CannotFit(message)
        warning = warning or (message if needed > limit else None)
    if warning:
        log.warning(warning)


def upper_bound(request: Request, plain: nn.Module) -> int:
    """An upper bound on any rank's memory. It is instant, so a small run can skip the forecast."""
    config, sizes, shapes = request.config, request.dims, [p.shape for p in plain.parameters()]
    seq_len = config.data.sample_length or 0
    samples = sizes.micro_batch_size if sizes.pp == 1 else config.trainer.batch_size // sizes.dp
    tokens = samples * seq_len * getattr(config.objective, "sequences", 1)
    activations = (
        _BYTES_PER_FEATURE * tokens * (sum(map(sum, shapes)) + config.model.attention_scores(seq_len))
    )
    tensors = _BYTES_PER_PARAMETER * sum(shape.numel() for shape in shapes) + activations
    tensors += sum(
        usage(config, sizes, torch.float32, 1).total() for usage in (lasting_models, passing_reference)
    )
    if config.generates:
        tensors += cache_usage(config, sizes, torch.float32).total()
    return tensors + max(
        runtime_usage(config, sizes, Usage({("device", "weights"): tensors}), activations).values()
    )
