"""The sharded store: all of a rank's buckets, and the way gradients reach them."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from shardtrain import ops
from shardtrain.core.axis import Axis
from shardtrain.core.gradient import Dense, Gradient
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.mesh import Mesh
from shardtrain.core.shard import Shard
from shardtrain.core.streams import HostLink
from shardtrain.parallel.zero.bitwise import with_owners
from shardtrain.parallel.zero.bucket import Bucket
from shardtrain.parallel.zero.disk_offload import DiskOffload
from shardtrain.parallel.zero.edits import Edits
from shardtrain.parallel.zero.gatherer import Gatherer
from shardtrain.parallel.zero.gradients import Gradients, Measure
from shardtrain.parallel.zero.lockstep import Lockstep
from shardtrain.parallel.zero.packing import ends_are_tied, pack
from shardtrain.parallel.zero.policy import Policy
from shardtrain.parallel.zero.publisher import Publisher
from shardtrain.parallel.zero.reducer import Reducer
from shardtrain.parallel.zero.residency import Residency

_OWNERS: Any = WeakIdKeyDictionary()


def is_trained_elsewhere(parameter: nn.Parameter) -> bool:
    owner = _OWNERS.get(parameter, lambda: None)()
    return owner is not None and parameter in owner.shards


@dataclass(frozen=True)
class Structure:
    """The modules that the store must respect when it forms buckets."""

    roots: Sequence[nn.Module] = ()
    """What a forward pass calls: the model, or each of this rank's pipeline stages."""
    blocks: Sequence[nn.Module] = ()
    """The modules that buckets are aligned with, and that ZeRO-3 gathers one at a time."""
    same_path: bool = False
    """Every data rank calls the same blocks in the same order, so ZeRO-3 need not check."""
    has_plan: bool = False
    in_own_loop: bool = False
    """The user's loop may read weights on one rank alone, so no gather may outlast a step."""


