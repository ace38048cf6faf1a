"""The stretch from a column layer to a row layer, where each tensor rank has its own activations."""

from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch

from shardtrain.core.axis import Axis
from shardtrain.core.gradient import Function
from shardtrain.core.seeds import default_generator, derive_seed

_SEQUENCE_DIM = 1
_PRIVATE = 1 << 63
_REGIONS: WeakValueDictionary[int, "Region"] = WeakValueDictionary()


def all_reduce(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return axis.all_reduce(x.clone(memory_format=torch.contiguous_format))


def _cut(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return x.chunk(axis.size, _SEQUENCE_DIM)[axis.rank].clone(memory_format=torch.contiguous_format)


def _all_gather(x: torch.Tensor, axis: Axis) -> torch.Tensor:
    return torch.cat(axis.all_gather(x).unbind(), _SEQUENCE_DIM)


_OPERATIONS: dict[str, Callable[[torch.Tensor, Axis], torch.Tensor]] = {
    "keep": lambda x, axis: x.view_as(x),
    "all_reduce": all_reduce,
    "cut": _cut,
    "all_gather": _all_gather,
    "reduce_scatter": lambda x, axis: axis.reduce_scatter(torch.stack(x.chunk(axis.size, _SEQUENCE_DIM))),
    # For work that every rank repeats, so the gradients that come back are equal and not partial.
    "all_gather_repeated": _all_gather,
}
CONJUGATES = {
    "keep": "all_reduce",
    "all_reduce": "keep",
    "cut": "all_gather",
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "all_gather_repeated": "cut",
}
"""Each operation's backward pass."""


class Region:
    """Outside it, activations are the same on all ranks, or with `sequence`, split by position."""

    def __init__(self, axis: Axis, sequence: bool) -> None:
        self._axis, self._sequence = axis, sequence
        # The lowest free number, since the key is part of the compiled code, which torch caches on disk.
        self.key = next(key for key in count() if key not in _REGIONS)
        self._entered: tuple[torch.Tensor, int, torch.Tensor] | None = None
        self._private_bits = _PRIVATE | derive_seed("tensor rank", axis.rank)
        _REGIONS[self.key] = self

    def enter(self, x: torch.Tensor) -> torch.Tensor:
        # Layers that read one tensor, like Q, K and V, share one collective. The compiler cannot trace a
        # version, but autograd rejects an edit of a tensor that a trained layer has read in any case.
        version = 0 if torch.compiler.is_compiling() else x._version
        if self._entered is None or self._entered[0] is not x or self._entered[1] != version:
            entered = self.cross(x, "all_gather" if self._sequence else "keep", private=True)
            self._entered = x, version, entered
        return self._entered[2]

    def leave(self, partial: torch.Tensor) -> torch.Tensor:
        self._entered = None
        return self.cross(
            partial, "reduce_scatter" if self._sequence else "all_reduce", private=self._sequence
        )

    def begin_block(self, device: torch.device) -> None:
        self._entered = None
        self._reseed(device, private=self._sequence)

    def cross(self, x: torch.Tensor, operation: str, *, private: bool | None = None) -> torch.Tensor:
        """A differentiable collective. `private` says whether the activations after it differ by rank."""
        return _Crossing.apply(x, self, operation, private)

    def run(self, x: torch.Tensor, operation: str, private: bool | None) -> torch.Tensor:
        if torch.compiler.is_compiling():
            result: torch.Tensor = _run_opaquely(x, self.key, self._axis.size, operation, private)
            return result
        return self.run_now(x, operation, private)

    def run_now(self, x: torch.Tensor, operation: str, private: bool | None) -> torch.Tensor:
        if private is not None:
            self._reseed(x.device, private=private)
        return _OPERATIONS[operation](x, self._axis)

    def _reseed(self, device: torch.device, *, private: bool) -> None:
        """Makes dropout differ between ranks where activations do, and agree where they are the same.

        The next seed follows from the generator's own, so recomputation, which restores the generator,
        replays it.
        """
        generator = default_generator(device)
        seed = generator.initial_seed()
        shared = derive_seed(seed ^ self._private_bits if seed & _PRIVATE else seed)
        generator.manual_seed(shared ^ self._private_bits if private else shared)


class _Crossing(Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, region: Region, operation: str, private: bool | None
    ) -> torch.Tensor:
        ctx.region, ctx.operation = region, operation
        return region.run(x, operation, private)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        conjugate = CONJUGATES[ctx.operation]
        return grad if conjugate == "keep" else ctx.region.run(grad, conjugate, None), None, None, None


@torch.library.custom_op("shardtrain::tensor_collective", mutates_args=())
def _run_opaquely(
    x: torch.Tensor, region: int, size: int, operation: str, private: bool | None
) -> torch.Tensor:
    """The compiler keeps this call in its graph without looking inside, so a block stays one graph."""
    result = _REGIONS[region].run_now(x, operation, private)
    # An operator's result may not share memory with its argument.
    return result.clone(memory_format=torch.contiguous_format) if operation == "keep" else result


@_run_opaquely.register_fake
def _(x: torch.Tensor, region: int, size: int, operation: str, private: bool | None) -> torch.Tensor:
    shape = list(x.shape)
    if operation in ("all_gather", "all_gather_repeated"):
        shape[_SEQUENCE_DIM] *= size
    elif operation in ("cut", "reduce_scatter"):
        shape[_SEQUENCE_DIM] //= size
    return x.new_empty(shape)
