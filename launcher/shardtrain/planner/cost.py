"""A rough time for a step. It is good for putting layouts in order, not for promising a speed."""

from dataclasses import dataclass
from functools import cache

import torch

from shardtrain.launch.host import num_cores, threads_per_rank
from shardtrain.planner.forecast import Forecast
from shardtrain.planner.meta_model import INNER_AXES


@dataclass(frozen=True)
class Machine:
    """Round figures for one GPU or one CPU thread: FLOP/s, bytes a second and seconds."""

    name: str
    flops_16_bit: float
    flops_fp32: float
    within_host: float
    between_hosts: float
    latency: float
    """The latency of a collective, for each doubling of its ranks."""
    launch: float
    """The least time for a block's forward and backward passes, however small the micro-batch."""
    update: float
    """The weights that the optimizer updates in a second."""

    def describe(self) -> str:
        return (
            f"{self.name}: {self.flops_16_bit / 1e12:g} TFLOP/s each ({self.flops_fp32 / 1e12:g} in fp32), "
            f"{self.within_host / 1e9:g} GB/s within a host and "
            f"{self.between_hosts / 1e9:g} GB/s between hosts"
        )


MACHINES = {
    "nvlink": Machine(
        "GPUs with parallel.interconnect=nvlink", 400e12, 40e12, 200e9, 25e9, 10e-6, 500e-6, 75e9
    ),
    "pcie": Machine("GPUs with parallel.interconnect=pcie", 120e12, 25e12, 10e9, 10e9, 20e-6, 500e-6, 25e9),
    "cpu": Machine("CPU threads", 110e9, 110e9, 1e9, 1e9, 1e-3, 1e-3, 1e9),
}
# The share of a pass that can overlap the data axis's traffic. A CPU has none, since it does the copying
# itself.
_OVERLAP = {"cuda": 0.5, "cpu": 0.0}
# The rate at which gradient bytes are copied to the host and used in its update.
_OFFLOAD_RATE = 4e9
_DISK_SLOWDOWN = 10
# This share of a step does not use a CPU rank's further threads.
_SERIAL = 0.05
# A product reads all of its weight, however few its rows. That takes as long as this many more rows would.
_ROWS_PER_READ = 30


def step_seconds(forecast: Forecast, machine: Machine, ranks_per_host: int) -> float:
    config, sizes, passes = forecast.config, forecast.sizes, forecast.num_micro_batches
    shards, zero, speed = forecast.num_shards, config.parallel.zero, 1.0
    if sizes.device == "cpu":
        speed = _cpu_speed(min(sizes.world_size, ranks_per_host))
    flops = speed * (machine.flops_fp32 if forecast.model.dtype == torch.float32 else machine.flops_16_bit)
    tokens = sizes.micro_batch_size * (config.data.sample_length or 1) / sizes.cp + _ROWS_PER_READ
    # Backward costs as much as two forward passes, or as one where LoRA freezes the weights.
    forwards = (2 if config.lora.rank else 3) + sizes.recompute
    # An axis stays within a host if it does so together with the axes inside it.
    spans = {
        "tensor": sizes.tp,
        "shard": sizes.tp * shards,
        "context": sizes.tp * sizes.cp,
        "expert": sizes.tp * sizes.ep,
        "replica": sizes.tp * sizes.data_ranks,
        "pipeline": sizes.world_size,
    }
    rates = {
        a: machine.within_host if n <= ranks_per_host else machine.between_hosts for a, n in spans.items()
    }

    busy, exposed = [], []
    for share, sent in zip(forecast.shares, forecast.sent, strict=True):
        wire = {axis: size / rates[axis] for axis, size in sent.items()}
        forward = 2 * tokens * share.cost / sizes.tp / flops + len(share.numbers) * machine.launch / 3
        compute = passes * forwards * forward
        collectives = sum(
            forecast.exchanges[number].collectives[axis] * (size - 1).bit_length()
            for number in share.numbers
            for axis, size in zip(INNER_AXES, (sizes.tp, sizes.cp, sizes.ep), strict=True)
        )
        collectives += len(share.numbers) * (shards - 1).bit_length() * (0, 0, 1, 3)[zero]
        inside = sum(wire[axis] for axis in (*INNER_AXES, "pipeline"))
        busy.append(compute + inside + passes * collectives * machine.latency)
        hidden = _OVERLAP[sizes.device] * compute * (1 if zero >= 2 else (sizes.pp == 1) / passes)
        data = wire["shard"] + wire["replica"]
        owned = sum(totals.trained_numel / parts for totals, _, parts in forecast.groups(share))
        update = owned / machine.update / speed + _offload_seconds(forecast, owned)
        # Even overlapped traffic takes some of the device's time.
        exposed.append(max(data - hidden, data / 10) + update)
    return sum(busy) / len(busy) / (1 - forecast.bubble) + max(exposed)


@cache
def _cpu_speed(num_ranks: int) -> float:
    """Of each rank, in threads. With more ranks than cores, they take turns."""
    return min(num_cores() / num_ranks, 1) / (_SERIAL + (1 - _SERIAL) / threads_per_rank(num_ranks))


def _offload_seconds(forecast: Forecast, owned: float) -> float:
    trainer, passes = forecast.config.trainer, forecast.num_micro_batches
    trips: float = {"none": 0, "cpu": 1, "disk": _DISK_SLOWDOWN}[trainer.offload]
    if trips and forecast.config.parallel.zero >= 2:
        trips += (passes - 1) / 2 + passes * trainer.offload_params
    return trips * 4 * owned / _OFFLOAD_RATE
