"""Turns whatever ended a rank into one message, and picks the cause among several."""

import re
import signal
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.rank import Interrupted, PeerFailed

MEMORY_ADVICE = (
    "Lower trainer.micro_batch_size, or shard more with parallel.zero=3. trainer.offload=cpu frees GPU "
    "memory, and trainer.offload=disk host memory. parallel.auto=true chooses among these."
)
_NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|out of memory|std::bad_alloc|Cannot allocate memory|ALLOC_FAILED"
)
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Connection was likely closed|Broken pipe"
    r"|remote process exited|NCCL communicator was aborted|gloo.*(Read|Write|Socket) (error|closed)"
)


class OutOfMemory(ShardtrainError):
    """The first sentence of its message says what happened, and the rest is advice."""


@dataclass(frozen=True)
class Failure:
    """Plain data, since an exception may not survive the way to another process."""

    message: str
    exit_status: int = 1
    retry: bool = False
    """Another try might succeed."""
    secondary: bool = False
    """It is only a consequence of another rank's end, such as a closed connection."""
    stalled: bool = False
    out_of_memory: bool = False
    when: float = field(default_factory=time.time)

    @property
    def interrupted(self) -> bool:
        return self.exit_status > 128

    def error(self) -> ShardtrainError:
        if self.interrupted:
            return Interrupted(self.exit_status - 128, self.message)
        if self.out_of_memory:
            return OutOfMemory(self.message)
        return (Refusal if self.exit_status == Refusal.exit_status else ShardtrainError)(self.message)


Outcome = Failure | bytes
"""How a rank or a job ended. Success is the pickled result."""


def cause(failures: Iterable[Failure]) -> Failure:
    """The first real fault. It beats an interruption, whose message would claim that the run was saved."""
    return min(failures, key=lambda failure: (failure.secondary, failure.interrupted, failure.when))


def from_exception(error: BaseException, rank: int, log_file: Path) -> Failure:
    # Libraries such as Hydra and torch's pipelining wrap the exception that matters.
    while error.__cause__ is not None and not isinstance(error, ShardtrainError):
        error = error.__cause__
    detail = str(error).strip()
    if isinstance(error, ShardtrainError):
        return Failure(detail, error.exit_status, secondary=isinstance(error, PeerFailed))
    kind = type(error).__name__
    is_system = isinstance(error, RuntimeError | OSError)
    if (
        isinstance(error, MemoryError)
        or kind == "OutOfMemoryError"
        or (is_system and _NO_MEMORY.search(detail))
    ):
        amount = re.search(r"allocate (\d[\d.]* \w+)", detail)
        asking = f", asking for {amount[1]}" if amount else ""
        return Failure(f"Rank {rank} ran out of memory{asking}. {MEMORY_ADVICE}", out_of_memory=True)
    place = "".join(
        f"\n  at {frame.filename}:{frame.lineno} in {frame.name}"
        for frame in traceback.extract_tb(error.__traceback__)[-1:]
    )
    return Failure(
        f"Rank {rank} failed with {kind}{': ' if detail else ''}{detail}{place}\n"
        f"The traceback is in {log_file}",
        retry=True,
        secondary=isinstance(error, RuntimeError) and _LOST_PEER.search(detail) is not None,
    )


def from_exit(code: int, rank: int, log_file: Path, *, oom_killed: bool | None) -> Failure:
    """For a process that ended without a word. `oom_killed` is None where the kernel does not say."""
    if code >= 0:
        message = f"Rank {rank} exited with status {code} before it had finished. The log is {log_file}"
    elif code != -signal.SIGKILL:
        message = f"Rank {rank} was killed by {signal_name(-code)}. The log is {log_file}"
    elif oom_killed:
        message = f"Rank {rank} ran out of memory, and the kernel killed it (SIGKILL). {MEMORY_ADVICE}"
    else:
        message = f"Rank {rank} was killed by SIGKILL."
        if oom_killed is None:
            message += f" If nobody sent that, the host ran out of memory. {MEMORY_ADVICE}"
    return Failure(message, retry=True, out_of_memory=code == -signal.SIGKILL and bool(oom_killed))


def from_signal(number: int, moment: str) -> Failure:
    return Failure(f"Stopped by {signal_name(number)} {moment}.", 128 + number)


def from_second_interrupt() -> Failure:
    return from_signal(signal.SIGINT, "a second time, without saving. Earlier checkpoints are whole")


def from_stall(timeout: float, log_file: Path, detail: str = "") -> Failure:
    return Failure(
        f"The job stalled: a rank made no progress for {timeout:g} s.{detail}\n"
        f"If the work is only slow, raise trainer.timeout. Every rank's stack is in {log_file}",
        stalled=True,
    )


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
