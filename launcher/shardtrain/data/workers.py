"""Processes that encode records, or that load the user's samples ahead of the step that needs them.

torch's DataLoader would not do. Its workers die at the SIGTERM that a scheduler sends to the whole job, and
it then raises wherever the rank happens to be, in place of finishing the step and saving.
"""

import ctypes
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeVar

from shardtrain.core.errors import ShardtrainError

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1


class Workers:
    """They are forked, so `function` and the dataset behind it need not be picklable."""

    def __init__(self, count: int, function: Callable[..., Any]) -> None:
        self.count, self._pids = count, []
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        parent = os.getpid()
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        for _ in range(count):
            ours, theirs = Pipe()
            if (pid := os.fork()) == 0:
                try:
                    _serve(theirs, function, parent)
                finally:
                    os._exit(1)
            theirs.close()
            self._pids.append(pid)
            self._idle.put(ours)
        self._threads = ThreadPoolExecutor(count, "shardtrain data")

    def submit(self, *arguments: Any) -> Future[Any]:
        """Calls start in the order in which they are submitted."""
        return self._threads.submit(self._call, arguments)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for pid in self._pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _call(self, arguments: tuple[Any, ...]) -> Any:
        worker = self._idle.get()
        try:
            worker.send(arguments)
            answer = worker.recv_bytes()
        except (EOFError, OSError):
            raise ShardtrainError(
                "A data worker died while it was loading samples. It may have run out of memory, or used "
                "the GPU. Lower data.workers, or set it to 0 to see the fault in the rank itself."
            ) from None
        finally:
            self._idle.put(worker)
        result, fault = pickle.loads(answer)
        if fault is not None:
            raise fault
        return result


def results_of(futures: Iterable[Future[T]], *, ahead: int) -> Iterator[T]:
    """In order. It takes only so many futures ahead, which bounds the memory of lazily submitted work."""
    pending: deque[Future[T]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > ahead:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def _serve(rank: Connection, function: Callable[..., Any], parent: int) -> None:
    _die_with(parent)
    # The rank decides when to stop, and needs its samples until then.
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, signal.SIG_IGN)
    # Collecting what the rank left here would copy its pages, and could free its GPU tensors.
    gc.freeze()
    # The workers fill the cores between them.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    with suppress(EOFError, OSError):
        while True:
            arguments = rank.recv()
            try:
                # Plain pickle, since torch's own passes tensors through /dev/shm, which is often small.
                answer = pickle.dumps((function(*arguments), None))
            except ShardtrainError as error:
                answer = pickle.dumps((None, error))
            except Exception:
                fault = ShardtrainError(f"A data worker failed.\n{traceback.format_exc().rstrip()}")
                answer = pickle.dumps((None, fault))
            rank.send_bytes(answer)


def _die_with(parent: int) -> None:
    """Also when the rank is killed. Linux does it at once, even to a worker that is stuck in C."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
