"""The failure policy: when a job is over, and what its outcome is. Both kinds of launch follow it."""

import math
import time
from collections.abc import Mapping

from shardtrain.core.rank import Pulse
from shardtrain.launch import failures
from shardtrain.launch.failures import Failure, Outcome
from shardtrain.launch.job_spec import Job

GRACE_SECONDS = 4.0
"""How long the other ranks get to close their files after one has failed."""


class FailurePolicy:
    """Collects the ranks' outcomes. `pulses` has those ranks whose memory this process shares."""

    def __init__(self, job: Job, pulses: Mapping[int, Pulse], patience: float) -> None:
        """After a first failure, the others have `patience` seconds to report a truer cause."""
        self.outcomes: dict[int, Outcome] = {}
        self._job, self._pulses, self._patience = job, pulses, patience
        self._deadline = math.inf
        self._beats = dict.fromkeys(pulses, 0)
        self._silent_seconds = dict.fromkeys(pulses, 0.0)
        self._checked_at = time.monotonic()

    @property
    def stops_gracefully(self) -> bool:
        return any(pulse.cells[Pulse.POLLS_STOP] for pulse in self._pulses.values())

    def is_urgent(self, outcome: Outcome) -> bool:
        """After a graceful stop the other ranks may still be saving, and they get all the time they need."""
        return isinstance(outcome, Failure) and not (outcome.interrupted and self.stops_gracefully)

    def record(self, rank: int, outcome: Outcome) -> None:
        self.outcomes.setdefault(rank, outcome)
        if self.is_urgent(outcome):
            self._deadline = min(self._deadline, time.monotonic() + self._patience)

    def verdict(self) -> Outcome | None:
        """The whole job's outcome, or None while it is worth waiting for more ranks."""
        if len(self.outcomes) < self._job.world_size and time.monotonic() < self._deadline:
            return None
        failed = [outcome for outcome in self.outcomes.values() if isinstance(outcome, Failure)]
        return failures.cause(failed) if failed else self.outcomes[0]

    def check_running(self, stop_signal: int) -> Failure | None:
        """A reason to end ranks that are still running. Call it several times a second."""
        # A longer gap means that this process was suspended too, and that time does not count.
        now = time.monotonic()
        elapsed, self._checked_at = min(now - self._checked_at, 0.5), now
        if self._deadline < math.inf:
            return None
        if stop_signal and not self.stops_gracefully:
            return failures.from_signal(stop_signal, "before training began")
        for rank in self._pulses.keys() - self.outcomes.keys():
            beats = self._pulses[rank].cells[Pulse.BEATS]
            silent = self._silent_seconds[rank] + elapsed if beats == self._beats[rank] else 0.0
            self._beats[rank], self._silent_seconds[rank] = beats, silent
            if silent > self._job.timeout:
                return failures.from_stall(self._job.timeout, self._job.log_file)
        return None
