"""The master weights and optimizer state of a MixedPrecisionOptimizer: set-up, updates and checkpoints."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.core.parameters import name_parameters
from shardtrain.core.shard import Shard
from shardtrain.ops import GradScaling
from shardtrain.parallel.local_parameters import LocalParameters
from shardtrain.parallel.zero.bucket import Bucket
from shardtrain.parallel.zero.memory import MemoryUsage
from shardtrain.parallel.zero.policy import Policy
from shardtrain.parallel.zero.store import Store, is_trained_elsewhere
from shardtrain.precision.scaler import LossScaler
from shardtrain.precision.updater import Updater

WEIGHTS, OPTIMIZER = "weights", "optimizer"

Entries = Mapping[str, tuple[Sequence[int], Any]]
"""The logical shape and dtype of each saved tensor."""


class MasterState:
    def __init__(
        self, local_parameters: LocalParameters, policy: Policy, updater: Updater, scaler: LossScaler | None
    ) -> None:
        self._updater, self._scaler = updater, scaler
        self._optimizer = updater.optimizer
        self.order = {name: index for index, name in enumerate(local_parameters.names)}
        listed = self._listed()
        if updater.optimizer.state or not set(listed) <= set(local_parameters.parameters):
            raise Refusal(
                "The optimizer must be a new one, built on this model's parameters. "
                "To go on from a saved state, wrap it first and then call load_state_dict."
            )
        trainable = {parameter for parameter in listed if parameter.requires_grad}
        mesh, source = local_parameters.mesh, local_parameters.source
        # Two optimizers may each train a part of one model.
        parameters = [p for p in local_parameters.parameters if p in trainable or not is_trained_elsewhere(p)]
        self.store = Store(parameters, trainable, local_parameters.structure, mesh, policy, source)
        self._just_restored = False
        self.is_updating = False
        """It stays true after an error that left the update half done."""
        self._hand_over_masters(self.store.shards)

    def add_group(self, group: dict[str, Any]) -> None:
        members = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
        if not self.store.shards.keys().isdisjoint(members):
            raise ValueError("some parameters appear in more than one parameter group")
        self._optimizer.add_param_group({**group, "params": members})
        self.adopt_new_parameters()

    def adopt_new_parameters(self) -> None:
        """Shards the parameters that were added to a group, or unfrozen, since the last call."""
        if self.store.is_superseded:
            raise Refusal("A newer MixedPrecisionOptimizer has taken over these parameters. Use that one.")
        new = [parameter for parameter in self._listed() if parameter.requires_grad]
        if not new:
            return
        if self.store.policy.stage == 3:
            raise Refusal(
                "With zero=3 the trained parameters are fixed at the start. Use zero=2 to add some later."
            )
        name_parameters((f"parameter{len(self.order) + index}", p) for index, p in enumerate(new))
        for parameter in new:
            self.order.setdefault(Layout.of(parameter).name, len(self.order))
        self.store.add(new, set(new))
        self._hand_over_masters(new)

    def update(self, used: Collection[Shard], scaling: GradScaling) -> None:
        """Updates bucket by bucket, so that each upload and gather overlaps the next bucket's update."""
        self.store.prepare_update()
        self.is_updating = True
        buckets, disk = [bucket for bucket in self.store.buckets if bucket.shards], self.store.disk
        batches = [[shard for shard in bucket.shards if shard in used] for bucket in buckets]
        streaming = (
            disk.streaming([b.partition for b in buckets]) if disk else nullcontext(lambda index: None)
        )
        with streaming as write_back:

            def publish(index: int) -> None:
                self.store.publish(buckets[index])
                self._move_state_to_disk(buckets[index])
                write_back(index)

            self._updater.step(batches, scaling, publish)
        self.store.end_update()
        self.is_updating = False

    def follow_edited_weights(self) -> None:
        """Copies to the masters what the user wrote into the model, as with `model.load_state_dict`."""
        edited = [self.store.shards[p] for p in self.store.edits.take() if p in self.store.shards]
        if edited and not self._just_restored:
            self._updater.reset_slow(edited)
        self._just_restored = False

    def memory_usage(self) -> MemoryUsage:
        offload = self.store.policy.offload
        state = (
            (shard.layout.name, "optimizer state", offload, tensor)
            for shard in self.store.shards.values()
            for tensor in self._updater.state(shard).values()
            if tensor.ndim
        )
        holdings = chain(*(bucket.holdings() for bucket in self.store.buckets), state)
        return MemoryUsage.count(holdings, self.store.disk.holds if self.store.disk else lambda tensor: False)

    def whole_weights(self) -> dict[str, torch.Tensor]:
        self.follow_edited_weights()
        masters = sorted(self.store.masters.values(), key=lambda master: self.order[Layout.of(master).name])
        return {Layout.of(m).name: join(Layout.of(m), m, self.store.policy.device) for m in masters}

    def weights(self) -> dict[str, torch.Tensor]:
        return {f"{WEIGHTS}/{Layout.of(master).name}": master for master in self.store.masters.values()}

    def tensors(self) -> dict[str, torch.Tensor]:
        """The live masters and optimizer state, under logical names."""
        self.follow_edited_weights()
        tensors = self.weights()
        for shard in self.store.shards.values():
            state = self._updater.state(shard)
            tensors |= {f"{OPTIMIZER}/{shard.layout.name}/{key}": value for key, value in state.items()}
        return tensors

    def counters(self) -> dict[str, Any]:
        return {"updates": self._updater.num_updates, "scaler": self._scaler and self._scaler.state_dict()}

    def restore(
        self, entries: Entries, counters: Mapping[str, Any], fill: Callable[[dict[str, torch.Tensor]], None]
    ) -> None:
        """Restores a checkpoint by calling `fill`, which writes saved values into the tensors it is given."""
        saved_state: dict[str, dict[str, tuple[Sequence[int], Any]]] = {}
        for key, entry in entries.items():
            kind, _, rest = key.partition("/")
            if kind == OPTIMIZER:
                name, _, item = rest.rpartition("/")
                saved_state.setdefault(name, {})[item] = entry
        tensors = self.weights()
        for shard in self.store.shards.values():
            state = self._updater.adopt(shard, saved_state.get(shard.layout.name, {}))
            tensors |= {f"{OPTIMIZER}/{shard.layout.name}/{key}": value for key, value in state.items()}
        self.store.prepare_update()
        fill(tensors)
        self.store.publish_masters()
        self._updater.num_updates = int(counters["updates"])
        if self._scaler and counters["scaler"]:
            self._scaler.load_state_dict(counters["scaler"])
        self._just_restored = True

    def _listed(self) -> list[nn.Parameter]:
        """The model's parameters in the inner optimizer's groups that masters have not yet replaced."""
        groups = self._optimizer.param_groups
        return [p for group in groups for p in group["params"] if isinstance(p, nn.Parameter)]

    def _hand_over_masters(self, new: Iterable[nn.Parameter]) -> None:
        shards = self.store.shards
        for group in self._optimizer.param_groups:
            group["params"] = [shards[p].master if p in shards else p for p in group["params"]]
        for bucket in dict.fromkeys(map(self.store.bucket_of, new)):
            self._updater.add(bucket.shards)
            self._move_state_to_disk(bucket)

    def _move_state_to_disk(self, bucket: Bucket) -> None:
        """This also runs after an update, because a torch optimizer creates its state lazily."""
        if self.store.disk is not None:
            state = [tensor for shard in bucket.shards for tensor in self._updater.state(shard).values()]
            self.store.disk.move(bucket.partition, state)


def join(layout: Layout, local: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The whole tensor in fp32 on the host, from the ranks of one pipeline stage."""
    return Layout.sum([(layout, layout.place(local.to(device, torch.float32)))])[0].cpu()
