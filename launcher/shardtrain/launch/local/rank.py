"""The life of a rank that the fork server has just forked."""

import atexit
import ctypes
import faulthandler
import importlib
import io
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import NoReturn

import numpy as np

from shardtrain.core.rank import Pulse
from shardtrain.launch import signals, worker
from shardtrain.launch.allocator import tune_allocator
from shardtrain.launch.failures import Failure
from shardtrain.launch.job_spec import Job
from shardtrain.launch.local.client import JobRequest
from shardtrain.launch.store import open_store
from shardtrain.report.console import logging_to

_PR_SET_PDEATHSIG = 1


def adopt(request: JobRequest, streams: list[int], server: int, stacks: int) -> None:
    """Makes this process look like a child of the one that asked for the job."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != server:
        os._exit(1)
    # These write from the signal handler itself, so they work on a rank that is stuck in C.
    faulthandler.enable(stacks)
    faulthandler.register(signals.STACK_SIGNAL, stacks)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # The old objects remember that they were opened on /dev/null, which can seek.
    sys.stdin, sys.stdout, sys.stderr = _reopened(0, "r"), _reopened(1, "w"), _reopened(2, "w")
    os.chdir(request.folder)
    sys.path[:] = request.path
    importlib.invalidate_caches()
    os.environ.clear()
    loopback = worker.loopback_interface()
    os.environ.update(request.environment, GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    tune_allocator()
    np.random.seed()


def run(
    job: Job, rank: int, restarts: int, listener: socket.socket, pulse: Pulse, reports: Connection
) -> NoReturn:
    stops = signals.StopRequests()

    def on_signal(number: int) -> None:
        pulse.request_stop(number)
        if not stops.first and pulse.cells[Pulse.POLLS_STOP]:
            signals.announce_stop(number)
        stops.add(number)

    def work() -> object:
        with listener:
            address, port = listener.getsockname()
            store = open_store(address, port, worker.collective_timeout(job), listener if rank == 0 else None)
        payload, main_objects = pickle.loads(job.payload)
        vars(sys.modules["__main__"]).update(main_objects)
        loaded = replace(job, payload=payload)
        return worker.work(
            loaded, store, pulse, rank=rank, gpu=rank, num_sharing_cores=job.world_size, restarts=restarts
        )

    with logging_to(job.log_file, visible=rank == 0, rank=rank), signals.catching(on_signal):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        outcome = worker.outcome_of(work, job, rank)
        _flush()
        reports.send(outcome)
        # A rank that failed leaves now, which frees its peers from their collectives. One that succeeded
        # stays until all have, as they may still need its sockets.
        if not isinstance(outcome, Failure):
            reports.poll(None)
        atexit._run_exitfuncs()
        _flush()
        os._exit(0)


def _reopened(number: int, mode: str) -> io.TextIOWrapper:
    stream = open(number, mode, buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    assert isinstance(stream, io.TextIOWrapper)
    return stream


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
