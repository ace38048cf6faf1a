"""One NCCL communicator: its streams, and its messages, which travel over the group's real gloo back end."""

import torch

from simulated_gpu.simulator import memory, ordering, record, streams
from simulated_gpu.simulator.ordering import Span

_HEADER_BYTES = 128
# NCCL ignores tags and matches operations by their order. These keep its two kinds apart from gloo's own.
_COLLECTIVE_TAG, _PAIR_TAG = 2**20, 2**20 + 1
_send, _receive = torch.distributed.ProcessGroup.send, torch.distributed.ProcessGroup.recv


class Work:
    """Like NCCL's, it keeps its tensors alive until `wait`, which holds up a stream and not the host."""

    def __init__(self, stream, delayed):
        self._event, self._delayed = stream.record_event(), delayed

    def wait(self, timeout=None):
        self._event.wait(streams.current_stream(self._event.device))
        self._delayed.finish()
        return True

    def is_completed(self):
        return self._event.query()


class Communicator:
    def __init__(self, group):
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self._streams = {}

    def start(self, name, inputs, outputs, sent, expected, combine, peer=None, **details):
        """Sends `sent[r]` to each rank r, and receives a tensor like `expected[r]` from it.

        `combine` gets those by rank, and gives the values of `outputs`, which are poisoned until then.
        """
        device = self._device_of(name, [*inputs, *outputs])
        if peer not in self._streams:
            self._streams[peer] = streams.Stream(device, role="NCCL")
        stream, caller = self._streams[peer], streams.current_stream(device)
        stream.wait_stream(caller)
        reads, writes = [Span.of(tensor) for tensor in inputs], [Span.of(tensor) for tensor in outputs]
        moment = ordering.access(stream, name, reads, writes)
        if peer is not None:  # torch calls record_stream for a send or a receive.
            (reads + writes)[0].block.recorded.add(stream.name)
        record.emit(
            "collective",
            name=name,
            ranks=torch.distributed.get_process_group_ranks(self.group),
            link="between GPUs",
            bytes=sum(tensor.nbytes for rank, tensor in sent.items() if rank != self.rank),
            result_bytes=sum(tensor.nbytes for tensor in outputs),
            dtype=str([*inputs, *outputs][0].dtype),
            in_place=any(a.overlaps(b) for a in reads for b in writes),
            stream=stream.name,
            time=moment.time,
            clock=caller.snapshot(),
            **details,
        )
        with memory.unobserved():
            receive = self._exchange(name if peer is None else "send", sent, expected, peer)
        for span in writes:
            memory.poison(span.start, span.stop - span.start)

        def deliver(kept=inputs):
            for output, values in zip(outputs, combine(receive()), strict=True):
                output.data.copy_(values.view(output.shape))

        return Work(stream, ordering.Delayed(moment, reads + writes, deliver))

    def _device_of(self, name, tensors):
        devices = {tensor.device for tensor in tensors}
        if len(devices) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device in {name}, but found {devices}"
            )
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError(f"Tensors must be contiguous in {name}")
        if any(tensor.dtype in (torch.int16, torch.uint16) for tensor in tensors):
            raise TypeError(f"Input tensor data type is not supported for NCCL process group in {name}")
        return devices.pop()

    def _exchange(self, name, sent, expected, peer):
        """Starts the messages, and returns a function that waits for them."""
        tag = _COLLECTIVE_TAG if peer is None else _PAIR_TAG
        messages = {rank: _packed(name, tensor) for rank, tensor in sent.items()}
        # gloo aborts on a message that is too long, so there is room to receive one and report it.
        buffers = {
            rank: messages[rank] if rank == self.rank else _bytes(2 * like.nbytes + 2**16)
            for rank, like in expected.items()
        }
        works = [_receive(self.group, [buffers[rank]], rank, tag) for rank in buffers if rank != self.rank]
        works += [_send(self.group, [messages[rank]], rank, tag) for rank in messages if rank != self.rank]

        def receive():
            for work in works:
                work.wait()
            return {rank: _unpacked(name, buffers[rank], like, rank) for rank, like in expected.items()}

        return receive


def _bytes(size):
    return torch.empty(size, dtype=torch.uint8)


def _header(name, tensor):
    return f"{name} of {tensor.numel()} {tensor.dtype}".encode().ljust(_HEADER_BYTES)


def _packed(name, tensor):
    return torch.frombuffer(bytearray(_header(name, tensor) + Span.of(tensor).read()), dtype=torch.uint8)


def _unpacked(name, message, like, rank):
    theirs, ours = Span.of(message[:_HEADER_BYTES]).read(), _header(name, like)
    if theirs != ours:
        raise RuntimeError(
            f"NCCL would hang or corrupt data: rank {rank} of the group began {theirs.decode().strip()}, "
            f"where this rank expects {ours.decode().strip()}"
        )
    return message[_HEADER_BYTES : _HEADER_BYTES + like.nbytes].view(like.dtype)
