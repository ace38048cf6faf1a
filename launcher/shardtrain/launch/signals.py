"""The signals that ask a job to stop."""

import _thread
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardtrain.launch.failures import signal_name

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
STACK_SIGNAL = signal.SIGUSR2


class StopRequests:
    """Remembers the first stop signal, and notices a second Ctrl-C."""

    # Wrappers like `timeout` pass on a signal that the whole process group gets anyway.
    ECHO_SECONDS = 0.05

    def __init__(self) -> None:
        self.first = 0
        self.insisted = False
        self._interrupted_at = math.inf

    def add(self, number: int) -> None:
        self.first = self.first or number
        if number == signal.SIGINT:
            now = time.monotonic()
            self.insisted |= now - self._interrupted_at > self.ECHO_SECONDS
            self._interrupted_at = min(self._interrupted_at, now)


@contextmanager
def catching(handler: Callable[[int], None]) -> Iterator[None]:
    """Sends the stop signals to `handler`. Python allows that only on the main thread."""
    numbers = set(STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ())
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # Under nohup, the run outlives its terminal.
        numbers.discard(signal.SIGHUP)
    before = {number: signal.signal(number, lambda number, frame: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def announce_stop(number: int) -> None:
    """Safe in a handler: the code that it interrupted may be drawing, so another thread prints."""
    again = " Press Ctrl-C again to stop at once." if number == signal.SIGINT else ""
    _thread.start_new_thread(logger.info, (f"{signal_name(number)}: stopping after this step.{again}",))
