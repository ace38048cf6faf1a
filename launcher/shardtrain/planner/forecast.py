"""A layout's memory, traffic and idle time."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema import Config
from shardtrain.core.mesh import expert_shards
from shardtrain.data.sample.batching import Batching
from shardtrain.parallel.apply import parallelize
from shardtrain.parallel.passes import Options
from shardtrain.parallel.zero.policy import Policy
from shardtrain.planner.buckets import Sizer, Usage
from shardtrain.planner.generation import cache_usage
from shardtrain.planner.meta_model import INNER_AXES, Footprint, MetaModel, Pass, no_values
from shardtrain.planner.other_models import lasting_models, passing_reference
from shardtrain.planner.peak_memory import Step, boundaries
from shardtrain.planner.runtime import CPU_SHARED, runtime_usage
from shardtrain.planner.stages import Share, Totals, bubble, deal
from shardtrain.planner.stand_ins import META, LoneMesh, all_reduced, meta_copy
from shardtrain.tasks.objective import Objective

MEMORY_TIERS = ("device", "host", "disk")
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
    def lasting(self) -> int:
        """The part of that which does not depend on the passes."""
        return sum(self.usage[place, kind] for place in MEMORY_TIERS[: 1 + self.on_cpu] for kind in KINDS[:3])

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
        self.plain, self.objective, self._may_run = plain, objective, may_run
        self._whole_bytes = sum(parameter.nbytes for parameter in plain.parameters()) * built_whole
        self._splits: dict[Hashable, _Split] = {}

    def forecast(self, config: Config, sizes: ParallelDims) -> "Forecast":
        key = sizes.tp, sizes.cp, sizes.ep, sizes.pp > 1, config.parallel.sequence, sizes.recompute
        if key not in self._splits:
            model = MetaModel(self.plain, self.objective, config, sizes, may_run=self._may_run)
            self._splits[key] = _Split(model, Sizer(model, config))
        split, stages = self._splits[key], (sizes.pp, sizes.virtual_stages)
        most_stages = 1 if split.model.runs_whole else len(split.model.blocks)
        if sizes.pp > 1 and sizes.pp * sizes.virtual_stages > most_stages:
            # This split is impossible. Trying it raises the same refusal that training would.
            double, mesh = meta_copy(self.plain, torch.float32), LoneMesh.of(pp=sizes.pp)
            plan = config.model.plan(double, 1, sizes.pp)
            parallelize(double, plan, no_values, mesh, META, Options(virtual_stages=sizes.virtual_stages))
        if stages not in split.shares:
            split.shares[stages] = deal(split.model, *stages)
        return Forecast(config, sizes, split.model, split.sizer, split.shares[stages], self._whole_bytes)


@dataclass
class Forecast:
    """The forecast for one layout. Its lists are indexed by pipeline rank, and are computed lazily."""

    config: Config
    sizes: ParallelDims
    model: MetaModel
    sizer: Sizer
    shares: list[Share]
    built_bytes: int
    _memory: dict[int, RankMemory] = field(default_factory=dict)

    @property
    def num_micro_batches(self) -> int:
        batching = Batching(num_stages=self.sizes.pp, in_rounds=self.config.parallel.schedule != "1f1b")
        return batching.num_passes(
            -(-self.config.trainer.batch_size // self.sizes.micro_batch_size), self.sizes.dp
        )

    @property
    def num_shards(self) -> int:
        return self.sizes.data_ranks // self.config.parallel.replicas if self.config.parallel.zero else 1

    @property
    def _keeps_whole_gradients(self) -> bool:
        return self.policy.keeps_whole_gradients(self.sizes.data_ranks, self.num_shards)

    @cached_property
    def footprints(self) -> list[Footprint]:
        # Only a CPU needs a temporary to write a 16-bit product into an fp32 bucket.
        widens = self.model.dtype != torch.float32 and self._keeps_whole_gradients and not self.policy.on_gpu
        defers = self.sizes.pp > 1 and self.config.parallel.schedule == "zero_bubble"
        return self.model.footprints(Pass(self.sizes.micro_batch_size, widens and not defers, defers))

    @property
    def exchanges(self) -> list[Footprint]:
        """The footprints, for their traffic. Blocks that send nothing need not be traced for that."""
        sends = self.sizes.world_size > self.sizes.dp or self.sizes.ep > 1
        return self.footprints if sends else [Footprint()] * len(self.model.blocks)

    @property
    def memory(self) -> list[RankMemory]:
        return list(self.each_memory())

    @property
    def needed(self) -> int:
        """By the rank that needs the most."""
        return max(memory.needed for memory in self.memory)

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
            bitwise=trainer.bitwise,
        )

    def each_memory(self) -> Iterator[RankMemory]:
        for rank in range(self.sizes.pp):
            if rank not in self._memory:
                self._memory[rank] = self._memory_of(rank)
            yield self._memory[rank]

    def _memory_of(self, rank: int) -> RankMemory:
        config, sizes, share, on_cpu = self.config, self.sizes, self.shares[rank], self.sizes.device == "cpu"
        packing, footprints = share.packing(self.policy), self.footprints
        buckets = self.sizer.sizes(packing.buckets, sizes.data_ranks, self.num_shards, self.policy)
        pooled = footprints[-1].by_size.get("large", Footprint()).peak if on_cpu else 0
        step = Step(
            config,
            sizes,
            self.model,
            rank,
            share,
            packing,
            buckets,
            footprints,
            self.num_micro_batches,
            pooled,
        )
        lasting = step.lasting() + lasting_models(config, sizes, self.model.dtype, self.num_shards)
        moments = [(name, lasting + usage) for name, usage in step.moments()]
        if config.generates:
            moments.append(("generation", lasting + cache_usage(config, sizes, self.model.dtype)))
        if reference := passing_reference(config, sizes, self.model.dtype, self.num_shards):
            # With no backward pass to come, it needs the activations of only one block at a time.
            reference["device", "activations"] = max(footprint.peak for footprint in footprints)
            moments.append(("the reference's pass", lasting + reference))
        heap_bytes, in_use = step.heap_bytes() if on_cpu else (0, 0)
        for _, usage in moments:
            idle_bytes = max(heap_bytes - min(in_use, usage["device", "activations"]), 0) + step.holes()
            usage.update(runtime_usage(config, sizes, usage, heap_bytes, idle_bytes))
        start = Usage({("host", "weights"): self.built_bytes}) if self.built_bytes else step.loading()
        start.update({key: size for key, size in lasting.items() if key[0] == "disk"})
        moments.append(("start-up", start + runtime_usage(config, sizes, start)))
        return _peak([RankMemory(usage, name, on_cpu) for name, usage in moments])

    def by_world_rank(self) -> list[RankMemory]:
        return [memory for memory in self.memory for _ in range(self.sizes.data_ranks * self.sizes.tp)]

    def host_bytes(self, ranks_per_host: int) -> int:
        """The memory of the host that needs the most. The ranks on a host share the pages of torch itself."""
        needs: Counter[int] = Counter()
        for rank, memory in enumerate(self.by_world_rank()):
            own = memory.needed if memory.on_cpu else memory.total("host")
            needs[rank // ranks_per_host] += own - CPU_SHARED
        return max(needs.values()) + CPU_SHARED

    @cached_property
    def sent(self) -> list[dict[str, int]]:
        """The bytes that a rank sends in a step, by axis."""
        passes, footprints, sent = self.num_micro_batches, self.exchanges, []
        for share in self.shares:
            by_axis: Counter[str] = Counter()
            for totals, ranks, shards in self.groups(share):
                stays = share.first_stays and totals is share.dense
                once = sum(p.nbytes for p in self.model.blocks[0].parameters) if stays else 0
                by_axis.update(self._sent_for(totals, ranks, shards, once))
            for axis in INNER_AXES:
                by_axis[axis] += passes * sum(footprints[number].sent[axis] for number in share.numbers)
            by_axis["tensor"] += round(share.repeated_bytes / self.num_shards)
            tied = round(share.tied_bytes / self.num_shards)
            by_axis["pipeline"] = passes * sum(boundaries(share, footprints)) + tied
            sent.append(dict(by_axis))
        return sent

    @property
    def most_sent(self) -> dict[str, int]:
        """By the busiest rank."""
        return max(self.sent, key=lambda by_axis: sum(by_axis.values()))

    def groups(self, share: Share) -> Iterator[tuple[Totals, int, int]]:
        """The dense weights and the experts, each with the number of their holders and of their shards."""
        sizes = self.sizes
        yield share.dense, sizes.data_ranks, self.num_shards
        yield share.experts, sizes.data_ranks // sizes.ep, expert_shards(self.num_shards, sizes.ep)

    def _sent_for(self, totals: Totals, ranks: int, shards: int, gathered_once: int) -> dict[str, int]:
        passes, is_whole = self.num_micro_batches, self.policy.keeps_whole_gradients(ranks, shards)
        gradients = totals.trained_numel * (4 if is_whole else self.policy.wire_dtype.itemsize * passes)
        gathered = totals.trained_numel * self.model.dtype.itemsize
        if self.policy.stage == 3:
            gathered = 2 * passes * (totals.nbytes - gathered_once) + gathered_once
        to_shards = (gradients + gathered) * (shards - 1) / shards
        if self.policy.bitwise and ranks > 2:
            # The ranks add up equal ranges, and then pass them to their owners.
            to_shards += 4 * totals.trained_numel / ranks * (ranks - 1) / ranks
        # Each part of one of Muon's matrices goes to its owner and back. A GPU sends it in bf16.
        joined = (
            totals.joined_bytes
            / (shards * self.sizes.tp)
            / (2 if self.policy.on_gpu and not self.policy.offload else 1)
        )
        return {
            "shard": round(to_shards + all_reduced(joined, shards)),
            "replica": round(all_reduced(4 * totals.trained_numel / shards, ranks // shards)),
            "tensor": round(all_reduced(joined, self.sizes.tp)),
        }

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
