"""Forks a job's ranks, watches them until there is an outcome, and restarts them after a failure."""

import logging
import os
import re
import signal
import socket
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait

from shardtrain.core.rank import Pulse
from shardtrain.launch import failures
from shardtrain.launch.failures import Failure, Outcome
from shardtrain.launch.host import num_oom_kills
from shardtrain.launch.local import rank as forked
from shardtrain.launch.local.client import POLL_SECONDS, JobRequest
from shardtrain.launch.policy import GRACE_SECONDS, FailurePolicy
from shardtrain.launch.signals import STACK_SIGNAL
from shardtrain.report.console import logging_to

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    """The process that asked for the job."""

    connection: Connection
    channel: socket.socket
    pid: int
    streams: list[int]

    def stop_signal(self) -> int:
        """0 unless it has sent one since the last call. Raises EOFError if it is gone."""
        if os.getppid() != self.pid:
            raise EOFError
        return int(self.connection.recv()) if self.connection.poll() else 0


def run_with_restarts(request: JobRequest, caller: Caller) -> Outcome:
    restarts, limit = 0, request.job.max_restarts
    while True:
        with closing(_Attempt(request, caller, restarts)) as attempt:
            outcome = attempt.run()
        if not isinstance(outcome, Failure) or not outcome.retry or attempt.stop_signal or restarts == limit:
            return outcome
        restarts += 1
        caller.connection.send(f"Restart {restarts} of {limit}: {outcome.message.splitlines()[0]}")


class _Process:
    def __init__(self, pid: int, pulse: Pulse, reports: Connection, stacks: int) -> None:
        self.pid, self.pulse, self.reports, self.stacks = pid, pulse, reports, stacks
        self.outcome: Outcome | None = None
        self.exit_code: int | None = None

    def poll(self) -> None:
        if self.exit_code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.exit_code = os.waitstatus_to_exitcode(status) if pid else None
        if not self.reports.closed and self.reports.poll():
            try:
                self.outcome = self.reports.recv()
            except (EOFError, OSError):
                self.reports.close()

    def send(self, number: int) -> None:
        if self.exit_code is None:
            os.kill(self.pid, number)

    def read_stacks(self, seconds: float = 0) -> str:
        """What the fault handler has written. It writes a few bytes at a time."""
        written = b""
        while wait([self.stacks], 0.1 if written else seconds) and (more := os.read(self.stacks, 65536)):
            written += more
        return written.decode(errors="replace")


class _Attempt:
    def __init__(self, request: JobRequest, caller: Caller, restarts: int) -> None:
        self.stop_signal = 0
        self._request = request
        self._job = request.job
        self._caller = caller
        self._restarts = restarts
        self._ranks: list[_Process] = []
        self._oom_kills = num_oom_kills()

    def run(self) -> Outcome:
        # Bound before any rank exists, the port cannot be taken, and no rank has to retry.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(self._job.world_size):
                self._ranks.append(self._fork(rank, listener))
        outcome = self._watch()
        if (isinstance(outcome, Failure) and outcome.stalled) or all(p.outcome is None for p in self._ranks):
            return outcome
        # Ranks get a moment to run their exit handlers, and to remove their temporary files.
        deadline = time.monotonic() + (1 if isinstance(outcome, Failure) else GRACE_SECONDS)
        for process in self._ranks:
            process.reports.close()
        while any(process.exit_code is None for process in self._ranks) and time.monotonic() < deadline:
            time.sleep(0.005)
            for process in self._ranks:
                process.poll()
        return outcome

    def _fork(self, rank: int, listener: socket.socket) -> _Process:
        pulse, (ours, theirs), (stacks_out, stacks_in) = Pulse(), Pipe(), os.pipe()
        server = os.getpid()
        if (pid := os.fork()) == 0:
            try:
                inherited = (process.reports for process in self._ranks)
                self._caller.channel.close()
                for end in (self._caller.connection, ours, *inherited):
                    end.close()
                forked.adopt(self._request, self._caller.streams, server, stacks_in)
                forked.run(self._job, rank, self._restarts, listener, pulse, theirs)
            finally:
                os._exit(1)
        theirs.close()
        os.close(stacks_in)
        return _Process(pid, pulse, ours, stacks_out)

    def close(self) -> None:
        for process in self._ranks:
            process.send(signal.SIGKILL)
        for process in self._ranks:
            if process.exit_code is None:
                os.waitpid(process.pid, 0)
            process.reports.close()
            os.close(process.stacks)

    def _watch(self) -> Outcome:
        policy = FailurePolicy(self._job, dict(enumerate(p.pulse for p in self._ranks)), GRACE_SECONDS)
        while True:
            wait([p.reports for p in self._ranks if not p.reports.closed], POLL_SECONDS)
            self._collect(policy)
            if (verdict := policy.verdict()) is not None:
                return verdict
            if failure := policy.check_running(self._share_stop_signal()):
                return self._stall() if failure.stalled else failure

    def _collect(self, policy: FailurePolicy) -> None:
        self.stop_signal = self._caller.stop_signal() or self.stop_signal
        for rank, process in enumerate(self._ranks):
            process.poll()
            if process.outcome is None and process.exit_code is not None:
                if stacks := process.read_stacks():
                    self._log_stack(rank, stacks)
                kills = num_oom_kills()
                oom_killed = None if kills is None else kills != self._oom_kills
                process.outcome = failures.from_exit(
                    process.exit_code, rank, self._job.log_file, oom_killed=oom_killed
                )
            if process.outcome is not None:
                policy.record(rank, process.outcome)

    def _log_stack(self, rank: int, stacks: str) -> None:
        with logging_to(self._job.log_file, visible=False, rank=rank):
            logger.debug("Stack of rank %d:\n%s", rank, stacks.rstrip())

    def _share_stop_signal(self) -> int:
        """Passes a signal that reached the caller, or any one rank, on to every rank."""
        known = [process.pulse.cells[Pulse.STOP_SIGNAL] for process in self._ranks]
        self.stop_signal = self.stop_signal or max(known)
        for process, number in zip(self._ranks, known, strict=True):
            if self.stop_signal and not number:
                process.pulse.request_stop(self.stop_signal)
                process.send(self.stop_signal)
        return self.stop_signal

    def _stall(self) -> Failure:
        suspended = [_is_suspended(process.pid) for process in self._ranks]
        # All are asked before any is woken, since a rank that wakes lets the others move on.
        for number in STACK_SIGNAL, signal.SIGCONT:
            for process in self._ranks:
                process.send(number)
        deadline = time.monotonic() + 2
        places: dict[str, list[str]] = {}
        for rank, process in enumerate(self._ranks):
            stacks = process.read_stacks(max(deadline - time.monotonic(), 0))
            self._log_stack(rank, stacks or "It did not answer.")
            # The innermost frame of each thread. The main thread comes last.
            frames = re.findall(r'hread 0x.*\n +File "(.*)", line (\d+) in (.*)', stacks)
            place = "at {}:{} in {}".format(*frames[-1]) if frames else "with no answer"
            place = "finished" if process.outcome is not None else place
            places.setdefault(f"suspended {place}" if suspended[rank] else place, []).append(str(rank))
        # Most ranks wait in the same collective. The odd one out is the likely cause, so it comes first.
        lines = sorted(places.items(), key=lambda item: len(item[1]))
        detail = "".join(f"\n  rank {', '.join(ranks)}: {place}" for place, ranks in lines)
        return failures.from_stall(self._job.timeout, self._job.log_file, detail)


def _is_suspended(pid: int) -> bool:
    with suppress(ChildProcessError):
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False
