"""CUDA streams, events and pinned memory. Nothing else in the engine touches them."""

import mmap
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch


@dataclass
class Transfer:
    """A copy that is under way. It keeps its tensors alive, so wait for it before dropping it."""

    event: torch.cuda.Event | None = None
    tensors: tuple[torch.Tensor, ...] = ()
    host_work: Future[None] | None = None
    """What the host does with the copy once it has arrived."""

    def wait(self) -> None:
        """Orders later work on the device after the copy. The host may run ahead."""
        if self.event is not None and self.tensors:
            self.event.wait(torch.cuda.current_stream(self.event.device))
        # After this, the caching allocator's stream ordering keeps the device tensor safe to free.
        self.tensors = ()

    def finish(self) -> None:
        """Blocks until the host may read the destination or overwrite the source."""
        if self.host_work is not None:
            self.host_work.result()
        elif self.event is not None:
            self.event.synchronize()
        self.event, self.tensors, self.host_work = None, (), None


class HostLink:
    """Allocates host buffers for a device, and copies to and from them while the device computes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._adder = ThreadPoolExecutor(1, "add on the host", torch.cuda.set_device, (device,))
        self._staging: dict[int, torch.Tensor] = {}

    def host_zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if self._stream is None or not numel:
            return torch.zeros(numel, dtype=dtype, device="cpu")
        return _pinned_zeros(numel, dtype)

    def follow(self) -> None:
        """Orders later copies after the work that this thread has queued on the device so far."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def copy(self, destination: torch.Tensor, source: torch.Tensor, *, follow: bool = True) -> Transfer:
        """Copies run in the order they were started, and with `follow`, after the work queued so far."""
        if self._stream is None:
            destination.copy_(source)
            return Transfer()
        if follow:
            self.follow()
        with torch.cuda.stream(self._stream):
            destination.copy_(source, non_blocking=True)
        return Transfer(self._stream.record_event(), (destination, source))

    def add(self, total: torch.Tensor, addend: torch.Tensor) -> Transfer:
        """Adds a device tensor to a host one, which never has to be uploaded.

        Each `total` keeps one pinned staging buffer, so finish an addition to it before starting the next.
        """
        if self._stream is None:
            total += addend
            return Transfer()
        if total.data_ptr() not in self._staging:
            self._staging[total.data_ptr()] = self.host_zeros(total.numel(), addend.dtype)
        staging = self._staging[total.data_ptr()]
        download = self.copy(staging, addend)
        download.host_work = self._adder.submit(_add_on_arrival, total, staging, Transfer(download.event))
        return download


def _add_on_arrival(total: torch.Tensor, staging: torch.Tensor, download: Transfer) -> None:
    download.finish()
    total += staging


def pinned_bytes(num_bytes: int) -> int:
    """The host memory that a pinned buffer really takes."""
    return -(-num_bytes // mmap.PAGESIZE) * mmap.PAGESIZE


def _pinned_zeros(numel: int, dtype: torch.dtype) -> torch.Tensor:
    """Pins whole pages of our own, because torch's allocator rounds each buffer up to a power of two."""
    pages = mmap.mmap(-1, pinned_bytes(numel * dtype.itemsize), mmap.MAP_PRIVATE)
    # A forked data worker would otherwise get its own copy of every pinned page.
    pages.madvise(mmap.MADV_DONTFORK)
    # Touching the pages on all of torch's threads is quicker than leaving that to the driver.
    tensor = torch.frombuffer(pages, dtype=dtype, count=numel).zero_()
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), len(pages), 0))
    weakref.finalize(tensor.untyped_storage(), _unpin, tensor.data_ptr(), pages).atexit = False
    return tensor


def _unpin(address: int, pages: mmap.mmap) -> None:
    """Takes `pages` as an argument to keep them mapped until CUDA has unregistered them."""
    torch.cuda.cudart().cudaHostUnregister(address)
