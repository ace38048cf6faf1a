"""Keeps given ranks in step before a job starts. In a lone process, these functions do nothing.

Every given rank must call them in the same order.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shardtrain.core.errors import ShardtrainError
from shardtrain.launch.external.environment import given_ranks
from shardtrain.launch.failures import Failure

if TYPE_CHECKING:
    from shardtrain.launch.external.control_channel import ControlChannel


def agree(key: str, value: str) -> str:
    """Rank 0's value. Ranks that torchrun restarts get the first try's, unless that was empty."""
    return channel.agree(key, value) if (channel := _channel()) else value


def of_rank_0(value: Any) -> Any:
    """As `agree`, for a JSON value that a restart must not bring back."""
    return channel.share(value)[0] if (channel := _channel()) else value


def was_restarted() -> bool:
    """Whether torchrun or SLURM has run this command before."""
    if channel := _channel():
        return channel.restarts > 0
    # A job that comes back with one task has no given ranks.
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


@contextmanager
def together() -> Iterator[None]:
    """Raises on every rank a ShardtrainError that any of them meets, as one host may lack a file."""
    channel, fault = _channel(), None
    try:
        yield
    except ShardtrainError as error:
        if channel is None:
            raise
        fault = str(error), error.exit_status
    faults = channel.share(fault) if channel else []
    for rank, (message, exit_status) in ((rank, one) for rank, one in enumerate(faults) if one):
        raise Failure(message if all(faults) else f"On rank {rank}: {message}", exit_status).error()


def _channel() -> "ControlChannel | None":
    if (given := given_ranks()) is None:
        return None
    from shardtrain.launch.external.control_channel import join  # It imports torch.

    return join(given)
