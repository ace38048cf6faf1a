import gc
import os
import sys
from pathlib import Path

# One cache for all tests and their child processes, apart from the user's own.
os.environ["SHARDTRAIN_CACHE"] = str(Path(__file__).parent.parent / ".test_cache")
os.environ["HF_HUB_OFFLINE"] = "1"
# Test workers and their ranks already fill the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Hundreds of child processes would each compile the package again. Some containers set this.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_configure(config):
    """Gives each worker and its children cores of their own, on which no waking thread preempts another.

    gloo's socket thread spins while it waits for a lock. With more ranks than cores, it has often just
    preempted the lock's holder, and a collective then takes several times as long.
    """
    if (worker := getattr(config, "workerinput", None)) and sys.platform == "linux":
        cores, number = sorted(os.sched_getaffinity(0)), int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[number % len(cores) :: worker["workercount"]])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    """Every full collection of garbage would otherwise walk all of torch and transformers."""
    gc.freeze()
