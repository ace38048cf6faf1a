"""Runs one function on every rank. Importing this module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardtrain.launch.external.environment import given_ranks
from shardtrain.launch.local import client
from shardtrain.report.console import logging_to


@dataclass(frozen=True)
class Job:
    target: str
    """As `module:function`. Each rank calls `function(payload, rank)`."""
    payload: Any
    world_size: int
    device: str
    """`cpu` or `cuda`."""
    log_file: Path
    timeout: float = 600.0
    """Seconds that a rank may go without a heartbeat."""
    max_restarts: int = 0
    fingerprint: Mapping[str, str] = field(default_factory=dict)
    """What must be the same on all given ranks, by name."""
    imports_from_cwd: bool = True
    """A job with no code of the user's needs none, and the working folder may be a stranger's run."""


def warm_up() -> None:
    """Starts loading torch for the ranks, and returns at once."""
    if given_ranks() is None:
        client.warm_up()


def run(job: Job) -> Any:
    """Returns rank 0's result, or raises one ShardtrainError with the cause of the failure.

    Given ranks each raise the same error, and only rank 0 should show it.
    """
    given = given_ranks()
    if given is None:
        with logging_to(job.log_file, visible=True):
            return client.run(job)
    from shardtrain.launch.external import rank

    with logging_to(job.log_file, visible=given.rank == 0, rank=given.rank):
        return rank.run(job, given)
