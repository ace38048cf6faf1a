"""Under `trainer.bitwise`, keeps each piece's gradient whole and apart from the others' in a pipeline.

Without a pipeline, all uses of a tied weight add to one buffer in the order of the backward pass. Here that
buffer travels with the backward pass, from stage to stage, so that the same additions happen. The fused head
needs a buffer for each piece too, because its gradient begins in the forward pass.
"""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from shardtrain.core import scratch
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.gradient import Dense, Gradient
from shardtrain.core.layout import Layout
from shardtrain.parallel.zero.store import Store


class _Route(NamedTuple):
    """The ranks of `tie` whose stages use a weight next after this one, and next before it."""

    tie: Axis = Axis()
    later: int | None = None
    earlier: int | None = None


class CarriedGradients:
    def __init__(self, roots: Mapping[int, nn.Module], store: Store, head: nn.Module | None) -> None:
        self._store, self._routes = store, _routes(roots, store, head)
        self.piece = 0
        """The number of the micro-batch whose forward or backward pass runs."""
        self._held: dict[tuple[int, nn.Parameter], torch.Tensor] = {}
        self._open: dict[nn.Parameter, _Route] = {}
        self._sends: deque[tuple[Any, torch.Tensor]] = deque()
        # In every schedule, the first stage's backward pass is fewer pieces than this behind the last's.
        num_stages = len(roots) * store.mesh.pipeline.size
        self._most_sends = 2 * num_stages * sum(map(len, self._routes.values()))
        # NCCL connects two ranks at their first message, and makes the sender wait for the receiver then.
        for routes in self._routes.values():
            for route in routes.values():
                probe = torch.zeros(1, device=store.policy.device)
                if route.later is not None:
                    dist.recv(probe, group=route.tie.group, group_src=route.later)
                if route.earlier is not None:
                    dist.send(probe, group=route.tie.group, group_dst=route.earlier)

    def add(self, parameter: nn.Parameter, gradient: Gradient) -> None:
        has_begun = (self.piece, parameter) in self._held
        gradient.write(self._buffer(parameter), add=has_begun)

    @contextmanager
    def backward(self, stage: int, piece: int) -> Iterator[None]:
        """Wraps a stage's backward pass, within the store's own context for it."""
        self.piece, self._open = piece, dict(self._routes[stage])
        for parameter, route in self._open.items():
            if route.later is not None:
                dist.recv(self._buffer(parameter), group=route.tie.group, group_src=route.later)
        self._store.intercept = self._intercept
        try:
            yield
            for parameter in list(self._open):
                self._store.receive(parameter, None, whole=True)
        finally:
            self._store.intercept = None

    def end_step(self) -> None:
        self._wait_for_sends(0)

    def _intercept(self, parameter: nn.Parameter, gradient: Gradient | None, whole: bool) -> Gradient | None:
        """What the store gets in place of a gradient."""
        if parameter not in self._open:
            return gradient
        if gradient is not None:
            self.add(parameter, gradient)
        if not whole:
            return None
        route = self._open.pop(parameter)
        if route.earlier is not None and (self.piece, parameter) not in self._held:
            self._buffer(parameter).zero_()
        held = self._held.pop((self.piece, parameter), None)
        if held is None or route.earlier is None:
            return None if held is None else Dense(held)
        self._sends.append((dist.isend(held, group=route.tie.group, group_dst=route.earlier), held))
        self._wait_for_sends(self._most_sends)
        # These zeros show that the weight was used, so this stage updates its copy too.
        return Dense(held.new_zeros(()).expand_as(held))

    def _buffer(self, parameter: nn.Parameter) -> torch.Tensor:
        if (key := (self.piece, parameter)) not in self._held:
            self._held[key] = scratch.empty(parameter.shape, parameter.dtype, parameter.device)
        return self._held[key]

    def _wait_for_sends(self, left: int) -> None:
        while len(self._sends) > left:
            self._sends.popleft()[0].wait()


def _routes(
    roots: Mapping[int, nn.Module], store: Store, head: nn.Module | None
) -> dict[int, dict[nn.Parameter, _Route]]:
    """For each of this rank's stages, the weights whose gradients it must hold."""
    axis, trained = store.mesh.pipeline, store.shards.keys()
    own = {
        stage: Counter(
            Layout.of(p).name for _, p in root.named_parameters(remove_duplicate=False) if p in trained
        )
        for stage, root in roots.items()
    }
    uses = {stage: names for some in axis.all_gather_objects(own) for stage, names in some.items()}
    routes: dict[int, dict[nn.Parameter, _Route]] = {stage: {} for stage in roots}
    for parameter in sorted(trained, key=lambda parameter: Layout.of(parameter).name):
        layout = Layout.of(parameter)
        stages = sorted(stage for stage, names in uses.items() if layout.name in names)
        ranks = sorted({stage % axis.size for stage in stages})
        # Autograd would add an earlier stage's uses to each other first.
        if len(ranks) < len(stages) or any(uses[stage][layout.name] > 1 for stage in stages[:-1]):
            raise Refusal(
                f"{layout.name} is shared between pipeline stages and also within one rank, so "
                "trainer.bitwise=true cannot add its gradients in their order. Use parallel.pp=1."
            )
        peers = [None, *(ranks.index(stage % axis.size) for stage in stages), None]
        for place, stage in enumerate(stages):
            if stage in roots and len(stages) > 1:
                routes[stage][parameter] = _Route(layout.partial_over[-1], peers[place + 2], peers[place])
            elif stage in roots and head is not None and parameter is head.weight:
                routes[stage][parameter] = _Route()
    return routes
