"""The parent's side of a job on this host. It never imports torch: the fork server does, once."""

import atexit
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.launch import failures, gpus, signals
from shardtrain.launch.allocator import environment_for_cpu_ranks
from shardtrain.launch.failures import Failure, Outcome
from shardtrain.launch.host import allowed_cores
from shardtrain.launch.job_spec import Job

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.05
ACCEPTED = None
"""The first message about a job, from the server, and the last, from the parent. Between them the parent
sends a request and perhaps a signal's number, and the server sends warnings as text and then the Outcome."""

_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from shardtrain.launch.local.server import main; main()"
# torch and transformers read these as they load, so a server that loaded under other values is stale.
_READ_ON_IMPORT = (
    *("OMP_", "MKL_", "GOMP_", "KMP_", "ATEN_", "TORCH", "PYTORCH_", "PYTHON", "LD_", "MALLOC_", "GLIBC_"),
    *("HF_", "HUGGINGFACE_", "TRANSFORMERS_"),
)


@dataclass(frozen=True)
class JobRequest:
    job: Job
    """With its objects pickled as the payload: only a rank may import what they need."""
    folder: str
    path: list[str]
    environment: dict[str, str]


class _Server:
    """A process that loads torch, and then forks and supervises the ranks of one job after another.

    multiprocessing's own fork server would run the user's script again in each rank, leave a folder
    behind when killed, and share its settings with the user's code.
    """

    def __init__(self) -> None:
        self.conditions = _conditions()
        self.busy = False
        self._socket, theirs = socket.socketpair()
        self.connection = Connection(os.dup(self._socket.fileno()))
        # The mask is inherited, so a signal to the whole process group passes the server by.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
        try:
            with theirs:
                self.process = subprocess.Popen(
                    [
                        sys.executable,
                        "-c",
                        _BOOT,
                        str(theirs.fileno()),
                        str(os.getpid()),
                        *map(str, sys.path),
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | ({} if gpus.visible_gpus() else environment_for_cpu_ranks()),
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def lend_streams(self) -> None:
        """Ranks read and write wherever this process does now."""
        socket.send_fds(self._socket, [b"."], [0, 1, 2])

    def close(self) -> None:
        self.connection.close()
        self._socket.close()
        if self.busy:  # It sees the closed socket, and ends its ranks and then itself.
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
        self.process.kill()
        self.process.wait()


_idle: list[_Server] = []
_idle_lock = threading.Lock()
os.register_at_fork(after_in_child=_idle.clear)


def warm_up() -> None:
    with _server():
        pass


@atexit.register
def shut_down() -> None:
    while _idle:
        _idle.pop().close()


def run(job: Job) -> Any:
    if job.device == "cuda":
        warm_up()
        gpus.check_driver(used := gpus.visible_gpus()[: job.world_size])
        for gpu in used:
            gpus.check_architecture(gpu, gpus.torch_architectures())
    folder = os.getcwd()
    sent = replace(job, payload=_pickled(job), main_objects={}, log_file=job.log_file.absolute())
    import_path = [folder, *sys.path] if job.imports_from_cwd else list(sys.path)
    request = JobRequest(sent, folder, import_path, dict(os.environ))
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    stops = signals.StopRequests()
    try:
        with signals.catching(stops.add), _server() as server:
            outcome = _follow(server, request, stops)
        if isinstance(outcome, Failure):
            raise outcome.error()
        if stops.first:  # Too late for this job, but the rest of a sweep must not start.
            raise failures.from_signal(stops.first, "as the run finished").error()
    except ShardtrainError as error:
        logger.debug("The job ends: %s", error)
        raise
    return pickle.loads(outcome)


def _pickled(job: Job) -> bytes:
    try:
        return bytes(cloudpickle.dumps((job.payload, job.main_objects)))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise Refusal(
            f"{', '.join(job.main_objects) or 'The job'} cannot be sent to the ranks: {error}. "
            "Pass a class that opens such things in its constructor, and uses no global that holds one."
        ) from error


def _conditions() -> object:
    return {k: v for k, v in os.environ.items() if k.startswith(_READ_ON_IMPORT)}, allowed_cores()


@contextmanager
def _server() -> Iterator[_Server]:
    """Borrows the warm server, or starts one. An exception ends it, with any ranks that it has."""
    with _idle_lock:
        server = _idle.pop() if _idle else None
    if server and (server.process.poll() is not None or server.conditions != _conditions()):
        server.close()
        server = None
    server = server or _Server()
    try:
        yield server
    except BaseException:
        server.close()
        raise
    _idle.append(server)


def _follow(server: _Server, request: JobRequest, stops: signals.StopRequests) -> Outcome:
    forwarded = False
    try:
        server.lend_streams()
        while not stops.insisted:
            if stops.first and not server.busy:
                raise failures.from_signal(stops.first, "before training began").error()
            if stops.first and not forwarded:
                server.connection.send(stops.first)
                forwarded = True
            if not server.connection.poll(POLL_SECONDS):
                continue
            message = server.connection.recv()
            if message is ACCEPTED:
                server.busy = True
                server.connection.send(request)
            elif isinstance(message, str):
                logger.warning("%s", message)
            else:
                server.busy = False
                server.connection.send(ACCEPTED)
                assert isinstance(message, Outcome)
                return message
    except (EOFError, ConnectionError):
        code = server.process.wait()
        how = f"was killed by {failures.signal_name(-code)}" if code < 0 else f"exited with status {code}"
        advice = "" if server.busy else " Check that `python -c 'import torch'` works."
        raise ShardtrainError(f"The process that starts and watches the ranks {how}.{advice}") from None
    raise failures.from_second_interrupt().error()
