"""The stretch from a column layer to a row layer, where each tensor rank has its own activations."""

import torch

from shardtrain.core.axis import Axis
from shardtrain.core.compiling import uncompiled
from shardtrain.core.seeds import default_generator, derive_seed
from shardtrain.parallel.tensor.collectives import add_up, add_up_and_cut, communicate, cut, join, keep

_PRIVATE = 1 << 63


class Region:
    """Outside it, activations are the same on all ranks, or with `sequence`, split by position."""

    def __init__(self, axis: Axis, sequence: bool) -> None:
        self._axis, self._sequence = axis, sequence
        self._entered: tuple[torch.Tensor, int, torch.Tensor] | None = None
        self._private_bits = _PRIVATE | derive_seed("tensor rank", axis.rank)

    @uncompiled
    def enter(self, x: torch.Tensor) -> torch.Tensor:
        # Layers that read one tensor, like Q, K and V, share one collective.
        if self._entered is None or self._entered[0] is not x or self._entered[1] != x._version:
            forward, backward = (join, add_up_and_cut) if self._sequence else (keep, add_up)
            self._entered = x, x._version, communicate(x, self._axis, forward=forward, backward=backward)
            self._reseed(x.device, private=True)
        return self._entered[2]

    @uncompiled
    def leave(self, partial: torch.Tensor) -> torch.Tensor:
        self._entered = None
        self._reseed(partial.device, private=self._sequence)
        forward, backward = (add_up_and_cut, join) if self._sequence else (add_up, keep)
        return communicate(partial, self._axis, forward=forward, backward=backward)

    @uncompiled
    def split_sequence(self, x: torch.Tensor) -> torch.Tensor:
        return communicate(x, self._axis, forward=cut, backward=join)

    @uncompiled
    def begin_block(self, device: torch.device) -> None:
        self._entered = None
        self._reseed(device, private=self._sequence)

    def _reseed(self, device: torch.device, *, private: bool) -> None:
        """Makes dropout differ between ranks where activations do, and agree where they are the same.

        The next seed follows from the generator's own, so recomputation, which restores the generator,
        replays it.
        """
        generator = default_generator(device)
        seed = generator.initial_seed()
        shared = derive_seed(seed ^ self._private_bits if seed & _PRIVATE else seed)
        generator.manual_seed(shared ^ self._private_bits if private else shared)
