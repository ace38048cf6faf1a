"""The fork server. It loads torch once, and has no thread and no CUDA context, so that it can fork."""

import gc
import importlib
import os
import socket
import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from shardtrain.core.config.settings import Count, checked
from shardtrain.core.errors import Refusal
from shardtrain.launch.allocator import tune_allocator
from shardtrain.launch.failures import Failure, Outcome
from shardtrain.launch.host import raise_open_file_limit
from shardtrain.launch.job_spec import Job
from shardtrain.launch.local.client import ACCEPTED, JobRequest

# Building any torch optimizer imports the second. Loaded here, it costs its seconds once.
_PRELOAD = ("torch", "torch._dynamo", "shardtrain.launch.local.supervisor")


def main() -> NoReturn:
    channel, parent = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    connection = Connection(os.dup(channel.fileno()))
    fault = _load()
    with suppress(EOFError, ConnectionError):
        while streams := _next_streams(channel, connection, parent):
            connection.send(ACCEPTED)
            request = connection.recv()
            connection.send(fault or _serve(request, streams, channel, connection, parent))
            for stream in streams:
                os.close(stream)
            while connection.recv() is not ACCEPTED:
                pass  # A signal that came too late.
    os._exit(0)


def _load() -> Failure | None:
    tune_allocator()
    # With this, a library that asks whether CUDA is available does not initialise it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    try:
        with _frozen():
            for name in _PRELOAD:
                importlib.import_module(name)
            checked(Count, 1, "")  # The first check loads pydantic and looks for its plugins.
    except Exception as error:
        return Failure(f"torch cannot be loaded ({type(error).__name__}: {error}). Install it again.", 2)
    return None


def _preload(job: Job) -> None:
    # Our own modules are safe to share. A user's may change on disk.
    own = [job.target.partition(":")[0]] if job.target.startswith("shardtrain.") else []
    with _frozen(), suppress(Exception):  # A rank will hit the same error, and report it.
        for name in (*own, *job.preload):
            importlib.import_module(name)
    _keep_operators_at_exit()


def _keep_operators_at_exit() -> None:
    """Each rank would otherwise unregister torch's operators one by one, just before it ends."""
    from torch.library import Library

    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (pending := finalizer.peek()) and isinstance(pending[0], Library):
            finalizer.atexit = False


@contextmanager
def _frozen() -> Iterator[None]:
    """Collecting while importing finds nothing, and collecting after a fork would copy every page."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _next_streams(channel: socket.socket, connection: Connection, parent: int) -> list[int]:
    """Waits for a job, or for the parent to end. A child of the parent may keep the socket open."""
    while os.getppid() == parent:
        if connection.poll(1):
            return socket.recv_fds(channel, 1, 3)[1]
    return []


def _serve(
    request: JobRequest, streams: list[int], channel: socket.socket, connection: Connection, parent: int
) -> Outcome:
    from shardtrain.launch.local.supervisor import Caller, run_with_restarts

    _preload(request.job)
    try:
        raise_open_file_limit(request.job.world_size)
        return run_with_restarts(request, Caller(connection, channel, parent, streams))
    except (EOFError, ConnectionError):
        raise
    except Refusal as refusal:
        return Failure(str(refusal), refusal.exit_status)
    except Exception as error:
        return Failure(
            f"The ranks could not be started: {traceback.format_exception_only(error)[-1].strip()}"
        )
