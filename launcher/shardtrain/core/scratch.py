"""A caching allocator for large, short-lived host tensors, like the one that torch has for a GPU.

malloc would map each tensor afresh, and faulting its pages in costs about ten passes over them. If they came
from malloc's heap instead, small allocations between them would fragment it, and it would grow by a fifth.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shardtrain.core.sizes import LARGE_BYTES

# Buckets differ a little in size, and should still share blocks.
_MOST_WASTED = 0.25


@dataclass(eq=False)
class _Block:
    storage: torch.UntypedStorage
    loan: StorageWeakRef


class Pool:
    """A cache of memory blocks. It never holds more than the most that was ever in use at one time."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        """The least recently used block comes first."""
        self._most_in_use = 0
        self._lock = threading.Lock()

    @property
    def held_bytes(self) -> int:
        return _size(self._blocks)

    def borrow(self, num_bytes: int) -> torch.UntypedStorage:
        with self._lock:
            storage = self._take(num_bytes)
            piece = storage[:num_bytes]
            self._blocks.append(_Block(storage, StorageWeakRef(piece)))
        # A slice's pointer keeps `piece` alive, also when `refill` hands it to another storage.
        lent: torch.UntypedStorage = piece[:]
        return lent

    def _take(self, num_bytes: int) -> torch.UntypedStorage:
        idle = [block for block in self._blocks if block.loan.expired()]
        fits = [
            block for block in idle if 0 <= block.storage.nbytes() - num_bytes <= _MOST_WASTED * num_bytes
        ]
        if fits:
            best = min(fits, key=lambda block: block.storage.nbytes())
            self._blocks.remove(best)
            return best.storage
        self._most_in_use = max(self._most_in_use, self.held_bytes - _size(idle) + num_bytes)
        while self.held_bytes + num_bytes > self._most_in_use:
            self._blocks.remove(idle.pop(0))
        return torch.UntypedStorage(num_bytes)


def _size(blocks: list[_Block]) -> int:
    return sum(block.storage.nbytes() for block in blocks)


_pool = Pool()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Like `torch.empty`, but its memory returns to the pool once nothing refers to it."""
    num_bytes = prod(shape) * dtype.itemsize
    if device.type != "cpu" or num_bytes < LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(_pool.borrow(num_bytes)).resize_(shape)


def vacate(tensor: torch.Tensor) -> None:
    """Frees a tensor's memory but keeps its storage object, which all its views share."""
    if _is_lendable(tensor):
        tensor.untyped_storage()._swap_data_ptr_(torch.UntypedStorage(0))  # type: ignore[attr-defined]
    else:
        tensor.untyped_storage().resize_(0)


def refill(tensor: torch.Tensor) -> None:
    """Gives memory back to the storage that `vacate` emptied."""
    if _is_lendable(tensor):
        tensor.untyped_storage()._swap_data_ptr_(_pool.borrow(tensor.nbytes))  # type: ignore[attr-defined]
    else:
        tensor.untyped_storage().resize_(tensor.nbytes)


def _is_lendable(tensor: torch.Tensor) -> bool:
    # Older releases of torch cannot point a storage at other memory.
    return tensor.is_cpu and tensor.nbytes >= LARGE_BYTES and hasattr(torch.UntypedStorage, "_swap_data_ptr_")
