"""Keeps collectives matched when ranks take different paths through a model."""

from collections.abc import Callable

import torch

from shardtrain.core.axis import Axis

_NOTHING = -1


class Lockstep:
    """Before each collective, the ranks exchange which one each needs, and every rank runs all of those.

    On an axis of one rank it just runs the operation. Pass such an axis if all ranks take the same path.
    """

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._operations: list[Callable[[], None]] = []
        self._askers: dict[int, int] = {}

    def add(self, operation: Callable[[], None], *, unanimous: bool = False) -> Callable[[], object]:
        """Every rank adds the same operations in the same order. Call the result to run this one.

        One that is `unanimous` is put off until each rank has asked for it.
        """
        ticket = len(self._operations)
        if unanimous:
            self._askers[ticket] = 0
        self._operations.append(operation)
        return lambda: self._round(ticket)

    def drain(self) -> None:
        """Takes part in the other ranks' collectives until none of them needs another."""
        while self._round(_NOTHING):
            pass

    def _round(self, ticket: int) -> bool:
        tickets = [ticket]
        if self._axis.size > 1:
            # The request is a host tensor, so that exchanging it does not wait for a GPU's queued work.
            tickets = self._axis.all_gather(torch.tensor(ticket, device="cpu")).tolist()
        needed = sorted(set(tickets) - {_NOTHING})
        for number in needed:
            if number in self._askers:
                self._askers[number] = (self._askers[number] + tickets.count(number)) % self._axis.size
            if not self._askers.get(number):
                self._operations[number]()
        return bool(needed)
