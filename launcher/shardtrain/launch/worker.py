"""What every rank does, whoever started it."""

import importlib
import logging
import os
import pickle
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Pulse, Rank, bounded_wait
from shardtrain.launch import failures
from shardtrain.launch.failures import Outcome
from shardtrain.launch.host import threads_per_rank
from shardtrain.launch.job_spec import Job

logger = logging.getLogger(__name__)

# The stall watch gives the better report, so it has to fire before a collective gives up.
_COLLECTIVE_MARGIN_SECONDS = 60


def loopback_interface() -> str:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")


def collective_timeout(job: Job) -> timedelta:
    return bounded_wait(job.timeout + _COLLECTIVE_MARGIN_SECONDS)


def work(
    job: Job,
    store: dist.Store,
    pulse: Pulse,
    *,
    rank: int,
    gpu: int,
    num_sharing_cores: int,
    restarts: int,
) -> Any:
    """Sets this process up as a rank, and runs the job's function."""
    torch.set_num_threads(threads_per_rank(num_sharing_cores))
    device = _claim_gpu(gpu) if job.device == "cuda" else torch.device("cpu")
    logger.debug(
        "Process %d on %s: %s, %d threads", os.getpid(), socket.gethostname(), device, torch.get_num_threads()
    )
    module, _, name = job.target.partition(":")
    function: Callable[[Any, Rank], Any] = getattr(importlib.import_module(module), name)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=rank,
        world_size=job.world_size,
        timeout=collective_timeout(job),
    )
    this_rank = Rank(device, restarts, pulse)
    this_rank.heartbeat()
    return function(job.payload, this_rank)


def outcome_of(run: Callable[[], Any], job: Job, rank: int) -> Outcome:
    try:
        result = run()
        return pickle.dumps(result if rank == 0 else None)
    except BaseException as error:
        failure = failures.from_exception(error, rank, job.log_file)
        logger.debug("The rank ends: %s", error, exc_info=None if failure.interrupted else error)
        return failure


def _claim_gpu(index: int) -> torch.device:
    if index >= torch.cuda.device_count():
        raise Refusal(
            f"This host runs at least {index + 1} ranks, but torch sees {torch.cuda.device_count()} GPUs. "
            "Run one rank for each GPU, or set trainer.device=cpu. `shardtrain doctor` shows what is visible."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
