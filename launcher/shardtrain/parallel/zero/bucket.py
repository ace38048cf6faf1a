"""A run of parameters that are stored, reduced and gathered as one."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import rebind
from shardtrain.core.shard import Shard
from shardtrain.core.streams import HostLink
from shardtrain.parallel.zero.disk_offload import Spill
from shardtrain.parallel.zero.gradients import Gradients
from shardtrain.parallel.zero.partition import Partition
from shardtrain.parallel.zero.policy import Policy
from shardtrain.parallel.zero.weights import Weights


class Bucket:
    """Takes over the parameters' storage. Frozen ones get neither gradients nor masters."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        mesh: Mesh,
        policy: Policy,
        link: HostLink,
        spill: Spill | None,
        *,
        trainable: bool,
        source: WeightSource | None,
    ) -> None:
        self.parameters = parameters
        self._policy = policy
        self.partition = partition = Partition([Layout.of(parameter) for parameter in parameters], mesh)
        self.weights = Weights(partition, mesh.shard, policy, link, spill, trainable)
        self.gradients = Gradients(partition, mesh, policy, link) if trainable else None
        masters = partition.owned_views(self.weights.master)
        self.masters = [layout.attach(m) for layout, m in zip(partition.owned_layouts, masters, strict=True)]
        self.shards = [] if self.gradients is None else self._make_shards(self.gradients)

        for index, parameter in enumerate(parameters):
            if source is None:
                values = torch.atleast_1d(parameter.detach()).to(policy.device)
                mesh.data.broadcast(values)
                self.masters[index].copy_(values[partition.owned_rows[index]])
            else:
                self.masters[index].copy_(source(partition.owned_layouts[index]))
            rebind(parameter, partition.view(self.weights.full, index))
        if policy.stage == 3:
            self.weights.free()
        self.publish_masters()

    def publish_masters(self) -> None:
        """Makes the working weights follow masters that were set from outside."""
        if self.weights.master is not self.weights.updated:
            self.weights.updated.copy_(self.weights.master)
        self.weights.publish()
        self.weights.wait()

    def holdings(self) -> Iterator[tuple[str, str, bool, torch.Tensor]]:
        """(parameter name, kind, whether offloaded, tensor) for all that lasts between steps."""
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
