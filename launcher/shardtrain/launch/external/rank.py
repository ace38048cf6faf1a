"""A job on ranks that torchrun or srun started: this process is one of them."""

import gc
import importlib
import logging
import os
import pickle
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Pulse
from shardtrain.launch import gpus, worker
from shardtrain.launch.external.agreement import together
from shardtrain.launch.external.control_channel import join
from shardtrain.launch.external.environment import GivenRanks
from shardtrain.launch.external.watcher import Watcher
from shardtrain.launch.failures import Failure
from shardtrain.launch.host import allowed_cores
from shardtrain.launch.job_spec import Job

logger = logging.getLogger(__name__)


def run(job: Job, given: GivenRanks) -> Any:
    channel = join(given)
    check_same(channel.share({"the number of ranks": str(job.world_size), **job.fingerprint}))
    if job.world_size != given.world_size:
        raise Refusal(
            f"parallel.dp × cp × tp × pp is {job.world_size}, but the launcher started {given.world_size} "
            "ranks. Set parallel.dp=auto, or start as many ranks as the layout has."
        )
    if job.max_restarts and os.environ.get("TORCHELASTIC_MAX_RESTARTS") != str(job.max_restarts):
        logger.warning(
            "trainer.max_restarts has no effect on ranks that another launcher started. "
            "Use torchrun --max-restarts, or sbatch --requeue."
        )
    cores = f"{socket.gethostname()} {allowed_cores()}"
    num_sharing = channel.share(cores).count(cores)
    gpu = _choose_gpu(given) if job.device == "cuda" else 0
    pulse = Pulse()

    def work() -> object:
        with watcher.interruptible():
            return worker.work(
                job,
                channel.store(),
                pulse,
                rank=given.rank,
                gpu=gpu,
                num_sharing_cores=num_sharing,
                restarts=channel.restarts,
            )

    with _surroundings(job, channel.interface()), Watcher(job, channel, pulse).watching() as watcher:
        verdict = watcher.verdict_after(worker.outcome_of(work, job, given.rank))
        _disconnect()
    if isinstance(verdict, Failure):
        if given.rank != 0:  # The launcher ends all ranks when one exits, and rank 0 must print first.
            time.sleep(0.5)
        raise verdict.error()
    return pickle.loads(verdict)


def _choose_gpu(given: GivenRanks) -> int:
    """A rank may see all of its host's GPUs, or only its own, as under `srun --gpus-per-task=1`."""
    visible = gpus.visible_gpus()
    index = given.local_rank % len(visible)
    with together():
        gpus.check_architecture(visible[index], torch.cuda.get_arch_list())
    gpus.check_one_rank_each(join(given).share([gpus.host_identity(), visible[index].uuid]))
    return index


def check_same(fingerprints: Sequence[Mapping[str, str]]) -> None:
    first = fingerprints[0]
    for rank, other in enumerate(fingerprints):
        for name in {**first, **other}:
            if first.get(name) != other.get(name):
                here, there = (str(one.get(name, "unset"))[:200] for one in (first, other))
                raise Refusal(
                    f"The ranks disagree on {name}: rank 0 has {here}, and rank {rank} has {there}. "
                    "Give every host the same command, config files, data and version of shardtrain."
                )


@contextmanager
def _surroundings(job: Job, interface: str | None) -> Iterator[None]:
    """Sets up what a forked rank gets, and puts it back for the caller."""
    path, threads, excepthook = list(sys.path), torch.get_num_threads(), sys.excepthook
    choose = interface is not None and "GLOO_SOCKET_IFNAME" not in os.environ
    if choose:
        os.environ["GLOO_SOCKET_IFNAME"] = str(interface)
    if job.imports_from_cwd:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = path
        sys.excepthook = excepthook
        torch.set_num_threads(threads)
        if choose:
            del os.environ["GLOO_SOCKET_IFNAME"]


def _disconnect() -> None:
    """A group's sockets close only with its last reference, and closing them frees the waiting peers."""
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()
