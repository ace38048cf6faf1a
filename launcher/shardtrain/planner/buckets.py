"""The sizes of a rank's buckets, read from real Buckets on the meta device."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from shardtrain.config.schema import Config
from shardtrain.core.layout import Layout
from shardtrain.optim import probing
from shardtrain.optim.adamw import AdamW
from shardtrain.optim.base import ShardOptimizer
from shardtrain.optim.muon import Muon
from shardtrain.optim.sgd import SGD
from shardtrain.parallel.zero.bitwise import with_owners
from shardtrain.parallel.zero.bucket import Bucket
from shardtrain.parallel.zero.gradients import PassingBytes
from shardtrain.parallel.zero.packing import Packed
from shardtrain.parallel.zero.partition import Partition
from shardtrain.parallel.zero.policy import Policy
from shardtrain.planner.meta_model import MetaModel, matrices_of, no_values
from shardtrain.planner.stand_ins import LoneMesh, NoDisk, NoHost

Usage = Counter[tuple[str, str]]
"""Bytes by (place, kind)."""


@dataclass(frozen=True)
class BucketSize:
    """The sizes of one bucket, in bytes."""

    lasting: Usage
    gathered: int
    """Its working weights, if they are gathered for use and freed afterwards."""
    gradients: PassingBytes
    scratch: int
    """The optimizer's temporaries."""
    saved: int
    """What a checkpoint holds of it."""
    read: int
    """The most elements that are read or drawn at once to fill it."""


class Sizer:
    """Measures buckets. Those of the same shapes are measured once, which makes a deep model quick."""

    def __init__(self, model: MetaModel, config: Config) -> None:
        self._model, self._lookahead, self._saves_frozen = model, config.lookahead.k > 0, not config.lora.rank
        self._shapes = {p: (Layout.of(p).shape, p.shape, model.groups.get(p)) for p in model.parameters}
        self._owned: dict[Hashable, np.ndarray] = {}
        self._sizes: dict[Hashable, BucketSize] = {}
        self._moments: dict[int, int] = {}

    def sizes(self, buckets: Sequence[Packed], dp: int, shards: int, policy: Policy) -> list[BucketSize]:
        """The sizes on the rank that owns the most. Flat buffers are padded, and optimizer state is not."""
        owned = np.zeros(shards, np.int64)
        mesh = partial(LoneMesh.of, dp=dp, ep=self._model.ep, shards=shards)
        if policy.bitwise:
            buckets = with_owners(buckets, self._model.groups, mesh())
        keys = [(packed.owners, *map(self._shapes.__getitem__, packed.parameters)) for packed in buckets]
        examples = dict(zip(keys, buckets, strict=True))
        for key, count in Counter(keys).items():
            if (key, shards) not in self._owned:
                partition = Partition(
                    list(map(Layout.of, examples[key].parameters)), mesh(), examples[key].owners
                )
                each = np.diff([cut + partition.filled_before(cut) for cut in partition.cuts])
                # Experts have fewer shards, and neighbouring ranks hold the same shard of different experts.
                self._owned[key, shards] = each.repeat(shards // len(each))
            owned += count * self._owned[key, shards]
        rank, sizes = int(owned.argmax()), {}
        for key, packed in examples.items():
            if (case := (key, dp, shards, rank, policy)) not in self._sizes:
                self._sizes[case] = self._measure(packed, mesh(shard_rank=rank), policy)
            sizes[key] = self._sizes[case]
        return [sizes[key] for key in keys]

    def _measure(self, packed: Packed, mesh: LoneMesh, policy: Policy) -> BucketSize:
        members = packed.parameters
        groups = [self._model.groups[p] for p in members if p in self._model.groups]
        doubles = [Layout.of(p).attach(nn.Parameter(p.detach(), p.requires_grad)) for p in members]
        disk = NoDisk() if policy.offload_dir else None
        bucket = Bucket(
            Packed(doubles, None, packed.owners),
            mesh,
            policy,
            NoHost(pins=policy.on_gpu),
            disk,
            trainable=bool(groups),
            source=no_values,
        )
        lasting, counted = Usage(), set()
        for _, kind, offloaded, tensor in bucket.holdings():
            if (storage := tensor.untyped_storage()) not in counted:
                counted.add(storage)
                place = "disk" if disk and disk.holds(tensor) else "host" if offloaded else "device"
                lasting[place, "optimizer" if kind == "masters" else kind] += storage.nbytes()

        whole, owned = bucket.weights.full.nbytes, bucket.partition.owned_numel
        gathered = whole if policy.stage == 3 else 0
        layouts = bucket.partition.owned_layouts
        read = max(x.local_numel * (2 if x.is_packed else 1) for x in layouts)
        if bucket.gradients is None:
            saved = bucket.weights.master.nbytes if self._saves_frozen else 0
            return BucketSize(lasting, gathered, PassingBytes(), 0, saved, read)
        state = 4 * (sum(map(self._state_numel, layouts, groups)) + owned * self._lookahead)
        lasting["disk" if disk else "host" if policy.offload else "device", "optimizer"] += state
        return BucketSize(
            lasting,
            gathered,
            bucket.gradients.passing_bytes(),
            scratch=4 * self._scratch_numel(layouts, members),
            saved=4 * owned + state,
            read=read,
        )

    def _state_numel(self, layout: Layout, index: int) -> int:
        optimizer = self._model.optimizer
        group = optimizer.param_groups[index]
        if isinstance(optimizer, ShardOptimizer):
            return sum(state.local_numel for state in optimizer.state_layouts(layout, group).values())
        if index not in self._moments:
            trial = torch.ones(2, 3, device="cpu")
            state = probing.fresh_state(optimizer, group, trial).values()
            self._moments[index] = sum(getattr(value, "shape", None) == trial.shape for value in state)
        return self._moments[index] * layout.local_numel

    def _scratch_numel(self, layouts: Sequence[Layout], members: Sequence[nn.Parameter]) -> int:
        optimizer = self._model.optimizer
        if isinstance(optimizer, AdamW | SGD | torch.optim.AdamW):
            return 0
        if not isinstance(optimizer, Muon):
            return sum(layout.local_numel for layout in layouts)
        joined = (layout for layout, p in zip(layouts, members, strict=True) if p in self._model.joined)
        matrices = [matrix for layout in joined for matrix in matrices_of(layout)]
        # Muon holds about a bucket of matrices, twice if they travel, and orthogonalizes one at a time.
        copies = 1 + any(layout.local_numel < layout.numel for layout in matrices)
        iterated = max((2 * layout.numel + 2 * min(layout.shape) ** 2 for layout in matrices), default=0)
        return copies * sum(layout.numel for layout in matrices) + iterated
