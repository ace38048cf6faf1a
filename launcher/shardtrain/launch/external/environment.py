"""Recognises "given" ranks, those that torchrun or srun started, by their environment variables."""

import os
import re
from dataclasses import dataclass

from shardtrain.core.errors import Refusal

# SLURM numbers a batch script and an interactive shell as steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class GivenRanks:
    rank: int
    world_size: int
    local_rank: int
    restarts: int
    address: str
    """Of rank 0's host."""
    port: int
    one_host: bool


def given_ranks() -> GivenRanks | None:
    """None for a lone process, which starts its own ranks."""
    given = _from_torchrun() or _from_submitit_local() or _from_srun()
    if given and not 0 <= given.rank < given.world_size:
        raise Refusal(
            f"The environment makes this process rank {given.rank} of {given.world_size}. "
            "Correct RANK and WORLD_SIZE, or unset them to let shardtrain start its own ranks."
        )
    return given


def is_leader() -> bool:
    """Whether this process is the one that writes the run's folder and talks to the user."""
    given = given_ranks()
    return given is None or given.rank == 0


def _from_torchrun() -> GivenRanks | None:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    return GivenRanks(
        rank=rank,
        world_size=world_size,
        local_rank=_number("LOCAL_RANK", 0),
        restarts=_number("TORCHELASTIC_RESTART_COUNT", 0),
        address=os.environ["MASTER_ADDR"],
        port=_number("MASTER_PORT"),
        one_host=_number("LOCAL_WORLD_SIZE", 1) == world_size,
    )


def _from_submitit_local() -> GivenRanks | None:
    """On a cluster submitit starts its tasks with srun. Its local executor has variables of its own."""
    if "SUBMITIT_LOCAL_GLOBALID" not in os.environ or (world_size := _number("SUBMITIT_LOCAL_NTASKS")) == 1:
        return None
    rank, job = _number("SUBMITIT_LOCAL_GLOBALID"), _number("SUBMITIT_LOCAL_JOB_ID")
    return GivenRanks(rank, world_size, rank, 0, "127.0.0.1", _port_for(job, 0), one_host=True)


def _port_for(job: int, step: int) -> int:
    """Below the ports that Linux hands out, and different for jobs and steps that share a host."""
    return 20000 + (job * 31 + step) % 10000


def _from_srun() -> GivenRanks | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too. Only the tasks of srun have a step.
    steps = {"SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS"}
    if "SLURM_PROCID" not in os.environ or steps.isdisjoint(os.environ):
        return None
    step = _number("SLURM_STEP_ID", _number("SLURM_STEPID", 0))
    world_size = _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS", 1))
    if step >= _FIRST_SPECIAL_STEP or world_size == 1:
        return None
    job = _number("SLURM_JOB_ID", 0)
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "localhost")
    one_host = first_host(hosts) == hosts
    return GivenRanks(
        rank=_number("SLURM_PROCID"),
        world_size=world_size,
        local_rank=_number("SLURM_LOCALID", 0),
        restarts=_number("SLURM_RESTART_COUNT", 0),
        address=os.environ.get("MASTER_ADDR") or ("127.0.0.1" if one_host else first_host(hosts)),
        port=_number("MASTER_PORT", _port_for(job, step)),
        one_host=one_host and "MASTER_ADDR" not in os.environ,
    )


def first_host(hosts: str) -> str:
    """`gpu[07-09,12],login` gives `gpu07`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]


def _number(name: str, default: int | None = None) -> int:
    value = os.environ.get(name, default)
    try:
        return int("" if value is None else value)
    except ValueError:
        found = "is not set" if value is None else f"is {value!r}"
        raise Refusal(f"The environment variable {name} {found}. Set it to a whole number.") from None
