"""Small functions for jobs to run. Ranks import them as `launch.targets`."""

import atexit
import ctypes
import logging
import os
import resource
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.rank import Interrupted

logger = logging.getLogger("shardtrain.test")


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def note_pids(folder):
    """Leaves the ids of this rank and of its parent."""
    (Path(folder) / f"pids{dist.get_rank()}").write_text(f"{os.getpid()} {os.getppid()}")
    dist.barrier()


def listening_addresses():
    sockets = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net") / name).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def describe(payload, rank):
    total = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total)
    return gathered(
        {
            "payload": payload,
            "total": total.item(),
            "rank": dist.get_rank(),
            "device": str(rank.device),
            "restarts": rank.restarts,
            "threads": torch.get_num_threads(),
            "folder": os.getcwd(),
            "marker": os.environ.get("MARKER"),
            "server": os.getppid(),
            "listening": listening_addresses(),
        }
    )


def has_transformers(payload, rank):
    return "transformers.modeling_utils" in sys.modules, torch.cuda.is_initialized()


def open_files(payload, rank):
    return min(gathered(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))


def talk(payload, rank):
    logger.debug("detail of %d", dist.get_rank())
    logger.info("news of %d", dist.get_rank())
    warnings.warn(f"worry of {dist.get_rank()}", stacklevel=1)
    sys.stdout.write(f"printed by {dist.get_rank()};")
    atexit.register(Path(payload, f"exited{dist.get_rank()}").touch)


def _wrapped():
    raise RuntimeError("Error in call to target") from Refusal("model.width must be even")


FAULTS = {
    "refusal": lambda: _raise(Refusal("data.path is missing")),
    "error": lambda: _raise(ShardtrainError("too many bad batches")),
    "wrapped": _wrapped,
    "bug": lambda: {}["absent"],
    "exit": lambda: os._exit(7),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "allocator": lambda: torch.empty(2**60, dtype=torch.uint8),
    "memory_error": lambda: bytearray(2**60),
    "gpu_memory": lambda: _raise(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")),
    "sleep": lambda: time.sleep(600),
    "block_with_gil": lambda: [ctypes.PyDLL(None).sleep(600) for _ in range(9)],
    "suspend": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "kill_parent": lambda: (os.kill(os.getppid(), signal.SIGKILL), time.sleep(600)),
}


def _raise(error):
    raise error


def fail(payload, rank):
    """One rank fails on each of the first `times` tries, while the others wait for it."""
    note_pids(payload["folder"])
    with Path(payload["folder"], f"tries{dist.get_rank()}").open("a") as tries:
        tries.write(".")
    dist.barrier()
    if dist.get_rank() == payload.get("rank", 1) and rank.restarts < payload.get("times", 99):
        time.sleep(0.05)
        FAULTS[payload["fault"]]()
    if payload.get("deaf"):  # As in an NCCL collective, which does not notice that a peer has gone.
        time.sleep(600)
    dist.barrier()
    return rank.restarts


def loop(payload, rank):
    """Steps as the trainer does. Rank 1 sends `signals` to the process `to`, or else to itself."""
    note_pids(payload["folder"])
    Path(payload["folder"], "looping").touch()
    pending = list(payload.get("signals", ()))
    for _ in range(payload.get("steps", 600)):
        rank.heartbeat()
        stop = max(gathered(rank.stop_signal if payload.get("listens", True) else 0))
        if pending and dist.get_rank() == 1:
            os.kill(payload.get("to") or os.getpid(), pending.pop(0))
        if stop and not payload.get("stubborn"):
            time.sleep(payload.get("save_seconds", 0) if dist.get_rank() == 0 else 0)
            Path(payload["folder"], f"saved{dist.get_rank()}").touch()
            raise Interrupted(stop, "Saved. Resume with: shardtrain resume run")
        time.sleep(0.1)
    return "finished"
