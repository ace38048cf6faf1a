"""A time limit for the user's code, which stays in the main thread, where it may set alarms of its own."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Overdue(BaseException):
    """It is no Exception, so that the code that it interrupts does not swallow it."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Only the main thread can be interrupted, so any other has no limit."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise Overdue

    # The code may use SIGALRM itself, as checkers of mathematics do.
    before = signal.signal(signal.SIGVTALRM, interrupt)
    target = threading.get_ident(), signal.SIGVTALRM
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), signal.pthread_kill, target)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, before)