class Store:
    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        trainable: Collection[nn.Parameter],
        structure: Structure,
        mesh: Mesh,
        policy: Policy,
        source: WeightSource | None = None,
    ) -> None:
        self.mesh, self.policy = mesh, policy
        self.buckets: list[Bucket] = []
        self.gradients: list[Gradients] = []
        """Those of the buckets that are trained."""
        self.shards: dict[nn.Parameter, Shard] = {}
        self.used: set[Shard] = set()
        """The parameters that got a gradient on this rank."""
        self.sync = True
        """Whether a backward pass completes the sums, as the last one before an update should."""
        self._divert: Callable[[nn.Parameter, Gradient], None] | None = None
        self.intercept: Callable[[nn.Parameter, Gradient | None, bool], Gradient | None] | None = None
        """While it is set, it sees the arguments of `receive` first, and gives the gradient to go on with."""
        self._places: dict[nn.Parameter, tuple[Bucket, int]] = {}
        self._hooks: dict[nn.Parameter, RemovableHandle] = {}
        self.is_superseded = False
        """A newer store has taken over a parameter that this one trained."""
        self._link = HostLink(policy.device)
        self._discarding = False
        self.edits = Edits(mesh.shard)
        self.gradient_factor: Callable[[bool], float] = lambda by_hand: 1.0
        """What a gradient from autograd, or one that was set by hand, is multiplied by."""
        self.disk = None if policy.offload_dir is None else DiskOffload(policy.offload_dir)

        may_diverge = policy.stage == 3 and not structure.same_path
        self._lockstep = Lockstep(mesh.data if may_diverge else Axis())
        self.reducer = Reducer(self._lockstep, bitwise=policy.bitwise)
        self._structure = structure
        self.add(parameters, trainable, source)
        self._gatherer = self._make_gatherer() if policy.stage == 3 else None
        weights_travel = policy.stage < 3 and (mesh.shard.size > 1 or policy.offload)
        overlaps_forward = weights_travel and not structure.in_own_loop
        self._publisher = Publisher(overlaps_forward=overlaps_forward)
        if overlaps_forward:
            self._publisher.watch(self._buckets_by(structure.roots), self._buckets_by(structure.blocks))
        for root in structure.roots:
            _move_buffers(root, policy)

    def add(
        self,
        parameters: Sequence[nn.Parameter],
        trainable: Collection[nn.Parameter],
        source: WeightSource | None = None,
    ) -> None:
        """Moves parameters into new buckets. With no `source`, their values are data rank 0's."""
        mesh, policy = self.mesh, self.policy
        if self.disk is not None:
            # This checks the space for the masters. The optimizer's state is checked when it is moved.
            self.disk.check_room(sum(4 * p.numel() for p in parameters if p in trainable) // mesh.shard.size)
        for parameter in parameters:
            if (owner := _OWNERS.get(parameter, lambda: None)()) is not None:
                owner._give_up(parameter)
        roots, blocks = (
            [list(module.parameters()) for module in modules]
            for modules in (self._structure.roots, self._structure.blocks)
        )
        buckets = pack(parameters, trainable, roots, blocks, policy)
        for packed in with_owners(buckets, trainable, mesh) if policy.bitwise else buckets:
            members = packed.parameters
            trains = members[0] in trainable
            bucket = Bucket(packed, mesh, policy, self._link, self.disk, trainable=trains, source=source)
            self.buckets.append(bucket)
            self.edits.watch(bucket)
            self._places.update((parameter, (bucket, index)) for index, parameter in enumerate(members))
            _OWNERS.update((parameter, weakref.ref(self)) for parameter in members)
            if bucket.gradients is not None:
                self.gradients.append(bucket.gradients)
                self.reducer.add(bucket.gradients)
                for parameter in members:
                    self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(self._take_gradient)
        # These are listed in the model's order, which differs from the buckets' order.
        for parameter in (parameter for parameter in parameters if parameter in trainable):
            bucket, index = self._places[parameter]
            self.shards[parameter] = bucket.shards[index]

    @property
    def masters(self) -> dict[nn.Parameter, torch.Tensor]:
        """The most exact copy of this rank's rows of each parameter, frozen ones too, but no packed ones."""
        places = self._places.items()
        return {p: bucket.masters[index] for p, (bucket, index) in places if not Layout.of(p).is_packed}

    def bucket_of(self, parameter: nn.Parameter) -> Bucket:
        return self._places[parameter][0]

    @contextmanager
    def backward(
        self, root: nn.Module | None = None, *, discard: bool = False, by_hand: bool = False
    ) -> Iterator[None]:
        """Wraps a backward pass through `root`, or through everything. Every data rank must enter it.

        `discard` takes part in the collectives but adds nothing. `by_hand` says that gradients come
        through `receive` and not from autograd.
        """
        self._open(self.buckets if root is None else self._buckets_of(root.parameters()), by_hand)
        self._discarding = discard
        try:
            yield
        except BaseException:
            self.reducer.abandon()
            raise
        else:
            self._close()
        finally:
            self._discarding = False

    @contextmanager
    def diverted(self, destination: Callable[[nn.Parameter, Gradient], None]) -> Iterator[None]:
        """Wraps a backward pass whose gradients go to `destination`, and reach the buckets only later."""
        self._divert = destination
        if self._gatherer is not None:
            self._gatherer.begin_backward()
        try:
            yield
        finally:
            self._divert = None
            self.free_weights()
        self._lockstep.drain()

    def receive(self, parameter: nn.Parameter, gradient: Gradient | None, *, whole: bool = False) -> None:
        """Adds to a parameter's gradient. `whole` says that no more will come in this pass."""
        if self.intercept is not None:
            gradient = self.intercept(parameter, gradient, whole)
        if self._divert is not None:
            if gradient is not None:
                self._divert(parameter, gradient)
            return
        self._join_backward()
        bucket, index = self._places[parameter]
        assert bucket.gradients is not None
        if gradient is not None and not self._discarding:
            self.used.add(bucket.shards[index])
            self.reducer.collect(bucket.gradients, index, gradient)
        if whole:
            self.reducer.arrived(bucket.gradients, index)

    def receive_at_once(self, parameter: nn.Parameter, gradient: Gradient) -> None:
        """Adds to a gradient now, even in a forward or a diverted pass. The next backward pass reduces it."""
        if self.reducer.is_open:
            self.receive(parameter, gradient)
            return
        bucket, index = self._places[parameter]
        assert bucket.gradients is not None
        # The previous pass may still be sending this bucket. Waiting avoids holding two buffers of its size.
        self.reducer.settle()
        self.used.add(bucket.shards[index])
        bucket.gradients.collect(index, gradient)

    def complete_gradients(self) -> None:
        """Takes in gradients that were set by hand, and finishes every sum."""
        by_hand = [parameter for parameter in self.shards if parameter.grad is not None]
        if by_hand:
            with self.backward(by_hand=True):
                for parameter in reversed(by_hand):
                    self._take_gradient(parameter, by_hand=True)
        self.reducer.complete()

    def measure(self, measure: Measure) -> torch.Tensor:
        """(norm, zeros, non-finite) of the complete gradients that count on this rank."""
        records, unmeasured = [], []
        for bucket in self.buckets:
            if bucket.gradients is None:
                continue
            if bucket.gradients.measured is not None and bucket.gradients.measured[0] == measure:
                records += bucket.gradients.measured[1]
            else:
                unmeasured += [shard.grad for shard in bucket.shards if shard.layout.counts]
        records.append(ops.measure(unmeasured, measure.norm_type, measure.scaling, self.policy.device))
        return ops.combine(torch.stack(records), measure.norm_type)

    def note_edited_gradients(self) -> None:
        for gradients in self.gradients:
            gradients.note_edit()

    def clear_gradients(self) -> None:
        self.reducer.settle()
        if self.reducer.is_open:  # A plain `loss.backward()` raised, and autograd dropped its callback.
            self.reducer.abandon()
            self.free_weights()
        self.used.clear()
        for gradients in self.gradients:
            gradients.clear()

    def gathered(self, module: nn.Module) -> AbstractContextManager[None]:
        """Within it, the module's weights can be read outside a forward pass."""
        buckets = self._buckets_of(module.parameters())
        return self._gatherer.holding(buckets) if self._gatherer else nullcontext()

    def free_weights(self) -> None:
        if self._gatherer is not None:
            self._gatherer.reset()

    def finish_gathers(self) -> None:
        """In fp32 the masters are part of the buffers that these gathers write. Every rank must call it."""
        self._publisher.wait_for_all()

    def prepare_update(self) -> None:
        """Returns once the masters may change."""
        self.free_weights()
        self.finish_gathers()
        for bucket in self.buckets:
            bucket.weights.prepare_update()

    def publish(self, bucket: Bucket) -> None:
        """Starts copying and gathering an updated bucket to where the forward pass reads it."""
        if self.policy.stage == 3:
            bucket.weights.upload()
        else:
            self._publisher.publish(bucket)

    def end_update(self) -> None:
        self._publisher.end_update()

    def publish_masters(self) -> None:
        for bucket in self.buckets:
            bucket.publish_masters()

    def add_to(self, untrained: torch.Tensor, change: torch.Tensor) -> None:
        """Changes a buffer or a frozen parameter after an update. Every rank that holds it must call it."""
        if not isinstance(untrained, nn.Parameter):
            untrained += change.view_as(untrained)
            return
        bucket, index = self._places[untrained]
        master = bucket.masters[index]
        master += Layout.of(master).take(change.view(Layout.of(master).shape)).to(master.device)
        bucket.publish_masters()

    def _give_up(self, parameter: nn.Parameter) -> None:
        del self._places[parameter]
        self.edits.unwatch(parameter)
        if parameter in self._hooks:
            self._hooks.pop(parameter).remove()
            self.is_superseded = True

    def _take_gradient(self, parameter: torch.Tensor, by_hand: bool = False) -> None:
        assert isinstance(parameter, nn.Parameter)
        grad, parameter.grad = parameter.grad, None
        if grad is not None and (factor := self.gradient_factor(by_hand)) != 1:
            grad = grad.float() * factor
        self.receive(parameter, None if grad is None else Dense(grad.detach().to_dense()), whole=True)

    def _join_backward(self) -> None:
        """Opens a pass for a plain `loss.backward()`, to close when autograd finishes."""
        if not self.reducer.is_open and self._divert is None:
            self._open(self.buckets, by_hand=False)
            torch.autograd.Variable._execution_engine.queue_callback(self._close)

    def _open(self, buckets: Sequence[Bucket], by_hand: bool) -> None:
        gatherer = None if by_hand else self._gatherer
        # Gradients may arrive in a different order on each rank, so their arrival must not decide how
        # reductions interleave with gathers.
        self.reducer.open(buckets, final=self.sync, by_arrival=gatherer is None)
        if gatherer is not None:
            gatherer.begin_backward()

    def _close(self) -> None:
        if self._gatherer is not None:
            self._gatherer.reset(keep_first=not self.sync)
        self.reducer.close()

    def _buckets_of(self, parameters: Iterable[nn.Parameter]) -> list[Bucket]:
        wanted = {self.bucket_of(parameter) for parameter in parameters if parameter in self._places}
        return [bucket for bucket in self.buckets if bucket in wanted]

    def _buckets_by(self, modules: Iterable[nn.Module]) -> dict[nn.Module, list[Bucket]]:
        return {module: self._buckets_of(module.parameters()) for module in modules}

    def _make_gatherer(self) -> Gatherer:
        structure, gathered = self._structure, self._structure.blocks
        if ends_are_tied([block.parameters() for block in gathered]):
            gathered = gathered[1:-1]
        in_blocks = {parameter for block in gathered for parameter in block.parameters()}
        roots = {root: self._buckets_of(set(root.parameters()) - in_blocks) for root in structure.roots}
        blocks = self._buckets_by(gathered)
        residency = Residency(self.buckets, self._lockstep, self._keep_edits)
        return Gatherer(residency, roots, blocks, self._lockstep, self._join_backward, self.reducer.seal)

    def _keep_edits(self, bucket: Bucket) -> None:
        self.edits.keep([p for p in bucket.parameters if self._places.get(p, (None,))[0] is bucket])
        # A model with no Plan may do anything, such as update an EMA through `.data`.
        if not self._structure.has_plan:
            bucket.weights.write_back()


def _move_buffers(root: nn.Module, policy: Policy) -> None:
    for parameter in root.parameters():
        if not (parameter.is_floating_point() or Layout.of(parameter).is_packed):
            parameter.data = parameter.data.to(policy.device)
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False):
            follows = buffer.is_floating_point() and name not in getattr(module, "fp32_buffers", ())
            dtype = policy.dtype if follows else buffer.dtype
            setattr(module, name, buffer.to(policy.device, dtype))
