"""Writes what a process asks of its GPU to SIMULATED_GPU_RECORD/PID.jsonl, one event a line."""

import json
import os
import sys
import threading
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

_NOT_THE_CALLER = (os.path.dirname(torch.__file__), os.path.dirname(__file__), os.path.dirname(os.__file__))


def caller():
    """The innermost line outside torch, the simulator and the standard library."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


def backward_pass():
    """The number of the backward pass that this thread is running, or None."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def emit(kind, **details):
    if folder := os.environ.get("SIMULATED_GPU_RECORD"):
        event = {
            "kind": kind,
            "rank": dist.get_rank() if dist.is_initialized() else None,
            "main_thread": threading.current_thread() is threading.main_thread(),
            "backward": backward_pass(),
            "caller": caller(),
        }
        os.write(_file(folder, os.getpid()), f"{json.dumps(event | details)}\n".encode())


@cache
def _file(folder, pid):
    """Unbuffered, because ranks end through os._exit."""
    return os.open(Path(folder, f"{pid}.jsonl"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
