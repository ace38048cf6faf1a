"""What a rank and its launcher tell each other."""

import mmap
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING

from shardtrain.core.errors import ShardtrainError

if TYPE_CHECKING:
    import torch


def bounded_wait(seconds: float) -> timedelta:
    """Caps a timeout at 24 days, since torch, gloo and Python hold some as 32-bit milliseconds."""
    return timedelta(seconds=min(seconds, 24 * 86400))


class Interrupted(ShardtrainError):
    """A signal stopped the run. The message says what was saved, and how to go on."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = int(signal_number)
        self.exit_status = 128 + self.signal_number

    def __reduce__(self) -> tuple[type["Interrupted"], tuple[int, str]]:
        return type(self), (self.signal_number, str(self))


class PeerFailed(ShardtrainError):
    """This rank ends because another has met an error, which that one reports."""

    def __str__(self) -> str:
        return "Another rank has failed."


class Pulse:
    """A rank's heartbeat and stop signal, in anonymous memory that its supervisor shares across the fork."""

    BEATS, STOP_SIGNAL, POLLS_STOP = range(3)

    def __init__(self) -> None:
        self.cells = memoryview(mmap.mmap(-1, mmap.PAGESIZE)).cast("q")

    def request_stop(self, signal_number: int) -> None:
        self.cells[self.STOP_SIGNAL] = self.cells[self.STOP_SIGNAL] or signal_number


@dataclass(frozen=True)
class Rank:
    """One process's place in the job. The launcher passes it to the function that the job runs."""

    device: "torch.device"
    restarts: int = 0
    """How many times the job has been started again after a failure."""
    pulse: Pulse = field(default_factory=Pulse, repr=False, compare=False)

    @property
    def stop_signal(self) -> int:
        """0, or the number of the signal that asks the job to stop.

        Reading this turns on graceful shutdown, and the caller must then poll it every step. Until it is
        first read, such a signal ends the job at once.
        """
        self.pulse.cells[Pulse.POLLS_STOP] = 1
        return self.pulse.cells[Pulse.STOP_SIGNAL]

    def heartbeat(self) -> None:
        """Shows progress. A rank that stays silent for the job's timeout ends the job."""
        self.pulse.cells[Pulse.BEATS] += 1
