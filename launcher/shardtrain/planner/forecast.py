"""A layout's memory, traffic and idle time."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from shardtrain.config.arrangement import Arrangement
from shardtrain.config.schema import Config
from shardtrain.objectives.base import Objective
from shardtrain.parallel.apply import parallelize
from shardtrain.parallel.zero.policy import Policy
from shardtrain.planner.buckets import Sizer, Usage
from shardtrain.planner.meta_model import Footprint, MetaModel, Pass, no_values
from shardtrain.planner.peak_memory import Step, boundaries
from shardtrain.planner.runtime import CPU_SHARED, runtime_usage
from shardtrain.planner.stages import Share, bubble, deal
from shardtrain.planner.stand_ins import META, LoneMesh, all_reduced, meta_copy

PLACES = ("device", "host", "disk")
KINDS = ("weights", "gradients", "optimizer", "activations", "buffers", "runtime")


@dataclass(frozen=True)
class RankMemory:
    """The memory of the rank that needs the most in a pipeline stage."""

    usage: Usage
    moment: str
    on_cpu: bool

    def total(self, place: str) -> int:
        return sum(self.usage[place, kind] for kind in KINDS)

    @property
    def needed(self) -> int:
        """The bytes needed on the device. For a CPU rank, that is host memory."""
        return self.total("device") + self.total("host") * self.on_cpu

    @property
    def reported(self) -> int:
        """The peak as a run's summary reports it: resident memory on a CPU, and only tensors on a GPU."""
        return self.needed if self.on_cpu else self.needed - self.usage["device", "runtime"]


@dataclass
class _Split:
    model: MetaModel
    sizer: Sizer
    shares: dict[tuple[int, int], list[Share]] = field(default_factory=dict)


class Forecaster:
    """Forecasts layouts of one model, precision and optimizer, and shares the work between them."""

    def __init__(
        self, plain: nn.Module, objective: Objective, *, built_whole: bool, may_run: bool = True
    ) -> None:
        """`built_whole` says that each rank first builds the whole model on the host."""
        self._plain, self._objective, self._may_run = plain, objective, may_run
        self._whole_bytes = sum(parameter.nbytes for parameter in plain.parameters()) * built_whole
        self._splits: dict[Hashable, _Split] = {}

    def forecast(self, config: Config, sizes: Arrangement) -> "Forecast":
        key = sizes.tp, sizes.pp > 1, config.parallel.sequence, config.trainer.recompute
        if key not in self._splits:
            model = MetaModel(self._plain, self._objective, config, sizes.device, may_run=self._may_run)
            self._splits[key] = _Split(
                model, Sizer(model, config.lookahead.k > 0, saves_frozen=not config.lora.rank)
            )
        split, stages = self._splits[key], (sizes.pp, sizes.virtual_stages)
        if sizes.pp > 1 and (
            split.model.runs_whole or sizes.pp * sizes.virtual_stages > len(split.model.blocks)
        ):
            # This split is impossible. Trying it raises the same refusal that training would.
            double, mesh = meta_copy(self._plain, torch.float32), LoneMesh.of(pp=sizes.pp)
            parallelize(
                double,
                config.model.plan(double, 1, sizes.pp),
                no_values,
                mesh,
                META,
                virtual_stages=sizes.virtual_stages,
            )
        if stages not in split.shares:
            split.shares[stages] = deal(split.model, *stages)
        return Forecast(config, sizes, split.model, split.sizer, split.shares[stages], self._whole_bytes)


