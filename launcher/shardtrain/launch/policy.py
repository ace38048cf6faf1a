"""Measures how long a rank has been silent, and records where it stands."""

import logging
import time
from pathlib import Path

from shardtrain.core.rank import Pulse
from shardtrain.report.console import logging_to

logger = logging.getLogger(__name__)

GRACE_SECONDS = 4.0
"""How long the other ranks get to close their files after one has failed."""


class Silence:
    """Must be asked several times a second. Time in which the asker was suspended too does not count."""

    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse
        self._beats = 0
        self._seconds = 0.0
        self._asked = time.monotonic()

    def seconds(self) -> float:
        now, beats = time.monotonic(), self._pulse.cells[Pulse.BEATS]
        self._seconds = self._seconds + min(now - self._asked, 0.5) if beats == self._beats else 0.0
        self._asked, self._beats = now, beats
        return self._seconds


def log_stack(log_file: Path, rank: int, stacks: str) -> None:
    with logging_to(log_file, visible=False, rank=rank):
        logger.debug("Stack of rank %d:\n%s", rank, stacks.rstrip())
