"""Streams and events, and the order that they put on work.

Each stream has a vector clock: for every stream, how many of its operations are sure to have finished
before this one's next. The host has such a clock too, which only its waits move forward.
"""

import itertools
import threading
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import NamedTuple

import torch

from simulated_gpu.simulator import record

lock = threading.RLock()
"""Guards the clocks and the histories of accesses. It is never held while waiting for another rank."""
after_host_wait = []
_host_clock = {}
_streams = []
_numbers = itertools.count(1)


class _Current(threading.local):
    """As in CUDA, a new thread starts on device 0 and on each device's default stream."""

    def __init__(self):
        self.device, self.streams, self.awaited = 0, {}, {}


current = _Current()


def device_index(device=None):
    if device is not None and not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = device.index
    return current.device if device is None else device


class Moment(NamedTuple):
    """The `time`-th operation on a stream."""

    stream: str
    time: int

    def precedes(self, stream):
        """Whether it must finish before the next operation of `stream`, or of the host if that is None."""
        known = max(_host_clock.get(self.stream, 0), stream.clock.get(self.stream, 0) if stream else 0)
        return known >= self.time


def _join(clock, other):
    with lock:
        clock.update({name: time for name, time in other.items() if time > clock.get(name, 0)})


def host_waits(clock, cause):
    """A wait for work that this thread has already seen finish is not recorded."""
    with lock:
        if cause and any(time > current.awaited.get(name, 0) for name, time in clock.items()):
            record.emit("sync", cause=cause)
        _join(current.awaited, clock)
        _join(_host_clock, clock)
    for callback in after_host_wait:
        callback()


class Stream:
    def __init__(self, device=None, priority=0, *, role="side"):
        self.device = torch.device("cuda", device_index(device))
        self.device_index, self.priority = self.device.index, priority
        self.cuda_stream = 0 if role == "default" else next(_numbers)
        self.name = f"{role} stream {self.cuda_stream} of {self.device}"
        self.clock = {}
        _streams.append(self)

    def enqueue(self):
        with lock:
            _join(self.clock, _host_clock)
            self.clock[self.name] = self.clock.get(self.name, 0) + 1
            return Moment(self.name, self.clock[self.name])

    def snapshot(self):
        with lock:
            return dict(self.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        _join(self.clock, event.clock)

    def wait_stream(self, stream):
        _join(self.clock, stream.clock)

    def query(self):
        return all(Moment(*entry).precedes(None) for entry in self.snapshot().items())

    def synchronize(self, cause="Stream.synchronize"):
        host_waits(self.snapshot(), cause)

    def __enter__(self):
        self._context = use_stream(self)
        self._context.__enter__()
        return self

    def __exit__(self, *error):
        self._context.__exit__(*error)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self.device, self.clock, self._polled = None, {}, False
        self._is_timed, self._recorded_at = enable_timing, None

    def record(self, stream=None):
        stream = stream or current_stream()
        if self.device not in (None, stream.device):
            raise RuntimeError(
                f"Event device {self.device} does not match recording stream's {stream.device}"
            )
        self.device, self.clock, self._polled = stream.device, stream.snapshot(), False
        self._recorded_at = perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """Outstanding work finishes between the first poll and the second, so callers meet both answers."""
        if self._polled:
            host_waits(self.clock, cause=None)
        self._polled = True
        return all(Moment(*entry).precedes(None) for entry in self.clock.items())

    def synchronize(self):
        host_waits(self.clock, "Event.synchronize")

    def elapsed_time(self, end):
        """The host's milliseconds, which say nothing of a GPU's."""
        if not (
            self._is_timed
            and end._is_timed
            and all(Moment(*each).precedes(None) for each in end.clock.items())
        ):
            raise RuntimeError("Both events must be timed and completed before calculating elapsed time.")
        return 1e3 * (end._recorded_at - self._recorded_at)


@cache
def _default_stream(index):
    return Stream(index, role="default")


def default_stream(device=None):
    with lock:
        return _default_stream(device_index(device))


def current_stream(device=None):
    return current.streams.get(device_index(device)) or default_stream(device)


def set_stream(stream):
    current.device, current.streams[stream.device_index] = stream.device_index, stream


@contextmanager
def use_stream(stream):
    before = current.device, dict(current.streams)
    if stream is not None:
        set_stream(stream)
    try:
        yield
    finally:
        current.device, current.streams = before


def synchronize(device=None, cause="torch.cuda.synchronize"):
    clock = {}
    for stream in _streams:
        if stream.device_index == device_index(device):
            _join(clock, stream.clock)
    host_waits(clock, cause)
