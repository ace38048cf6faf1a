"""Reads what one rank asked of its GPU, in the order in which it asked."""

import json
from itertools import pairwise
from types import SimpleNamespace


class Timeline:
    def __init__(self, run, rank=0):
        lines = (line for path in run.record.glob("*.jsonl") for line in path.read_text().splitlines())
        events = [event for event in map(json.loads, lines) if event["rank"] == rank]
        self.events = [SimpleNamespace(index=index, **event) for index, event in enumerate(events)]
        starts = {}
        for event in self.events:
            if event.backward is not None:
                starts.setdefault(event.backward, event.index)
        self._backward_starts = list(starts.values())

    def steps(self, micro_batches):
        """The events of whole steps, each from its first backward pass to the next step's.

        The first and the last are left out, since they hold set-up and validation.
        """
        starts = self._backward_starts[::micro_batches][1:]
        assert len(starts) > 1 and len(self._backward_starts) % micro_batches == 0
        return [self.events[start:stop] for start, stop in pairwise(starts)]

    def matmuls_beside(self, work):
        """Those that were issued after a collective or a copy, and did not have to wait for it."""
        later = of_kind("matmul", self.events[work.index :])
        return [matmul for matmul in later if not is_after(matmul, work)]

    def share_overlapped(self, collectives):
        assert collectives
        return sum(bool(self.matmuls_beside(work)) for work in collectives) / len(collectives)


def is_after(event, work):
    """Whether the stream that issued `event` had waited for `work` by then."""
    return event.clock.get(work.stream, 0) >= work.time


def of_kind(kind, events):
    return [event for event in events if event.kind == kind]


def gathers(events):
    """Of weights, in a run with 16-bit weights and only a data axis."""
    return [event for event in _of_weights_or_gradients(events) if event.name.startswith(_GATHERS)]


def reductions(events):
    return [event for event in _of_weights_or_gradients(events) if not event.name.startswith(_GATHERS)]


_GATHERS = "all_gather", "broadcast"


def _of_weights_or_gradients(events):
    """A step's statistics travel in 64 bits."""
    return [event for event in of_kind("collective", events) if not event.dtype.endswith("64")]


def bytes_on(link, events):
    return sum(event.bytes for event in events if getattr(event, "link", None) == link)
