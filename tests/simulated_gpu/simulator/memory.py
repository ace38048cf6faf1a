"""Where a storage lives: on a GPU, in pinned host memory, or in pageable host memory."""

import ctypes
import weakref
from collections import Counter
from contextlib import contextmanager

import torch

from simulated_gpu.simulator import streams

Base = torch._C.TensorBase
allocated, peak = Counter(), Counter()
registered = {}
"""The sizes of the host ranges that cudaHostRegister has pinned, by address."""
_freed = []
"""For each block freed while another stream used it: its own stream, and that use."""


@contextmanager
def unobserved():
    """For the simulator's own work on tensors."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def poison(address, num_bytes):
    """These bytes are a NaN in every floating type, and -1 in every signed one."""
    ctypes.memset(address, 0xFF, num_bytes)


class Block:
    """A storage's device memory. As in torch's caching allocator, it belongs to the stream that made it."""

    def __init__(self, storage, index):
        self.device = torch.device("cuda", index)
        self.accesses = {}
        """By stream, the latest read and the latest write of each span."""
        self.size = 0
        self.allocate(storage.nbytes())
        storage.block = self
        weakref.finalize(storage, self.free).atexit = False

    def allocate(self, size):
        self.stream, self.size, self.recorded = streams.current_stream(self.device), size, set()
        allocated[self.device.index] += size
        peak[self.device.index] = max(peak[self.device.index], allocated[self.device.index])
        if size and _freed:
            _check_reuse(self.stream)

    def free(self):
        allocated[self.device.index] -= self.size
        for name, accesses in self.accesses.items():
            if name != self.stream.name and name not in self.recorded:
                _freed.extend((self.stream, access) for access in accesses.values())
        self.size, self.accesses = 0, {}


def _check_reuse(stream):
    """The allocator may hand a freed block to its stream's very next allocation."""
    with streams.lock:
        for entry in [entry for entry in _freed if entry[0] is stream]:
            _freed.remove(entry)
            if not entry[1].moment.precedes(stream):
                raise RuntimeError(
                    f"Missing wait: memory that was freed may be reused on the {stream.name} during "
                    f"{entry[1]}. Keep the tensor until a wait, or call record_stream."
                )


def storage_of(tensor):
    if not isinstance(tensor, torch.Tensor):
        return None
    with torch._C.DisableTorchFunction():
        return Base.untyped_storage(tensor) if tensor.layout == torch.strided else None


def block_of(tensor):
    """None unless the tensor is on a GPU."""
    return getattr(storage_of(tensor), "block", None)


def is_pinned(tensor):
    storage = storage_of(tensor)
    if getattr(storage, "pinned", False):
        return True
    address = storage.data_ptr()
    return any(start <= address < start + size for start, size in list(registered.items()))
