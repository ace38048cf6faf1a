"""Keeps collectives matched when ranks take different paths through a model."""

from collections.abc import Callable

import torch

from shardtrain.core.axis import Axis

_NOTHING = -1


class Lockstep:
    """Before each collective the ranks say which one they need, and all of them run all of those.

    On an axis of one rank it just runs the operation, which suits paths known to be the same.
    """

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._operations: list[Callable[[], None]] = []

    def add(self, operation: Callable[[], None]) -> Callable[[], object]:
        """Every rank adds the same operations in the same order. Call the result to run this one."""
        ticket = len(self._operations)
        self._operations.append(operation)
        return lambda: self._round(ticket)

    def drain(self) -> None:
        """Serves the other ranks until none needs anything."""
        while self._round(_NOTHING):
            pass

    def _round(self, ticket: int) -> bool:
        tickets = [ticket]
        if self._axis.size > 1:
            # On the host, so that asking does not wait for the work that a GPU has queued.
            tickets = self._axis.all_gather(torch.tensor(ticket, device="cpu")).tolist()
        needed = sorted(set(tickets) - {_NOTHING})
        for number in needed:
            self._operations[number]()
        return bool(needed)
