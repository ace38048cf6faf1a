"""Routes torch.distributed: host tensors go to gloo as ever, and GPU tensors to the simulated NCCL."""

import inspect

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from simulated_gpu.simulator import collectives, memory, record
from simulated_gpu.simulator.communicator import Communicator

_METHODS = {
    "allreduce": lambda comm, tensors, options: collectives.all_reduce(comm, *tensors, options.reduceOp),
    "broadcast": lambda comm, tensors, options: collectives.broadcast(comm, *tensors, options.rootRank),
    "allgather": lambda comm, outputs, inputs, options=None: collectives.all_gather(comm, *outputs, *inputs),
    "all_gather_single": lambda comm, whole, part, options: collectives.all_gather_single(comm, whole, part),
    "reduce_scatter_single": lambda comm, part, whole, options: collectives.reduce_scatter_single(
        comm, part, whole, options.reduceOp
    ),
    "reduce_scatter": lambda comm, parts, inputs, options: collectives.reduce_scatter(
        comm, *parts, *inputs, options.reduceOp
    ),
    "alltoall": lambda comm, outputs, inputs, options: collectives.all_to_all(comm, outputs, inputs),
    "all_to_all_single": lambda comm, *arguments: collectives.all_to_all_single(comm, *arguments[:4]),
    "send": lambda comm, tensors, peer, tag: collectives.send(comm, *tensors, peer),
    "recv": lambda comm, tensors, peer, tag: collectives.receive(comm, *tensors, peer),
}
_OLDER_NAMES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "alltoall_base": "all_to_all_single",
}
_backends = {}
"""For each group that was asked to have NCCL, its back ends by device type."""
_communicators = {}


def _communicator(group):
    if group not in _backends:
        raise NotImplementedError("The simulated GPU takes collectives only on groups that have NCCL.")
    if group not in _communicators:
        _communicators[group] = Communicator(group)
    return _communicators[group]


def _new_group(create):
    def create_on_gloo(*args, **kwargs):
        call = inspect.signature(create).bind(*args, **kwargs)
        asked = call.arguments["backend"]
        if "nccl" not in asked:
            return create(*args, **kwargs)
        call.arguments.update(backend=dist.Backend.GLOO, backend_options=None, device_id=None)
        group, store = create(*call.args, **call.kwargs)
        if isinstance(group, dist.ProcessGroup):
            c10d._world.pg_map[group] = asked, store
            c10d._world.pg_backend_config[group] = str(dist.BackendConfig(asked))
            _backends[group] = dist.BackendConfig(asked).get_device_backend_map()
        return group, store

    return create_on_gloo


def _routed(name, on_gloo, on_nccl):
    def method(group, *args, **kwargs):
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if any(map(memory.block_of, tensors)):
            return on_nccl(_communicator(group), *args, **kwargs)
        if "cpu" not in _backends.get(group, ["cpu"]):
            raise RuntimeError("No backend type associated with device type cpu")
        record.emit("host collective", name=name, link="between hosts", bytes=sum(t.nbytes for t in tensors))
        return on_gloo(group, *args, **kwargs)

    return method


def run_operator(op, args):
    """The functional collectives, which return new tensors that `wait_tensor` must make ready."""
    name = op.overloadpacket.__name__ if op.namespace == "_c10d_functional" else None
    tensor, *arguments = args
    if name == "wait_tensor":
        if work := vars(memory.storage_of(tensor)).pop("work", None):
            work.wait()
        return tensor
    if name not in _FUNCTIONAL:
        raise NotImplementedError(f"The simulated GPU does not have {op}.")
    group = arguments.pop()
    comm = _communicator(c10d._resolve_process_group(group) if isinstance(group, str) else group)
    result, work = _FUNCTIONAL[name](comm, tensor.contiguous(), *arguments)
    memory.storage_of(result).work = work
    return result


def _all_reduce(comm, tensor, op):
    result = tensor.clone()
    return result, collectives.all_reduce(comm, result, op)


def _broadcast(comm, tensor, root):
    result = tensor.clone()
    return result, collectives.broadcast(comm, result, root)


def _all_gather(comm, tensor, size):
    result = tensor.new_empty(len(tensor) * size, *tensor.shape[1:])
    return result, collectives.all_gather_single(comm, result, tensor)


def _reduce_scatter(comm, tensor, op, size):
    result = tensor.new_empty(len(tensor) // size, *tensor.shape[1:])
    return result, collectives.reduce_scatter_single(comm, result, tensor, op)


def _all_to_all(comm, tensor, output_sizes, input_sizes):
    result = tensor.new_empty(sum(output_sizes), *tensor.shape[1:])
    return result, collectives.all_to_all_single(comm, result, tensor, output_sizes, input_sizes)


_FUNCTIONAL = {
    "all_reduce": _all_reduce,
    "broadcast": _broadcast,
    "all_gather_into_tensor": _all_gather,
    "reduce_scatter_tensor": _reduce_scatter,
    "all_to_all_single": _all_to_all,
}


def install():
    group = dist.ProcessGroup
    dist.is_nccl_available = c10d.is_nccl_available = lambda: True
    torch.cuda.nccl.version = lambda: (2, 28, 0)
    c10d._new_process_group_helper = _new_group(c10d._new_process_group_helper)
    for name, on_nccl in (_METHODS | {old: _METHODS[new] for old, new in _OLDER_NAMES.items()}).items():
        if hasattr(group, name):
            setattr(group, name, _routed(name, getattr(group, name), on_nccl))
    device_types = group._device_types.__get__
    group._device_types = property(
        lambda self: [*map(torch.device, _backends[self])] if self in _backends else device_types(self)
    )
