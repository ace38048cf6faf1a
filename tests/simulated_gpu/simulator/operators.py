"""Sees every operator below autograd: applies CUDA's placement rules, and labels the results."""

import threading
from contextlib import contextmanager
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type

from simulated_gpu.simulator import copies, memory, nccl, ordering, record, streams
from simulated_gpu.simulator.ordering import Span

aten = torch.ops.aten
HOST = torch.device("cpu")
_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_HOST_SCALARS = {"cat", "stack"}
_METADATA_ONLY = {
    "_wrap_tensor_autograd",
    "_unsafe_view",
    "is_same_size",
    "_has_same_storage_numel",
    "is_pinned",
    "is_set_to",
}
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", *_UNINITIALISED}


class _Request(threading.local):
    device = None


_request = _Request()


@contextmanager
def placing(device):
    """C++ takes every tensor for the CPU's, so the device that Python asks for travels beside the call."""
    before, _request.device = _request.device, device
    try:
        yield
    finally:
        _request.device = before


class SimulatedGpu(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled here, so a process need not spend seconds on importing Dynamo."""
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented
        if torch.is_inference_mode_enabled() and op._can_decompose():
            with self:
                return op.decompose(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            # DTensor works out shapes on fake tensors.
            if _touches_no_data(op) or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
                return op(*args, **kwargs)
            return _run(op, args, kwargs)


@cache
def _touches_no_data(op):
    views = op.is_view or torch.Tag.inplace_view in op.tags
    return views or op.namespace in ("profiler", "prim") or op.overloadpacket.__name__ in _METADATA_ONLY


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) and not value.is_meta else []


def _operands(op, args, kwargs):
    """The tensors that the operator reads, and those that it writes."""
    reads, writes = [], []
    for position, formal in enumerate(op._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(formal.name)
        (writes if formal.is_write else reads).extend(_tensors(value))
    return reads, writes


def _run(op, args, kwargs):
    name = op.overloadpacket.__name__
    reads, writes = _operands(op, args, kwargs)
    asked = _request.device
    if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
        asked, kwargs["device"] = kwargs["device"], HOST
    pinned = kwargs.pop("pin_memory", False)
    if op is aten._to_copy.default and reads and asked is not None:
        return _to_device(reads[0], asked, kwargs)
    if name in _SHAPE_ONLY and asked is not None:
        reads = []
    device = _settle_device(reads + writes)
    if op is aten.copy_.default and len(reads + writes) == 2 and _is_split(*args[:2]):
        copies.across_the_bus(*args[:2], any(args[2:]) or kwargs.get("non_blocking", False))
        return args[0]
    if op.namespace.startswith(("c10d", "_c10d")) and device is not None:
        with SimulatedGpu():
            return nccl.run_operator(op, args)
    if device is None and asked is not None and asked.type == "cuda" and not reads + writes:
        device = torch.device("cuda", streams.device_index(asked))
    if device is None:
        return _on_host(op, args, kwargs, reads, writes, pinned, asked)
    if pinned:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return _on_gpu(op, args, kwargs, [] if name in _SHAPE_ONLY else reads, writes, device)


def _is_split(a, b):
    return (memory.block_of(a) is None) != (memory.block_of(b) is None)


def _settle_device(tensors):
    """The GPU among the operands. It takes over those that torch made for itself with no device given."""
    devices = {block.device for block in map(memory.block_of, tensors) if block}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
    device = next(iter(devices), None)
    for storage in map(memory.storage_of, tensors if device else ()):
        if vars(storage).pop("unplaced", False):
            memory.Block(storage, device.index)
    return device


def _on_host(op, args, kwargs, reads, writes, pinned, asked):
    if ordering.watches_host() and op.overloadpacket.__name__ not in _SHAPE_ONLY:
        ordering.access(None, str(op), map(Span.of, reads), map(Span.of, writes))
    result = op(*args, **kwargs)
    unplaced = asked is None and all(hasattr(memory.storage_of(t), "unplaced") for t in reads + writes)
    for storage in map(memory.storage_of, _tensors(result)):
        if pinned:
            storage.pinned = True
        elif not unplaced:
            vars(storage).pop("unplaced", None)
        elif record.backward_pass() is None:
            storage.unplaced = True
        else:  # A derivative formula made it, to match a tensor that is really on the GPU.
            memory.Block(storage, streams.device_index())
    return result


def _on_gpu(op, args, kwargs, reads, writes, device):
    name, stream = op.overloadpacket.__name__, streams.current_stream(device)
    for tensor in reads + writes:
        if memory.block_of(tensor):
            continue
        if name in _INDEXING and any(tensor is index for index in args[1]):
            copies.across_the_bus(_empty(tensor, device), tensor, non_blocking=False)
        elif tensor.ndim or name in _NO_HOST_SCALARS or any(tensor is written for written in writes):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {device} and cpu "
                f"in {op} at {record.caller()}"
            )
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    reads = [Span.of(tensor) for tensor in reads if memory.block_of(tensor)]
    ordering.access(stream, str(op), reads, map(Span.of, writes))
    result = (
        _multiply(op, args, kwargs)
        if "dtype" in op._overloadname and name in _MATMULS
        else op(*args, **kwargs)
    )
    made = [tensor for tensor in _tensors(result) if not memory.block_of(tensor)]
    for storage in map(memory.storage_of, made):
        memory.Block(storage, device.index)
        if name in _UNINITIALISED:
            memory.poison(storage.data_ptr(), storage.nbytes())
    if made and name not in _UNINITIALISED:
        ordering.access(stream, str(op), writes=map(Span.of, made))
    if name in _MATMULS:
        _record_matmul(*_tensors(args)[-2:], result, stream)
    if name == "_grouped_mm":
        _record_grouped(*args[:2], stream)
    if _host_needs_values(op, args):
        stream.synchronize(str(op))
    return result


def _record_matmul(left, right, result, stream):
    """Tensor cores want the rows of all three matrices to start on 16 bytes."""
    offsets = [
        elements * matrix.element_size()
        for matrix in (left, right, result)
        for elements in (matrix.storage_offset(), max(matrix.stride()[-2:]))
    ]
    record.emit(
        "matmul",
        sizes=[*left.shape[-2:], right.size(-1)],
        rows_aligned=all(offset % 16 == 0 for offset in offsets),
        stream=stream.name,
        clock=stream.snapshot(),
    )


def _record_grouped(left, right, stream):
    """In any dtype but bf16, torch reads the groups' sizes back and loops over them."""
    if any(matrix.storage_offset() * matrix.element_size() % 16 for matrix in (left, right)):
        raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
    record.emit("grouped_matmul")
    if left.dtype != torch.bfloat16:
        stream.synchronize("_grouped_mm")


def _host_needs_values(op, args):
    """For a Python number, or for the shape of the result."""
    if op is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _multiply(op, args, kwargs):
    """The products with `out_dtype`, which torch has only for CUDA."""
    *operands, out_dtype = args
    *added, left, right = operands
    if left.dtype != right.dtype or out_dtype not in (left.dtype, torch.float32):
        raise RuntimeError(f"{op} cannot multiply {left.dtype} by {right.dtype} into {out_dtype}")
    if any(tensor.dtype not in (left.dtype, out_dtype) for tensor in added):
        raise RuntimeError("self dtype must be the same as either out_dtype or mat1 dtype")
    out = kwargs.pop("out", None)
    if out is not None and out.dtype != out_dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    product = op.overloadpacket.default(*(tensor.float() for tensor in operands), **kwargs).to(out_dtype)
    return product if out is None else out.copy_(product)


def _empty(like, device, **options):
    tensor = torch.empty_like(like, **options)
    if device.type == "cuda":
        memory.Block(memory.storage_of(tensor), streams.device_index(device))
    return tensor


def _to_device(source, device, kwargs):
    non_blocking = kwargs.get("non_blocking", False)
    copy = _empty(source, device, **{key: kwargs[key] for key in ("dtype", "memory_format") if key in kwargs})
    vars(memory.storage_of(source)).pop("unplaced", None)
    if non_blocking and device == HOST and memory.block_of(source):
        memory.storage_of(copy).pinned = True
    return _run(aten.copy_.default, (copy, source, non_blocking), {})


def install():
    """A dispatch mode holds for one thread, so every thread enters its own."""
    start = threading.Thread._bootstrap_inner

    def start_inside_the_mode(thread):
        torch._C._push_on_torch_dispatch_stack(SimulatedGpu())
        try:
            start(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = start_inside_the_mode
    SimulatedGpu().__enter__()
