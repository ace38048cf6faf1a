"""The machines that a layout must fit, whether they are here or only described."""

import math
import re
import socket
from collections import Counter
from dataclasses import dataclass

import torch

from shardtrain.config.schema import AUTO, Config
from shardtrain.core.axis import Axis
from shardtrain.planner.capacity import host_memory
from shardtrain.planner.cost import MACHINES, Machine, step_seconds
from shardtrain.planner.forecast import Forecast

HEADROOM = 0.1
"""The share of the memory that a choice leaves free if it can, for other programs and a forecast's error."""

_NVLINK_NAMES = "SXM|HBM3|NVL|H200|H800|B[23]00"
# Of the GPUs that are only described, those with less memory than this are taken for cards in PCIe slots.
_NVLINK_BYTES = 37 * 2**30
_RANKS_PER_HOST = {"cuda": 8, "cpu": 64}


@dataclass(frozen=True)
class Hardware:
    device: str
    machine: Machine
    ranks_per_host: int
    rank_bytes: float = math.inf
    """What each rank may use of its GPU, or on a CPU of its host."""
    host_bytes: float = math.inf
    """What the ranks of a host may use together."""

    @classmethod
    def described(cls, config: Config, device: str, ranks_per_host: int | None = None) -> "Hardware":
        """Ranks that need not be here, each with `parallel.memory`."""
        limit = config.parallel.memory_bytes or math.inf
        machine = _machine(config, device, has_nvlink=limit >= _NVLINK_BYTES)
        return cls(device, machine, ranks_per_host or _RANKS_PER_HOST[device], limit)

    @classmethod
    def here(cls, config: Config, device: str, ranks_per_host: int | None = None) -> "Hardware":
        """This host and its GPUs, within `parallel.memory`. Any other hosts are taken to be like it."""
        parallel, total = config.parallel, float(host_memory())
        limit, has_nvlink = parallel.memory_bytes or math.inf, False
        if device == "cuda":
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
            limit, has_nvlink = min(limit, gpu.total_memory), bool(re.search(_NVLINK_NAMES, gpu.name))
        elif parallel.auto and not (parallel.ranks or ranks_per_host):
            # The user has named no number of ranks to multiply it by, so it is the limit of the whole job.
            total = min(total, limit)
        machine = _machine(config, device, has_nvlink=has_nvlink)
        rank_bytes = min(limit, total) if device == "cpu" else limit
        return cls(device, machine, ranks_per_host or _RANKS_PER_HOST[device], rank_bytes, total)

    def on_a_host(self, forecast: Forecast) -> tuple[int, int]:
        """The ranks on a host, and the bytes of the fullest host."""
        count = min(self.ranks_per_host, forecast.sizes.world_size)
        return count, forecast.host_bytes(count)

    def step_seconds(self, forecast: Forecast) -> float:
        return step_seconds(forecast, self.machine, self.ranks_per_host)

    def holds(self, forecast: Forecast, headroom: float = 0.0) -> bool:
        """A forecast that lacks the activations cannot show that."""
        share = 1 - headroom
        return (
            all(rank.needed <= share * self.rank_bytes for rank in forecast.each_memory())
            and (self.host_bytes == math.inf or self.on_a_host(forecast)[1] <= share * self.host_bytes)
            and not forecast.model.unknown
        )

    def may_hold(self, forecast: Forecast) -> bool:
        """False if the weights, gradients and optimizer's state alone are too large, so that no pass fits."""
        return next(forecast.each_memory()).lasting <= self.rank_bytes


def most_ranks_on_a_host(world: Axis) -> int:
    """Every rank must call it."""
    return max(Counter(world.all_gather_objects(socket.gethostname())).values())


def _machine(config: Config, device: str, *, has_nvlink: bool) -> Machine:
    if device == "cpu":
        return MACHINES["cpu"]
    links = config.parallel.interconnect
    return MACHINES[links if links != AUTO else "nvlink" if has_nvlink else "pcie"]
