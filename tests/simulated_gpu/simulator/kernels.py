"""CuPy's RawKernel: the real .cu source runs through the host shim, in order on a simulated stream.

A kernel gets bare addresses, directly or in a table. Each is traced to the tensor whose `data_ptr` gave it.
"""

import weakref
import zlib
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from simulated_gpu.simulator import memory, ordering, record, streams

_pointers = {}
"""By address: the tensor's storage, its span, and whether it could be a table of more addresses."""
_current = {"device": 0, "stream": None}
"""CuPy's own, which do not follow torch's."""


def note_pointer(tensor):
    with torch._C.DisableTorchFunction():
        storage = memory.storage_of(tensor)
        if (
            type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and storage
            and storage.data_ptr()
        ):
            span = ordering.Span.of(tensor)
            if span.stop > span.start:
                _pointers[span.start] = weakref.ref(storage), span, tensor.dtype == torch.int64


def _spans_behind(addresses, name, device):
    for address in addresses:
        if address not in _pointers:
            continue
        storage, span, is_table = _pointers[address]
        if storage() is None or span.block is None or span.block.device != device or not span.block.size:
            raise RuntimeError(f"CUDA error: {name} got an address that is not live memory of {device}")
        yield span
        if is_table:
            yield from _spans_behind(np.frombuffer(span.read(), np.int64).tolist(), name, device)


@cache
def _shim():
    from ops.harness.shim import HostCupy  # It imports torch, which is still loading when this file is.

    header = Path(__file__).with_name("fibers.h")
    # The checksum is there because the flags key the shim's cache.
    return HostCupy(("-O1", "-include", str(header), f"-DFIBERS={zlib.crc32(header.read_bytes())}"))


class RawKernel:
    def __init__(self, code, name, options=()):
        self.name, self._run = name, _shim().RawKernel(code, name, options)

    def __call__(self, grid, block, arguments):
        device = torch.device("cuda", _current["device"])
        stream = _current["stream"] or streams.default_stream(device)
        if stream.device != device:
            raise RuntimeError(f"CUDA error: {self.name} was launched on {device} into the {stream.name}")
        addresses = [int(argument) for argument in arguments if isinstance(argument, np.uint64)]
        spans = list(_spans_behind(addresses, self.name, device))
        ordering.access(stream, self.name, reads=spans)
        before = [span.read() for span in spans]
        self._run(grid, block, arguments)
        changed = [span for span, old in zip(spans, before, strict=True) if span.read() != old]
        ordering.access(stream, self.name, writes=changed)
        record.emit("kernel", name=self.name, stream=stream.name)


@contextmanager
def _using(key, value):
    before, _current[key] = _current[key], value
    try:
        yield
    finally:
        _current[key] = before


cuda = SimpleNamespace(
    Device=lambda index: _using("device", index),
    Stream=SimpleNamespace(from_external=lambda stream: _using("stream", stream)),
)
