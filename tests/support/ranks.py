"""Runs a function on real gloo ranks, forked from a server that has torch loaded."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import cloudpickle
import torch
import torch.distributed as dist


def forked(target, *args):
    """A process, not yet started, that will have all of `support.preloaded`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preloaded"])
    # Python 3.11 does not give the server our import path, and says nothing when a preload fails.
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        forkserver.ensure_running()
    return context.Process(target=target, args=args)


def _rank_main(rank, world_size, folder, environment, backend):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        function, args = pickle.loads((folder / "job").read_bytes())
        store = f"file://{folder}/store"
        if "nccl" in backend:
            _take_a_gpu(rank, world_size)
        dist.init_process_group(backend, store, timedelta(seconds=120), world_size, rank)
        result = function(*args)
        dist.all_reduce(torch.zeros(1))
        (folder / f"result{rank}").write_bytes(pickle.dumps(result))
    except BaseException:
        (folder / f"error{rank}").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def _take_a_gpu(rank, world_size):
    """With too few GPUs the ranks share one, which NCCL allows if they claim to be on different hosts."""
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if world_size > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def on_ranks(world_size, function, *args, backend="gloo"):
    """Returns each rank's result. The function travels by value, so closures work."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(_pickled_by_value(function, args))
        ranks = [
            forked(_rank_main, rank, world_size, folder, dict(os.environ), backend)
            for rank in range(world_size)
        ]
        for process in ranks:
            process.start()
        try:
            running = {process.sentinel: process for process in ranks}
            while running:
                ended = wait(list(running), timeout=600)
                assert ended, "the ranks hung"
                for process in map(running.pop, ended):
                    process.join()
                    errors = sorted(folder.glob("error*"), key=lambda path: path.stat().st_mtime_ns)
                    assert process.exitcode == 0, errors[0].read_text() if errors else process.exitcode
        finally:
            for process in ranks:
                process.kill()
                process.join()
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(world_size)]


def _pickled_by_value(function, args):
    """Test modules cannot be imported by name in the ranks."""
    module = sys.modules[function.__module__]
    cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps((function, args))
