"""A rough time for a step. It is good for putting layouts in order, not for promising a speed."""

from dataclasses import dataclass

import torch

from shardtrain.launch.host import threads_per_rank
from shardtrain.planner.forecast import Forecast
from shardtrain.planner.meta_model import INNER_AXES


@dataclass(frozen=True)
class Machine:
    """Round figures for one GPU or one CPU thread: FLOP/s, bytes a second and seconds."""

    flops_16_bit: float
    flops_fp32: float
    ranks_per_host: int
    within_host: float
    between_hosts: float
    latency: float
    """The latency of a collective, for each doubling of its ranks."""
    launch: float
    """The least time for a block's forward and backward passes, however small the micro-batch."""
    offload: float
    """The rate at which gradient bytes are copied to the host and used in its update."""

    def describe(self) -> str:
        return (
            f"{self.flops_16_bit / 1e12:g} TFLOP/s a rank ({self.flops_fp32 / 1e12:g} in fp32), "
            f"{self.within_host / 1e9:g} GB/s within a host of {self.ranks_per_host} ranks and "
            f"{self.between_hosts / 1e9:g} GB/s between hosts"
        )


MACHINES = {
    "cuda": Machine(400e12, 40e12, 8, 200e9, 25e9, 10e-6, 500e-6, 4e9),
    "cpu": Machine(50e9, 50e9, 64, 1e9, 1e9, 200e-6, 1e-3, 4e9),
}
# The share of a pass that can overlap the data axis's traffic. A CPU has none, since it does the copying
# itself.
_OVERLAP = {"cuda": 0.5, "cpu": 0.0}
_DISK_SLOWDOWN = 10
# Part of a step does not use a CPU rank's further threads, so twice as many give about 1.6 times the speed.
_THREAD_SCALING = 0.7


def step_seconds(forecast: Forecast) -> float:
    config, sizes, passes = forecast.config, forecast.sizes, forecast.num_micro_batches
    machine, shards, zero = MACHINES[sizes.device], forecast.num_shards, config.parallel.zero
    flops = machine.flops_fp32 if forecast.model.dtype == torch.float32 else machine.flops_16_bit
    if sizes.device == "cpu":
        flops *= threads_per_rank(sizes.world_size) ** _THREAD_SCALING
    tokens = sizes.micro_batch_size * (config.data.sample_length or 1) / sizes.cp
    # Backward costs as much as two forward passes, or as one where LoRA freezes the weights.
    forwards = (2 if config.lora.rank else 3) + config.trainer.recompute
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
        a: machine.within_host if n <= machine.ranks_per_host else machine.between_hosts
        for a, n in spans.items()
    }

    busy, exposed = [], []
    for share, sent in zip(forecast.shares, forecast.sent, strict=True):
        wire = {axis: size / rates[axis] for axis, size in sent.items()}
        compute = (
            passes
            * forwards
            * (2 * tokens * share.cost / sizes.tp / flops + len(share.numbers) * machine.launch / 3)
        )
        collectives = sum(
            forecast.footprints[number].collectives[axis] * (size - 1).bit_length()
            for number in share.numbers
            for axis, size in zip(INNER_AXES, (sizes.tp, sizes.cp, sizes.ep), strict=True)
        )
        collectives += len(share.numbers) * (shards - 1).bit_length() * (0, 0, 1, 3)[zero]
        inside = sum(wire[axis] for axis in (*INNER_AXES, "pipeline"))
        busy.append(compute + inside + passes * collectives * machine.latency)
        hidden = _OVERLAP[sizes.device] * compute * (1 if zero >= 2 else (sizes.pp == 1) / passes)
        data = wire["shard"] + wire["replica"]
        # Even overlapped traffic takes some of the device's time.
        owned = sum(totals.trained_numel / parts for totals, _, parts in forecast.groups(share))
        exposed.append(max(data - hidden, data / 10) + _offload_seconds(forecast, owned, machine))
    return sum(busy) / len(busy) / (1 - forecast.bubble) + max(exposed)


def _offload_seconds(forecast: Forecast, owned: float, machine: Machine) -> float:
    trainer, passes = forecast.config.trainer, forecast.num_micro_batches
    trips: float = {"none": 0, "cpu": 1, "disk": _DISK_SLOWDOWN}[trainer.offload]
    if trips and forecast.config.parallel.zero >= 2:
        trips += (passes - 1) / 2 + passes * trainer.offload_params
    return trips * 4 * owned / machine.offload
