"""NCCL's collectives, each with the rules that torch and NCCL put on its arguments."""

from functools import reduce

import torch
from torch.distributed import ReduceOp

from simulated_gpu.simulator.ordering import Span

_REDUCTIONS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
}


def _reduction(op):
    """Its name, and a function that applies it in the tensors' own type, as NCCL does."""
    name = op.upper() if isinstance(op, str) else (op.op if isinstance(op, ReduceOp) else op).name
    if name not in _REDUCTIONS:
        raise ValueError(f"Cannot use ReduceOp.{name} with NCCL")

    def combine(parts):
        values = [part / len(parts) if name == "AVG" else part for part in parts.values()]
        return [reduce(_REDUCTIONS[name], values)]

    return name, combine


def _to_all(comm, tensor):
    return dict.fromkeys(range(comm.size), tensor)


def _split(comm, whole, part):
    """`whole` as one `part` for each rank. If they share memory, `part` must be this rank's."""
    if whole.dtype != part.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if whole.numel() != comm.size * part.numel():
        raise ValueError("one tensor's size must be equal to world_size times the other's")
    outer, inner = Span.of(whole), Span.of(part)
    if outer.overlaps(inner) and inner.start != outer.start + comm.rank * part.nbytes:
        raise RuntimeError(
            "NCCL works in place only if the small tensor is this rank's part of the large one"
        )
    return dict(enumerate(whole.detach().reshape(comm.size, part.numel())))


def all_reduce(comm, tensor, op):
    name, combine = _reduction(op)
    parts = _to_all(comm, tensor)
    return comm.start("all_reduce", [tensor], [tensor], parts, parts, combine, op=name)


def broadcast(comm, tensor, root):
    if comm.rank == root:
        return comm.start("broadcast", [tensor], [], _to_all(comm, tensor), {root: tensor}, lambda parts: [])
    return comm.start("broadcast", [], [tensor], {}, {root: tensor}, dict.values)


def all_gather_single(comm, whole, part):
    expected = _split(comm, whole, part)
    return comm.start(
        "all_gather", [part], [whole], _to_all(comm, part), expected, lambda got: [torch.cat([*got.values()])]
    )


def all_gather(comm, outputs, part):
    """On NCCL, equal parts pass through a hidden copy of the whole, and others take a broadcast each."""
    if len(outputs) != comm.size:
        raise ValueError("all_gather needs one output for each rank")
    expected = dict(enumerate(outputs))
    return comm.start("all_gather into a list", [part], outputs, _to_all(comm, part), expected, dict.values)


def reduce_scatter_single(comm, part, whole, op):
    name, combine = _reduction(op)
    sent = _split(comm, whole, part)
    return comm.start("reduce_scatter", [whole], [part], sent, _to_all(comm, part), combine, op=name)


def reduce_scatter(comm, part, inputs, op):
    """On NCCL, equal parts pass through a hidden copy of the whole, and others take a reduce each."""
    if len(inputs) != comm.size or inputs[comm.rank].shape != part.shape:
        raise ValueError("reduce_scatter needs one input for each rank, and an output like its own")
    name, combine = _reduction(op)
    sent = dict(enumerate(inputs))
    return comm.start(
        "reduce_scatter from a list", inputs, [part], sent, _to_all(comm, part), combine, op=name
    )


def all_to_all(comm, outputs, inputs):
    if not len(outputs) == len(inputs) == comm.size:
        raise ValueError("all_to_all needs one input and one output for each rank")
    if any(Span.of(a).overlaps(Span.of(b)) for a in outputs for b in inputs):
        raise RuntimeError("NCCL's all_to_all does not work in place")
    sent, expected = dict(enumerate(inputs)), dict(enumerate(outputs))
    return comm.start("all_to_all", inputs, outputs, sent, expected, dict.values)


def all_to_all_single(comm, output, input, output_sizes, input_sizes):
    def parts(tensor, sizes):
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous in all_to_all")
        if not sizes and len(tensor) % comm.size:
            raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
        return tensor.detach().split(list(sizes) or [len(tensor) // comm.size] * comm.size)

    return all_to_all(comm, parts(output, output_sizes), parts(input, input_sizes))


def send(comm, tensor, peer):
    return comm.start("send", [tensor], [], {peer: tensor}, {}, dict.values, peer)


def receive(comm, tensor, peer):
    return comm.start("recv", [], [tensor], {}, {peer: tensor}, dict.values, peer)
