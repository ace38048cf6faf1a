"""Consecutive parameters that are stored, reduced and gathered together."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import rebind, stays_fp32
from shardtrain.core.shard import Shard
from shardtrain.core.streams import HostLink
from shardtrain.parallel.zero.disk_offload import DiskOffload
from shardtrain.parallel.zero.gradients import Gradients
from shardtrain.parallel.zero.guarded import Guarded
from shardtrain.parallel.zero.packing import Packed
from shardtrain.parallel.zero.partition import Partition
from shardtrain.parallel.zero.policy import Policy
from shardtrain.parallel.zero.weights import Weights


class Bucket:
    """Takes over the parameters' storage. Frozen ones get neither gradients nor masters."""

    def __init__(
        self,
        packed: Packed,
        mesh: Mesh,
        policy: Policy,
        link: HostLink,
        disk: DiskOffload | None,
        *,
        trainable: bool,
        source: WeightSource | None,
    ) -> None:
        self.parameters = parameters = packed.parameters
        mesh = mesh.holding(Layout.of(parameters[0]))
        if Layout.of(parameters[0]).is_packed:
            policy = replace(policy, dtype=torch.uint8)
        elif stays_fp32(parameters[0]):
            policy = replace(policy, dtype=torch.float32)
        self._policy, self._classes = policy, [type(parameter) for parameter in parameters]
        self.partition = partition = Partition(list(map(Layout.of, parameters)), mesh, packed.owners)
        self.weights = Weights(partition, mesh.shard, policy, link, disk, trainable)
        self.gradients = Gradients(partition, packed.batch, mesh, policy, link) if trainable else None
        masters = partition.owned_views(self.weights.master)
        self.masters = [layout.attach(m) for layout, m in zip(partition.owned_layouts, masters, strict=True)]
        self.shards = [] if self.gradients is None else self._make_shards(self.gradients)

        for index, parameter in enumerate(parameters):
            if source is None:
                values = torch.atleast_1d(parameter.detach()).to(policy.device)
                mesh.data.broadcast(values)
                self.masters[index].copy_(partition.owned_part(values, index))
            elif trainable:
                self.masters[index].copy_(source(partition.owned_layouts[index]))
            else:
                for rows, band in partition.owned_layouts[index].bands():
                    self.masters[index][rows].copy_(source(band))
            rebind(parameter, partition.view(self.weights.full, index))
        if policy.stage == 3:
            self.weights.free()
        self.publish_masters()

    def publish_masters(self) -> None:
        """Copies the masters to the working weights, after something other than an update has set them."""
        if self.weights.master is not self.weights.updated:
            self.weights.updated.copy_(self.weights.master)
        self.weights.upload()
        if self._policy.stage < 3:
            self.weights.start_gather()
        self.weights.wait()

    def keep_edit(self, index: int) -> None:
        """Copies an edit of a parameter's working values to this rank's shard of it and to its master."""
        parameter, weights = self.parameters[index], self.weights
        home = self.partition.view(weights.full, index)
        if (parameter.device, parameter.dtype, parameter.shape) != (home.device, home.dtype, home.shape):
            raise Refusal(
                f"{Layout.of(parameter).name} was moved, cast or resized after its optimizer was made. "
                "Undo that, or make a new optimizer."
            )
        if parameter.data_ptr() != home.data_ptr():
            parameter.data = home.copy_(parameter.detach())
        weights.prepare_update()
        master = self.masters[index]
        edited = self.partition.owned_part(home, index).to(master.device)
        # Where a master still rounds to the working weight, it is kept, because it is more precise.
        master.copy_(master.where(master.to(edited.dtype) == edited, edited))
        for flat in weights.updated, weights.owned:
            self.partition.owned_views(flat)[index].copy_(edited)

    @property
    def is_guarded(self) -> bool:
        return isinstance(self.parameters[0], Guarded)

    def guard(self, on_use: Callable[[], None]) -> None:
        """Until `unguard`, reading one of the parameters first calls `on_use`."""
        for parameter in self.parameters:
            parameter.__dict__["on_use"] = on_use
            parameter.__class__ = Guarded

    def unguard(self) -> None:
        if self.is_guarded:
            for parameter, original in zip(self.parameters, self._classes, strict=True):
                parameter.__class__ = original

    def holdings(self) -> Iterator[tuple[str, str, bool, torch.Tensor]]:
        """(parameter name, kind, whether offloaded, tensor) for each tensor that is kept between steps."""
        policy, partition, weights = self._policy, self.partition, self.weights
        full = [] if policy.stage == 3 else [("weights", weights.full)]
        owned = [("weights", policy.offload_params, weights.owned)]
        if self.gradients is not None:
            if self.gradients.lasting and self.gradients.full is not None:
                full.append(("gradients", self.gradients.full))
            owned += [
                ("gradients", policy.offload, self.gradients.owned),
                ("masters", policy.offload, weights.master),
                ("weights", policy.offload, weights.updated),
            ]
        for kind, flat in full:
            for index, layout in enumerate(partition.layouts):
                yield layout.name, kind, False, partition.view(flat, index)
        for kind, offloaded, flat in owned:
            for layout, view in zip(partition.layouts, partition.owned_views(flat), strict=True):
                yield layout.name, kind, offloaded, view

    def _make_shards(self, gradients: Gradients) -> list[Shard]:
        exact = self.weights.master is self.weights.updated
        grads = self.partition.owned_views(gradients.owned)
        copies = self.partition.owned_views(self.weights.updated)
        return [
            Shard(Layout.of(master), master, grad, None if exact else copy)
            for master, grad, copy in zip(self.masters, grads, copies, strict=True)
        ]
