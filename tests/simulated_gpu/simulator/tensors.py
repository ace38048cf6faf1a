"""Makes labelled tensors look like CUDA's from Python, and passes on the devices that Python asks for."""

from functools import wraps
from inspect import isfunction

import torch
import torch.nn.functional as F
from torch.utils import _device

from simulated_gpu.simulator import kernels, memory, ordering, record, streams
from simulated_gpu.simulator.memory import Base, block_of
from simulated_gpu.simulator.operators import HOST, placing

_FROM_DATA = ("tensor", "as_tensor", "asarray")
_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
_NEW = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")


def _parse(device):
    """With the index filled in, for a GPU."""
    if device is None:
        return None
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return HOST if device.type == "cpu" else device
    if streams.device_index(device) >= torch.cuda.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return torch.device("cuda", streams.device_index(device))


def device_of(tensor):
    if block := block_of(tensor):
        return block.device
    with torch._C.DisableTorchFunction():
        return Base.device.__get__(tensor)


def _factory(function, default):
    @wraps(function)
    def make(*args, **kwargs):
        device = _parse(kwargs.get("device"))
        if device is not None and device.type == "cuda":
            kwargs["device"] = HOST
        with placing(device or default):
            return function(*args, **kwargs)

    return make


def _from_data(function):
    """These fill a tensor on the host, and then move it."""

    @wraps(function)
    def make(data, *args, device=None, pin_memory=False, **kwargs):
        device = _parse(device)
        if device is None or device.type == "meta":
            tensor = function(data, *args, device=device, **kwargs)
        else:
            requires_grad = kwargs.pop("requires_grad", False)
            tensor = function(data, *args, device=HOST, **kwargs).to(device)
            tensor = tensor.requires_grad_() if requires_grad else tensor
        return tensor.pin_memory() if pin_memory else tensor

    return make


def _new_tensor(tensor, data, dtype=None, device=None, **kwargs):
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or tensor.device, **kwargs)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": memory_format}
    device = _parse(device)
    if device is None or device == device_of(tensor):
        return Base.to(tensor, copy=copy, **options)
    if device.type == "meta":
        return Base.to(tensor, device, **options)
    with placing(device):
        return Base.to(tensor, HOST, copy=True, **options)


def _pin_memory(tensor):
    if block_of(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def _tolist(tensor):
    tensor = tensor.cpu()
    if ordering.watches_host():
        ordering.access(None, "tolist", [ordering.Span.of(tensor)])
    return Base.tolist(tensor)


def _numpy(tensor, *, force=False):
    if block_of(tensor) and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() first.")
    return Base.numpy(tensor.cpu(), force=force)


def _data_ptr(tensor):
    kernels.note_pointer(tensor)
    return Base.data_ptr(tensor)


def _record_stream(tensor, stream):
    if not block_of(tensor):
        raise NotImplementedError(
            "Could not run 'aten::record_stream' with arguments from the 'CPU' backend."
        )
    block_of(tensor).recorded.add(stream.name)


def _make_wrapper_subclass(cls, *args, device=None, **kwargs):
    device = _parse(device)
    on_gpu = device is not None and device.type == "cuda"
    wrapper = Base._make_wrapper_subclass(cls, *args, device=HOST if on_gpu else device, **kwargs)
    if on_gpu:
        memory.Block(memory.storage_of(wrapper), device.index)
    return wrapper


def _resize_storage(storage, size):
    block, kept = getattr(storage, "block", None), storage.nbytes()
    if block:
        ordering.release(block)
    torch._C.StorageBase.resize_(storage, size)
    if block:
        block.allocate(size)
        memory.poison(storage.data_ptr() + kept, max(size - kept, 0))
    return storage


def _clone_storage(storage):
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.clone().untyped_storage()


def _recorded_attention(attend):
    @wraps(attend)
    def recorded(query, key, value, attn_mask=None, dropout_p=0.0, *args, **kwargs):
        if block_of(query):
            record.emit(
                "attention",
                dtype=str(query.dtype),
                enable_gqa=kwargs.get("enable_gqa", False),
                masked=attn_mask is not None,
                dropout=dropout_p,
                may_be_cudnn=torch.backends.cuda.cudnn_sdp_enabled(),
            )
        return attend(query, key, value, attn_mask, dropout_p, *args, **kwargs)

    return recorded


def install():
    F.scaled_dot_product_attention = _recorded_attention(F.scaled_dot_product_attention)
    # `with torch.device(...)` knows the factories by identity, so it must list them before they are wrapped.
    for function in _device._device_constructors():
        if getattr(torch, name := function.__name__, None) is function:
            setattr(torch, name, _from_data(function) if name in _FROM_DATA else _factory(function, HOST))
    for name in _LIKE:
        setattr(torch, name, _factory(getattr(torch, name), None))
    for name in _NEW:
        setattr(torch.Tensor, name, _factory(getattr(Base, name), None))
    for name, replacement in {
        "device": property(device_of),
        "is_cuda": property(lambda tensor: device_of(tensor).type == "cuda"),
        "is_cpu": property(lambda tensor: device_of(tensor).type == "cpu"),
        "get_device": lambda tensor: tensor.device.index if tensor.is_cuda else -1,
        "to": _to,
        "cpu": lambda tensor, **options: _to(tensor, HOST, **options),
        "cuda": lambda tensor, device=None, **options: _to(tensor, _parse(device) or "cuda", **options),
        "new_tensor": _new_tensor,
        "pin_memory": _pin_memory,
        "is_pinned": lambda tensor: memory.is_pinned(tensor),
        "tolist": _tolist,
        "numpy": _numpy,
        "data_ptr": _data_ptr,
        "record_stream": _record_stream,
        "_make_wrapper_subclass": staticmethod(_make_wrapper_subclass),
    }.items():
        if isfunction(replacement):
            replacement.__name__ = name  # A subclass's __torch_function__ may go by it.
        setattr(torch.Tensor, name, replacement)
    storage_device = torch._C.StorageBase.device.__get__
    torch.UntypedStorage.device = property(
        lambda s: s.block.device if hasattr(s, "block") else storage_device(s)
    )
    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = _resize_storage, _clone_storage