@dataclass
class Forecast:
    """The forecast for one layout. Its lists are indexed by pipeline rank, and are computed lazily."""

    config: Config
    sizes: Arrangement
    model: MetaModel
    sizer: Sizer
    shares: list[Share]
    built_bytes: int

    @property
    def num_micro_batches(self) -> int:
        return self.config.trainer.batch_size // self.sizes.dp // self.sizes.micro_batch_size

    @property
    def num_shards(self) -> int:
        return self.sizes.dp // self.config.parallel.replicas if self.config.parallel.zero else 1

    @property
    def _keeps_whole_gradients(self) -> bool:
        return self.policy.keeps_whole_gradients(self.sizes.dp, self.num_shards)

    @cached_property
    def footprints(self) -> list[Footprint]:
        # Only a CPU needs a temporary to write a 16-bit product into an fp32 bucket.
        widens = self.model.dtype != torch.float32 and self._keeps_whole_gradients and not self.policy.on_gpu
        defers = self.sizes.pp > 1 and self.config.parallel.schedule == "zero_bubble"
        return self.model.footprints(Pass(self.sizes.micro_batch_size, widens and not defers, defers))

    @cached_property
    def memory(self) -> list[RankMemory]:
        return list(self.each_memory())

    @cached_property
    def policy(self) -> Policy:
        parallel, trainer = self.config.parallel, self.config.trainer
        return Policy(
            parallel.zero,
            self.model.dtype,
            META,
            trainer.offload != "none",
            trainer.offload_params,
            Path() if trainer.offload == "disk" else None,
            parallel.bucket_limit,
            planned_for=self.sizes.device,
        )

    def each_memory(self) -> Iterator[RankMemory]:
        on_cpu = self.sizes.device == "cpu"
        for rank, share in enumerate(self.shares):
            packing = share.packing(self.policy)
            buckets = self.sizer.sizes(packing.buckets, self.sizes.dp, self.num_shards, self.policy)
            step = Step(
                self.config,
                self.sizes,
                self.model,
                rank,
                share,
                packing,
                buckets,
                self.footprints,
                self.num_micro_batches,
            )
            lasting = step.lasting()
            moments = [(name, lasting + usage) for name, usage in step.moments()]
            if self.built_bytes:
                on_disk = {key: size for key, size in lasting.items() if key[0] == "disk"}
                moments.append(("start-up", Usage({("host", "weights"): self.built_bytes, **on_disk})))
            heap_bytes, in_use = step.heap_bytes() if on_cpu else (0, 0)
            for _, usage in moments:
                device_bytes = sum(usage["device", kind] for kind in KINDS)
                idle_bytes = max(heap_bytes - min(in_use, usage["device", "activations"]), 0)
                usage.update(runtime_usage(self.sizes.device, device_bytes, heap_bytes, idle_bytes))
            yield _peak([RankMemory(usage, name, on_cpu) for name, usage in moments])

    def by_world_rank(self) -> list[RankMemory]:
        return [memory for memory in self.memory for _ in range(self.sizes.dp * self.sizes.tp)]

    def host_bytes(self, hosts: Sequence[Hashable]) -> int:
        """The memory of the host that needs the most. The ranks on a host share the pages of torch itself."""
        needs: Counter[Hashable] = Counter()
        for host, rank in zip(hosts, self.by_world_rank(), strict=True):
            needs[host] += (rank.needed if rank.on_cpu else rank.total("host")) - CPU_SHARED
        return max(needs.values()) + CPU_SHARED

    @cached_property
    def sent(self) -> list[dict[str, int]]:
        """The bytes that a rank sends in a step, by axis."""
        zero, passes, shards = self.config.parallel.zero, self.num_micro_batches, self.num_shards
        width, footprints, sent = self.model.dtype.itemsize, self.footprints, []
        per_gradient = 4 if self._keeps_whole_gradients else self.policy.wire_dtype.itemsize * passes
        for share in self.shares:
            gradients = share.trained_numel * per_gradient
            once = sum(p.numel() for p in self.model.blocks[0].parameters) if share.first_stays else 0
            weights = width * (2 * passes * (share.numel - once) + once if zero == 3 else share.trained_numel)
            by_axis = {
                "shard": (gradients + weights) * (shards - 1) / shards
                + all_reduced(share.joined_bytes, shards),
                "replica": all_reduced(4 * share.trained_numel / shards, self.sizes.dp // shards),
                "tensor": passes * sum(footprints[n].sent for n in share.numbers)
                + share.repeated_bytes / shards
                + all_reduced(share.joined_bytes, self.sizes.tp),
                "pipeline": passes * sum(boundaries(share, footprints)) + share.tied_bytes / shards,
            }
            sent.append({axis: round(size) for axis, size in by_axis.items()})
        return sent

    @cached_property
    def bubble(self) -> float:
        costs, schedule = [share.cost for share in self.shares], self.config.parallel.schedule
        return bubble(costs, schedule, self.sizes.virtual_stages, self.num_micro_batches)


def _peak(moments: list[RankMemory]) -> RankMemory:
    peak = max(moments, key=lambda moment: moment.needed)
    if peak.on_cpu:
        return peak
    # In a GPU run, host memory peaks at a different moment from device memory.
    host = max(moments, key=lambda moment: moment.total("host"))
    usage = Usage({key: (host if key[0] == "host" else peak).usage[key] for key in peak.usage | host.usage})
    return RankMemory(usage, peak.moment, on_cpu=False)
