"""Copies between the host and a GPU."""

import torch

from simulated_gpu.simulator import memory, ordering, record, streams
from simulated_gpu.simulator.ordering import Span

# The CUDA programming guide lets the host run ahead of a pageable upload of up to this size.
_STAGED_BYTES = 64 * 1024


def across_the_bus(destination, source, non_blocking):
    if not destination.numel():
        return
    upload = memory.block_of(destination) is not None
    on_gpu, on_host = (destination, source) if upload else (source, destination)
    gpu_span, host_span = Span.of(on_gpu), Span.of(on_host)
    stream = streams.current_stream(gpu_span.block.device)
    # torch sends a strided host tensor through a pageable temporary.
    pinned = memory.is_pinned(on_host) and on_host.is_contiguous() and on_host.shape == on_gpu.shape
    # It converts types on the GPU for a non-blocking copy, and on the host for any other.
    size = destination.numel() * (on_host if non_blocking else on_gpu).element_size()
    asynchronous = non_blocking and pinned

    sources, destinations = [gpu_span], [host_span] if asynchronous else []
    if upload:
        sources, destinations = destinations, sources
    moment = ordering.access(stream, "a copy", sources, destinations)
    record.emit(
        "copy",
        link="host to device" if upload else "device to host",
        bytes=size,
        pinned=pinned,
        stream=stream.name,
        time=moment.time,
    )
    if asynchronous:
        (_start_upload if upload else _start_download)(destination, source, moment)
        return
    if not (upload and non_blocking and size <= _STAGED_BYTES):
        stream.synchronize("a pageable copy" if non_blocking else "a blocking copy")
    ordering.access(None, "a copy", **{"reads" if upload else "writes": [host_span]})
    destination.copy_(source)


def _start_upload(destination, source, moment):
    span, caller = Span.of(source), record.caller()
    sent = span.read()
    destination.copy_(source)

    def check_source():
        if Span.of(source).read() != sent:
            raise RuntimeError(f"Missing wait: the host changed the source of the upload at {caller}.")

    ordering.Delayed(moment, [span], check_source)


def _start_download(destination, source, moment):
    span, in_flight = Span.of(destination), torch.empty_like(destination).copy_(source)
    memory.poison(span.start, span.stop - span.start)
    ordering.Delayed(moment, [span], lambda: destination.data.copy_(in_flight))
