"""Applies a function of a whole matrix on one of the ranks that share it, and hands each rank its part back.

The parts travel as copies, so the result does not depend on how the matrix is cut.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from shardtrain.core.layout import Layout

InPlace = Callable[[list[torch.Tensor]], None]


class _Piece(NamedTuple):
    """A rectangle of one of the matrices."""

    matrix: int
    sides: tuple[slice, ...]

    @property
    def numel(self) -> int:
        return math.prod(side.stop - side.start for side in self.sides)


def on_owners(function: InPlace, layouts: Sequence[Layout], parts: list[torch.Tensor]) -> None:
    """Overwrites `parts` with this rank's parts of the results. All `layouts` must have the same axes."""
    axes = [axis for axis in layouts[0].axes if axis.size > 1]
    if not axes:
        function(parts)
        return

    owners = _deal(layouts, math.prod(axis.size for axis in axes))
    held = [(number, rectangle) for number, layout in enumerate(layouts) for rectangle in layout.rectangles()]
    pieces = [_Piece(number, rectangle.logical) for number, rectangle in held]
    values = [parts[number][rectangle.local] for number, rectangle in held]
    hops, stride = [], 1
    for axis in axes:
        # An owner's number has one digit for each axis, and each hop takes a piece to one of them.
        outgoing: list[list[int]] = [[] for _ in range(axis.size)]
        for number, piece in enumerate(pieces):
            outgoing[owners[piece.matrix] // stride % axis.size].append(number)
        sent = [[pieces[number] for number in numbers] for numbers in outgoing]
        incoming = [theirs[axis.rank] for theirs in axis.all_gather_objects(sent)]
        sends, receives = ([sum(p.numel for p in some) for some in side] for side in (sent, incoming))
        values = [values[number] for numbers in outgoing for number in numbers]
        flat = [parts[0].new_empty(0), *(value.flatten() for value in values)]
        arrived = axis.all_to_all(torch.cat(flat), sends, receives)
        hops.append((axis, values, arrived, sends, receives))
        pieces, stride = [piece for some in incoming for piece in some], stride * axis.size
        values = list(arrived.split([piece.numel for piece in pieces]))

    wholes = {n: parts[0].new_empty(layouts[n].shape) for n in sorted({piece.matrix for piece in pieces})}
    places = [wholes[piece.matrix][piece.sides] for piece in pieces]
    _copy(places, values)
    function(list(wholes.values()))
    _copy(values, places)
    del wholes, places
    for axis, values, arrived, sends, receives in reversed(hops):
        _copy(values, axis.all_to_all(arrived, receives, sends).split([value.numel() for value in values]))


def _deal(layouts: Sequence[Layout], num_ranks: int) -> dict[int, int]:
    """Each matrix, from the dearest to multiply by itself down, goes to the rank with the least work."""
    costs = [layout.numel * min(layout.shape) for layout in layouts]
    owners, loads = {}, [(0, rank) for rank in range(num_ranks)]
    for number in sorted(range(len(costs)), key=lambda number: -costs[number]):
        load, owners[number] = loads[0]
        heapq.heapreplace(loads, (load + costs[number], owners[number]))
    return owners


def _copy(destinations: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source.reshape(destination.shape))
