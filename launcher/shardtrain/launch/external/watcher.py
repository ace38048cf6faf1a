"""Given ranks have no supervisor process, so a thread in each applies the failure policy.

Each thread sends its rank's outcome to rank 0, which decides the job's outcome and sends that back.
"""

import faulthandler
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any, NoReturn, Self

from shardtrain.core.io.files import open_to_append
from shardtrain.core.rank import Pulse, bounded_wait
from shardtrain.launch import failures, signals
from shardtrain.launch.external.control_channel import LOST, ControlChannel
from shardtrain.launch.failures import Failure, Outcome
from shardtrain.launch.job_spec import Job
from shardtrain.launch.policy import GRACE_SECONDS, FailurePolicy
from shardtrain.report.console import print_error

logger = logging.getLogger(__name__)

# Each poll takes the GIL from the training thread.
_POLL_SECONDS = 0.1


class Watcher:
    def __init__(self, job: Job, channel: ControlChannel, pulse: Pulse) -> None:
        self._job, self._channel, self._pulse = job, channel, pulse
        # The wait for a truer cause is short, because the ranks close their files after the verdict.
        self._policy = FailurePolicy(job, {channel.rank: pulse}, patience=1.0)
        self._stops = signals.StopRequests()
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._interruptible = False
        self._prints_errors = channel.rank == 0
        self._outcome: Outcome | None = None
        self._verdict: Outcome = b""
        self._decided, self._finished = threading.Event(), threading.Event()

    @contextmanager
    def watching(self) -> Iterator[Self]:
        self._channel.round += 1
        with ExitStack() as stack:
            self._log = stack.enter_context(open_to_append(self._job.log_file))
            # Python's handlers wait for the main thread, which may be in C. This socket is told at once.
            self._signals, alarm = map(stack.enter_context, socket.socketpair())
            self._signals.setblocking(False)
            alarm.setblocking(False)
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(alarm.fileno()))
            stack.enter_context(signals.catching(self._on_signal))
            thread = threading.Thread(target=self._watch, name="shardtrain watcher", daemon=True)
            thread.start()
            yield self
            self._finished.set()
            thread.join()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False

    def verdict_after(self, outcome: Outcome) -> Outcome:
        """Hands in this rank's outcome, and waits for that of the whole job."""
        self._outcome = outcome
        self._decided.wait()
        return self._verdict

    def _on_signal(self, number: int) -> None:
        self._pulse.request_stop(number)
        if self._interruptible and not self._policy.stops_gracefully:
            raise failures.from_signal(number, "before training began").error()

    def _watch(self) -> None:
        verdict = self._decide() if self._channel.rank == 0 else self._ask()
        faulthandler.cancel_dump_traceback_later()
        if self._stops.first and not isinstance(verdict, Failure):
            verdict = failures.from_signal(self._stops.first, "as the run finished")
        if isinstance(verdict, Failure):
            logger.debug("The job ends: %s", verdict.message)
            if verdict.stalled:
                self._log_stack()
            if self._prints_errors and self._channel.rank != 0:
                print_error(verdict.message)
                self._prints_errors = False
        self._verdict = verdict
        self._decided.set()
        if isinstance(verdict, Failure) and not self._finished.wait(GRACE_SECONDS):
            self._exit(verdict)

    def _decide(self) -> Outcome:
        policy, deadline = self._policy, math.inf
        while (verdict := policy.verdict()) is None:
            if (own := self._own_outcome()) is not None:
                policy.record(0, own)
                deadline = min(deadline, time.monotonic() + self._job.timeout + GRACE_SECONDS)
            unheard = self._channel.peers.keys() - policy.outcomes.keys()
            for rank, message in self._channel.receive(unheard, _POLL_SECONDS).items():
                policy.record(rank, _decoded(message, rank))
            for rank in unheard if time.monotonic() > deadline else ():
                policy.record(rank, failures.from_stall(self._job.timeout, self._job.log_file))
        self._channel.send(_encoded(verdict))
        return verdict

    def _ask(self) -> Outcome:
        sent: Outcome | None = None
        deadline = math.inf
        while time.monotonic() < deadline:
            own = self._own_outcome()
            if sent is None and own is not None:
                self._channel.send(_encoded(sent := own))
                patience = 0 if self._policy.is_urgent(own) else self._job.timeout
                deadline = time.monotonic() + patience + GRACE_SECONDS
            for message in self._channel.receive([0], _POLL_SECONDS).values():
                self._prints_errors = message is LOST and self._channel.rank == 1
                return _decoded(message, 0)
        self._prints_errors = self._channel.rank == 1
        if isinstance(sent, Failure):
            return sent
        return failures.from_stall(self._job.timeout, self._job.log_file)

    def _own_outcome(self) -> Outcome | None:
        """This rank's outcome, once it has one."""
        # C code that keeps the GIL stops this thread too. Then this timer, which needs no GIL, ends the rank.
        limit = bounded_wait(self._job.timeout + 2 * GRACE_SECONDS)
        faulthandler.dump_traceback_later(limit.total_seconds(), exit=True, file=self._log)
        with suppress(BlockingIOError):
            for number in filter(signals.STOP_SIGNALS.__contains__, self._signals.recv(64)):
                if not self._stops.first and self._policy.stops_gracefully:
                    signals.announce_stop(number)
                self._stops.add(number)
        if self._stops.insisted:
            self._exit(failures.from_second_interrupt())
        if self._launcher not in (None, os.getppid()):
            return Failure(f"The torchrun agent of rank {self._channel.rank} has ended, so the job ends too.")
        return self._outcome or self._policy.check_running(self._stops.first)

    def _log_stack(self) -> None:
        # Written in one piece, so that the stacks of ranks that share the log do not mix.
        frames = sys._current_frames()
        stacks = (
            f"Thread {thread.name} (most recent call last):\n{''.join(traceback.format_stack(frame))}"
            for thread in threading.enumerate()
            if thread is not threading.current_thread() and (frame := frames.get(thread.ident or 0))
        )
        logger.debug("Stack of rank %d:\n%s", self._channel.rank, "".join(stacks).rstrip())

    def _exit(self, failure: Failure) -> NoReturn:
        """Nothing else gets a thread out of a collective."""
        if self._prints_errors:
            print_error(failure.message)
        os._exit(failure.exit_status)


def _encoded(outcome: Outcome) -> Any:
    return asdict(outcome) if isinstance(outcome, Failure) else outcome.hex()


def _decoded(message: Any, rank: int) -> Outcome:
    if message is LOST:
        return Failure(
            f"Rank {rank} was killed, or its host was lost; the launcher's output names the signal. "
            f"If that is SIGKILL, it may have run out of memory. {failures.MEMORY_ADVICE}"
        )
    return Failure(**message) if isinstance(message, dict) else bytes.fromhex(message)
