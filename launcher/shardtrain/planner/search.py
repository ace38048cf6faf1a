"""Finds the layouts of a number of ranks that fit in their memory, fastest first."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter
from typing import Any

from shardtrain.config.parallel_dims import ParallelDims, arrange
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.errors import Refusal
from shardtrain.planner.cost import MACHINES, step_seconds
from shardtrain.planner.forecast import Forecast, Forecaster

Choices = Mapping[str, Any]
"""Values by config key."""

# With fewer for each context rank, the keys' gather costs more than the activations that it saves are worth.
_FEWEST_POSITIONS = 4096
_ALWAYS_SHOWN = ("parallel.dp", "parallel.tp", "parallel.pp", "trainer.micro_batch_size")


@dataclass(frozen=True)
class Candidate:
    forecast: Forecast
    overrides: list[str]
    seconds: float


@dataclass(frozen=True)
class Search:
    planner: Forecaster
    config: Config
    device: str
    ranks: int
    fixed: Collection[str]
    """The keys that the user set, which keep their values."""

    def candidates(self) -> list[Candidate]:
        """Every layout that training would accept, fastest first. The batch grows only if none would."""
        batch_size = self.config.trainer.batch_size
        found: list[Candidate] = []
        faults = [f"parallel.dp × cp × tp × pp must be {self.ranks}."]
        for size in self._options(
            "trainer.batch_size", batch_size, -(-batch_size // self.ranks) * self.ranks
        ):
            for choices in self._choices():
                try:
                    found += self._with_micro_batches({**choices, "trainer.batch_size": size})
                except Refusal as refusal:
                    faults.append(str(refusal))
            if found:
                return sorted(found, key=lambda candidate: candidate.seconds)
        raise Refusal(f"No layout of {self.ranks:,} ranks can run with these settings. {faults[:2][-1]}")

    def _choices(self) -> Iterator[Choices]:
        per_host = MACHINES[self.device].ranks_per_host
        divisors = [number for number in range(1, self.ranks + 1) if self.ranks % number == 0]
        tps = self._options("parallel.tp", *(tp for tp in divisors if tp <= per_host))
        seq_len = self.config.data.sample_length
        cps = (cp for cp in divisors if cp == 1 or (seq_len or 0) >= cp * _FEWEST_POSITIONS)
        for cp, tp, pp in product(
            self._options("parallel.cp", *cps), tps, self._options("parallel.pp", *divisors)
        ):
            dp, left = divmod(self.ranks, cp * tp * pp)
            if left or not dp or not {dp, AUTO} & set(self._options("parallel.dp", dp)):
                continue
            splits = tp > 1 and seq_len is not None and seq_len % tp == 0
            schedules = ("1f1b", "interleaved", "zero_bubble") if pp > 1 else (self.config.parallel.schedule,)
            # Hybrid sharding keeps each set of shards within a host.
            stage = dp * cp * tp
            hosts = stage // per_host if stage % per_host == 0 and per_host % tp == 0 else 1
            options = {
                "parallel.cp": (cp,),
                "parallel.ep": self._expert_ranks(dp * cp, per_host // tp),
                "parallel.zero": (0, 1, 2, 3),
                "parallel.replicas": (1, hosts) if 1 < hosts < dp * cp else (1,),
                "parallel.sequence": (splits,),
                "parallel.schedule": schedules,
                "parallel.virtual_stages": (AUTO if pp > 1 else self.config.parallel.virtual_stages,),
                "trainer.recompute": (False, True),
                "trainer.offload": ("none", "cpu" if self.device == "cuda" else "disk"),
                "trainer.offload_params": (False, True) if self.device == "cuda" else (False,),
            }
            for values in product(*(self._options(key, *offered) for key, offered in options.items())):
                choices = dict(zip(options, values, strict=True))
                if self._is_distinct(choices, dp * cp):
                    yield {"parallel.dp": dp, "parallel.tp": tp, "parallel.pp": pp, **choices}

    def _expert_ranks(self, data_ranks: int, within_host: int) -> tuple[int, ...]:
        """None, the most that fit in a host, and the most there can be."""
        possible = [1]
        for ep in (ep for ep in range(2, data_ranks + 1) if data_ranks % ep == 0):
            with suppress(Refusal):
                self.config.model.check_experts(ep)
                possible.append(ep)
        return tuple(
            dict.fromkeys([1, max(ep for ep in possible if ep <= max(within_host, 1)), possible[-1]])
        )

    def _is_distinct(self, choices: Choices, dp: int) -> bool:
        """False for a layout that differs from another only in a setting that has no effect."""
        zero = choices["parallel.zero"]
        if dp == 1 and choices["trainer.offload"] == "none":
            return bool(zero == self.config.parallel.zero)
        return bool(zero or choices["parallel.replicas"] == 1 or "parallel.replicas" in self.fixed)

    def _with_micro_batches(self, choices: Choices) -> Iterator[Candidate]:
        """The layout with the micro-batch size that `auto` gives, and with smaller ones."""
        key = "trainer.micro_batch_size"
        (first,) = self._options(key, AUTO)
        largest = self.planner.forecast(*self._arranged({**choices, key: first})).sizes.micro_batch_size
        for size in dict.fromkeys((largest, -(-largest // 2), 1) if first == AUTO else (largest,)):
            with suppress(Refusal):
                sized = {**choices, key: size}
                forecast = self.planner.forecast(*self._arranged(sized))
                shown = {
                    k: v for k, v in sized.items() if k in _ALWAYS_SHOWN or v != attrgetter(k)(self.config)
                }
                overrides = [f"{k}={str(v).lower()}" for k, v in shown.items()]
                yield Candidate(forecast, overrides, step_seconds(forecast))

    def _arranged(self, choices: Choices) -> tuple[Config, ParallelDims]:
        sections: dict[str, dict[str, Any]] = {"parallel": {}, "trainer": {"device": self.device}}
        for key, value in choices.items():
            section, _, name = key.partition(".")
            sections[section][name] = value
        config = replace(
            self.config,
            parallel=replace(self.config.parallel, **sections["parallel"]),
            trainer=replace(self.config.trainer, **sections["trainer"]),
        )
        return config, arrange(config, self.ranks * (self.device == "cuda"), self.ranks)

    def _options(self, key: str, *offered: Any) -> tuple[Any, ...]:
        return (attrgetter(key)(self.config),) if key in self.fixed else offered


def fitting(candidates: list[Candidate], memory: int, limit: int) -> list[Candidate]:
    """The first `limit` that fit, with only the fastest of those that share a mesh and a ZeRO stage.

    A forecast that lacks the activations cannot show that a layout fits.
    Offload needs host memory that may not be there, so the fastest layout without it is always among them.
    """

    def fits(candidate: Candidate) -> bool:
        forecast = candidate.forecast
        return all(rank.needed <= memory for rank in forecast.each_memory()) and not forecast.model.unknown

    best: dict[tuple[int, ...], Candidate] = {}
    for candidate in candidates:
        forecast = candidate.forecast
        sizes = forecast.sizes
        key = sizes.cp, sizes.ep, sizes.tp, sizes.pp, forecast.config.parallel.zero * (sizes.data_ranks > 1)
        if len(best) < limit and key not in best and fits(candidate):
            best[key] = candidate
    shown = list(best.values())
    plain = (one for one in candidates if not one.forecast.policy.offload and fits(one))
    if shown and (fastest := next(plain, None)) and not any(one is fastest for one in shown):
        shown = sorted([*shown[: limit - 1], fastest], key=attrgetter("seconds"))
    return shown


def leanest(candidates: list[Candidate]) -> Candidate:
    """The layout that needs the least memory, among those that use every available way to save it."""

    def thrift(candidate: Candidate) -> tuple[int, ...]:
        parallel, trainer = candidate.forecast.config.parallel, candidate.forecast.config.trainer
        return trainer.offload != "none", trainer.offload_params, trainer.recompute, -parallel.replicas

    most = max(map(thrift, candidates))
    thrifty = [candidate for candidate in candidates if thrift(candidate) == most]
    return min(thrifty, key=lambda candidate: max(rank.needed for rank in candidate.forecast.memory))
