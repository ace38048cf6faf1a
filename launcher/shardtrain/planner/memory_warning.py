"""Warns, before training allocates anything, if the layout will not fit in memory."""

import logging
import socket
from collections.abc import Sequence

import torch
from torch import nn

from shardtrain.core.axis import Axis
from shardtrain.planner.capacity import host_memory
from shardtrain.planner.forecast import Forecaster, RankMemory
from shardtrain.planner.runtime import CPU_SHARED, runtime_usage
from shardtrain.report import text
from shardtrain.run.builders import build_objective
from shardtrain.run.request import Request

log = logging.getLogger(__name__)

# More than any layout holds: for a parameter, and for a token and each row or column of a weight.
_BYTES_PER_PARAMETER, _BYTES_PER_FEATURE = 40, 16


def warn_if_short(request: Request, plain: nn.Module, world: Axis, device: torch.device) -> None:
    hosts = world.all_gather_objects(socket.gethostname())
    if world.rank == 0:
        try:
            gpu_bytes = (
                torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
            )
            if warning := shortage(request, plain, hosts, host_memory(), gpu_bytes):
                log.warning(warning)
        except Exception:  # Training either works all the same, or meets the fault and explains it.
            log.debug("The run's memory could not be planned.", exc_info=True)
    # The others must not use up the memory before the warning is out.
    world.all_gather_objects(None)


def shortage(
    request: Request, plain: nn.Module, hosts: Sequence[str], host_bytes: int, gpu_bytes: int | None
) -> str | None:
    """`hosts` names each rank's host. All are taken to be like this one."""
    bound = upper_bound(request, plain)
    if bound * max(map(hosts.count, set(hosts))) <= host_bytes and bound <= (gpu_bytes or bound):
        return None
    # A user's forward may cache what it computes, and a tensor with no values must not get into that.
    may_run, built_whole = not request.model.runs_user_code, not any(p.is_meta for p in plain.parameters())
    objective = build_objective(request.config, request.working_folder)
    planner = Forecaster(plain, objective, built_whole=built_whole, may_run=may_run)
    forecast = planner.forecast(request.config, request.arrangement)
    ranks = forecast.by_world_rank()
    needs = "This layout needs " + ("at least" if forecast.sketch.unknown else "about")
    fix = f"`shardtrain plan` with the same overrides shows why, and with --ranks {len(ranks)} what fits."
    if gpu_bytes is not None and (needed := max(rank.needed for rank in ranks)) > gpu_bytes:
        return f"{needs} {text.size(needed)} on a GPU that has {text.size(gpu_bytes)}. {fix}"
    by_host = ([rank for rank, its in zip(ranks, hosts, strict=True) if its == host] for host in set(hosts))
    if (needed := max(map(host_need, by_host))) > host_bytes:
        return f"{needs} {text.size(needed)} on a host that allows {text.size(host_bytes)}. {fix}"
    return None


def host_need(ranks: Sequence[RankMemory]) -> int:
    """Of ranks on one host, which share the pages of torch itself."""
    return sum(r.needed if r.on_cpu else r.total("host") for r in ranks) - CPU_SHARED * (len(ranks) - 1)


def upper_bound(request: Request, plain: nn.Module) -> int:
    """Of any rank's memory. It takes no time, and spares a small run the forecast."""
    config, sizes, shapes = request.config, request.arrangement, [p.shape for p in plain.parameters()]
    seq_len = config.data.seq_len or 0
    samples = sizes.micro_batch_size if sizes.pp == 1 else config.trainer.batch_size // sizes.dp
    scores = config.model.attention_scores(seq_len)
    activations = _BYTES_PER_FEATURE * samples * seq_len * (sum(map(sum, shapes)) + scores)
    tensors = _BYTES_PER_PARAMETER * sum(shape.numel() for shape in shapes) + activations
    return tensors + max(runtime_usage(sizes.device, tensors, activations).values())
