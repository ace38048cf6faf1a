"""Runs one function on every rank. Importing this module does not import torch."""

from typing import Any

from shardtrain.launch.external.environment import given_ranks
from shardtrain.launch.job_spec import Job
from shardtrain.launch.local import client
from shardtrain.report.console import logging_to

__all__ = ["Job", "run", "warm_up"]


def warm_up() -> None:
    """Starts loading torch for the ranks, and returns at once."""
    if given_ranks() is None:
        client.warm_up()


def run(job: Job) -> Any:
    """Returns rank 0's result, or raises one ShardtrainError with the cause of the failure.

    Under torchrun or srun every rank raises the same error, and only rank 0 should print it.
    """
    given = given_ranks()
    if given is None:
        with logging_to(job.log_file, visible=True):
            return client.run(job)
    from shardtrain.launch.external import rank

    # Rank 0 made the folder, but this host may not see it.
    job.log_file.parent.mkdir(parents=True, exist_ok=True)
    with logging_to(job.log_file, visible=given.rank == 0, rank=given.rank):
        return rank.run(job, given)
