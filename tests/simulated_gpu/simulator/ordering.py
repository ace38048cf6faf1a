"""Finds missing waits.

Two accesses to the same bytes, one of them a write, must be ordered by streams, events or host waits. If
they are not, the second raises, however a real GPU would happen to time them. Code that works through raw
pointers is not seen here, so asynchronous work also holds its results back until it is awaited.
"""

import ctypes
import threading
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from simulated_gpu.simulator import memory, record, streams


class Span(NamedTuple):
    """The bytes of a tensor. With gaps, `stop` is past the last of them."""

    block: memory.Block | None
    start: int
    stop: int
    shape: tuple
    strides: tuple

    @classmethod
    def of(cls, tensor):
        with torch._C.DisableTorchFunction():
            storage, size = memory.Base.untyped_storage(tensor), tensor.element_size()
            shape, strides = (*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1)
            offset = tensor.storage_offset() * size
        length = 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        block, start = getattr(storage, "block", None), storage.data_ptr() + offset
        if block and length and offset + length > storage.nbytes():
            raise RuntimeError(
                f"CUDA error: an illegal memory access, to freed storage, at {record.caller()}"
            )
        return cls(block, start, start + length, shape, strides)

    def overlaps(self, other):
        touching = max(self.start, other.start) < min(self.stop, other.stop)
        return touching and np.shares_memory(self._array(), other._array())

    def read(self):
        return ctypes.string_at(self.start, self.stop - self.start)

    def _array(self):
        interface = {"data": (self.start, True), "shape": self.shape, "strides": self.strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": "|u1", "version": 3}))


class Access(NamedTuple):
    moment: streams.Moment
    writes: bool
    name: str
    caller: str

    def __str__(self):
        verb = "write" if self.writes else "read"
        return f"the {verb} by {self.name} at {self.caller} on the {self.moment.stream}"


class Delayed:
    """The part of an operation that happens only once the host, or later work on its bytes, needs it."""

    def __init__(self, moment, spans, action):
        self.moment, self.spans, self._action = moment, spans, action
        self._lock = threading.Lock()
        _delayed.append(self)

    def finish(self):
        with self._lock:
            action, self._action = self._action, None
            if action:
                with memory.unobserved():
                    action()
                _delayed.remove(self)


_delayed = []
_host_accesses = {}
"""What streams are doing to pinned memory, in the form of Block.accesses."""


def watches_host():
    return bool(_host_accesses)


def access(stream, name, reads=(), writes=()):
    """Checks and notes one operation on spans. The stream None is the host, which finishes at once."""
    uses = [(span, False) for span in reads] + [(span, True) for span in writes]
    uses = [(span, written) for span, written in uses if span.stop > span.start]
    with streams.lock:
        for span, written in uses:
            _check(stream, name, span, written)
    finish_work_on([span for span, _ in uses], stream)
    if stream is None:
        return None
    with streams.lock:
        moment, caller = stream.enqueue(), record.caller()
        for span, written in uses:
            history = span.block.accesses if span.block else _host_accesses
            history.setdefault(stream.name, {})[span[1:], written] = Access(moment, written, name, caller)
    return moment


def _check(stream, name, span, writes):
    for stream_name, earlier in (span.block.accesses if span.block else _host_accesses).items():
        if stream and stream_name == stream.name:
            continue
        for (where, wrote), other in earlier.items():
            if (writes or wrote) and not other.moment.precedes(stream) and span.overlaps(Span(None, *where)):
                raise RuntimeError(
                    f"Missing wait: the {'write' if writes else 'read'} by {name} at {record.caller()} "
                    f"on the {stream.name if stream else 'host'} races with {other}."
                )


def finish_work_on(spans, stream):
    for work in _delayed[:]:
        if work.moment.precedes(stream) and any(a.overlaps(b) for a in work.spans for b in spans):
            work.finish()


def release(block):
    """For a storage that is resized, since delayed work must not outlive the bytes that it points to."""
    for work in _delayed[:]:
        if any(span.block is block for span in work.spans):
            work.finish()
    block.free()


def _after_host_wait():
    for work in _delayed[:]:
        if work.moment.precedes(None):
            work.finish()
    with streams.lock:
        for name, accesses in list(_host_accesses.items()):
            _host_accesses[name] = {key: a for key, a in accesses.items() if not a.moment.precedes(None)}
            if not _host_accesses[name]:
                del _host_accesses[name]


streams.after_host_wait.append(_after_host_wait)
