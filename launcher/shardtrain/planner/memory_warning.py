"""Before training allocates anything, warns of a layout that may not fit, and refuses one that cannot."""

import logging
import socket
from collections.abc import Sequence

import torch
from torch import nn

from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.planner.capacity import host_memory, swap_space
from shardtrain.planner.forecast import Forecaster
from shardtrain.planner.generation import cache_usage, judges_usage
from shardtrain.planner.runtime import runtime_usage
from shardtrain.planner.teacher import teacher_usage
from shardtrain.report import text
from shardtrain.run.builders import build_objective
from shardtrain.run.request import Request

log = logging.getLogger(__name__)

# These are upper bounds for any layout: the bytes for a parameter, and for a token and each row or column of
# a weight.
_BYTES_PER_PARAMETER, _BYTES_PER_FEATURE = 40, 16
_HOPELESS = 2
"""A run is refused if it needs this many times the memory that there is. No forecast is so far off."""


class _CannotFit(Refusal):
    pass


def warn_if_short(request: Request, plain: nn.Module, world: Axis, device: torch.device) -> None:
    hosts = world.all_gather_objects(socket.gethostname())
    refusal = None
    if world.rank == 0:
        try:
            gpu_bytes = (
                torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
            )
            if warning := shortage(request, plain, hosts, host_memory(), gpu_bytes):
                log.warning(warning)
        except _CannotFit as error:
            refusal = str(error)
        # If the forecast fails, training will either work anyway or hit the same error and explain it.
        except Exception:
            log.debug("The run's memory could not be planned.", exc_info=True)
    # The other ranks wait, so that they cannot use up the memory before the warning is printed.
    if refusal := world.all_gather_objects(refusal)[0]:
        raise Refusal(refusal)


def shortage(
    request: Request, plain: nn.Module, hosts: Sequence[str], host_bytes: int, gpu_bytes: int | None
) -> str | None:
    """Checks whether the run fits. `hosts` names each rank's host, and all are assumed to be like ours."""
    bound = upper_bound(request, plain)
    if bound * max(map(hosts.count, set(hosts))) <= host_bytes and bound <= (gpu_bytes or bound):
        return None
    # A user's forward may cache what it computes, and meta tensors must not get into that cache.
    may_run, built_whole = not request.model.runs_user_code, not any(p.is_meta for p in plain.parameters())
    objective = build_objective(request.config, request.working_folder, request.corpus)
    planner = Forecaster(plain, objective, built_whole=built_whole, may_run=may_run)
    forecast = planner.forecast(request.config, request.dims)
    ranks = forecast.by_world_rank()
    needs = "This layout needs " + ("at least" if forecast.model.unknown else "about")
    fix = f"`shardtrain plan` with the same overrides shows why, and with --ranks {len(ranks)} what fits."
    places = [(forecast.host_bytes(hosts), "a host that allows", host_bytes, swap_space())]
    if gpu_bytes is not None:
        places.insert(0, (max(rank.needed for rank in ranks), "a GPU that has", gpu_bytes, 0))
    warning = None
    for needed, place, size, swap in places:
        message = f"{needs} {text.size(needed)} on {place} {text.size(size)}. {fix}"
        if needed > _HOPELESS * (size + swap):
            raise _CannotFit(message)
        warning = warning or (message if needed > size else None)
    return warning


def upper_bound(request: Request, plain: nn.Module) -> int:
    """An upper bound on any rank's memory. It is instant, so a small run can skip the forecast."""
    config, sizes, shapes = request.config, request.dims, [p.shape for p in plain.parameters()]
    seq_len = config.data.sample_length or 0
    samples = sizes.micro_batch_size if sizes.pp == 1 else config.trainer.batch_size // sizes.dp
    scores = config.model.attention_scores(seq_len)
    activations = _BYTES_PER_FEATURE * samples * seq_len * (sum(map(sum, shapes)) + scores)
    tensors = _BYTES_PER_PARAMETER * sum(shape.numel() for shape in shapes) + activations
    tensors += teacher_usage(config, sizes, torch.float32, 1).total()
    if config.generates:
        tensors += (
            cache_usage(config, sizes, torch.float32) + judges_usage(config, sizes, torch.float32, 1)
        ).total()
    return tensors + max(runtime_usage(sizes.device, tensors, activations).values())
