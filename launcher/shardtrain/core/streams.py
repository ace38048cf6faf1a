"""Streams, events and pinned memory. Nothing else in the engine touches them."""

import torch


class Transfer:
    """A copy under way. It keeps both tensors alive, so drop it only after `finish`."""

    def __init__(self, event: torch.cuda.Event | None = None, *tensors: torch.Tensor) -> None:
        self._event = event
        self._tensors = tensors

    def wait(self) -> None:
        """Orders later work on the device after the copy. The host may run ahead."""
        if self._event is not None:
            self._event.wait(torch.cuda.current_stream(self._event.device))
        # From here on the allocator's own stream order protects the device tensor.
        self._tensors = ()

    def finish(self) -> None:
        """Blocks until the host may read the destination or overwrite the source."""
        if self._event is not None:
            self._event.synchronize()
        self._tensors = ()


class HostLink:
    """Host buffers beside a device, and copies to and from them that overlap its computation."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def host_zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(numel, dtype=dtype, device="cpu", pin_memory=self._stream is not None)

    def copy(self, destination: torch.Tensor, source: torch.Tensor) -> Transfer:
        """Starts after the work queued so far. Copies run in the order they were started."""
        if self._stream is None:
            destination.copy_(source)
            return Transfer()
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            destination.copy_(source, non_blocking=True)
        return Transfer(self._stream.record_event(), destination, source)
