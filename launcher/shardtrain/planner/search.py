"""Finds the layouts that fit in the memory, fastest first."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from operator import attrgetter
from typing import Any

from shardtrain.config.layout_keys import (
    MICRO_BATCH,
    RECOMPUTE,
    Choices,
    arrange_chosen,
    layout_of,
    smaller_passes,
)
from shardtrain.config.other_models import check_layout_of, other_models
from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.errors import Refusal
from shardtrain.planner.forecast import Forecast, Forecaster
from shardtrain.planner.hardware import HEADROOM, Hardware

# With fewer for each context rank, the keys' gather costs more than the activations that it saves are worth.
_FEWEST_POSITIONS = 4096
_ALWAYS_SHOWN = ("parallel.dp", "parallel.tp", "parallel.pp", MICRO_BATCH)


class CannotRun(Refusal):
    """Whatever the memory."""


@dataclass(frozen=True, order=True)
class Candidate:
    seconds: float
    forecast: Forecast = field(compare=False)

    @property
    def choices(self) -> Choices:
        return layout_of(self.forecast.config, self.forecast.sizes)

    def changes(self, config: Config) -> Choices:
        """What a command that gives `config` needs added, to have this layout."""
        shown = {*_ALWAYS_SHOWN, *["parallel.zero"] * (self.forecast.sizes.data_ranks > 1)}
        before = config.with_values({RECOMPUTE: config.trainer.recompute is True})
        after = {**self.choices, "trainer.batch_size": self.forecast.config.trainer.batch_size}
        return {k: value for k, value in after.items() if k in shown or value != attrgetter(k)(before)}


@dataclass(frozen=True)
class Search:
    planner: Forecaster
    config: Config
    hardware: Hardware
    fixed: Collection[str]
    """The keys that keep their values."""

    def candidates(self, counts: Sequence[int]) -> list[Candidate]:
        """Every layout of so many ranks that training would accept, each with its largest passes."""
        found, faults, others = [], [], other_models(self.config).values()
        for ranks, choices in ((count, choices) for count in counts for choices in self._choices(count)):
            try:
                config = self.config.with_values({"trainer.device": self.hardware.device, **choices})
                sizes = arrange_chosen(config, self.hardware.device, ranks)
                for spec in others:
                    check_layout_of(spec, config)
                found.append(self.candidate(config, sizes))
            except Refusal as refusal:
                faults.append(str(refusal))
        if not found:
            fault = faults[0] if faults else f"parallel.dp × cp × tp × pp must be {counts[0]}."
            raise CannotRun(f"No layout of {counts[0]:,} ranks can run with these settings. {fault}")
        return found

    def candidate(self, config: Config, sizes: ParallelDims) -> Candidate:
        forecast = self.planner.forecast(config, sizes)
        return Candidate(self.hardware.step_seconds(forecast), forecast)

    def fitting(self, candidates: list[Candidate], limit: int = 1) -> list[Candidate]:
        """The fastest that fit with headroom, or if none does, those that fit without."""
        return self._fastest(candidates, limit, HEADROOM) or self._fastest(candidates, limit, 0.0)

    def leanest(self, candidates: Iterable[Candidate]) -> Candidate:
        """The layout that needs the least memory, among those that use every available way to save it."""

        def thrift(candidate: Candidate) -> tuple[int, ...]:
            parallel, trainer = candidate.forecast.config.parallel, candidate.forecast.config.trainer
            ranks = candidate.forecast.sizes.world_size
            return ranks, trainer.offload != "none", trainer.offload_params, -parallel.replicas

        most = max(map(thrift, candidates))
        ends = (end for one in candidates if thrift(one) == most for end in self._smallest(one))
        return min(ends, key=lambda one: (bool(one.forecast.model.unknown), one.forecast.needed))

    def _fastest(self, candidates: list[Candidate], limit: int, headroom: float) -> list[Candidate]:
        """Of those that share a mesh and a ZeRO stage, only one. A layout's passes shrink until it fits.

        Offload needs host memory that may not be there, so a list always has the fastest layout without it.
        """
        queue, best, seen = sorted(candidates), dict[tuple[int, ...], Candidate](), set()
        lacks_plain = limit > 1
        while queue and (len(best) < limit or lacks_plain):
            forecast = (candidate := heapq.heappop(queue)).forecast
            sizes, is_plain = forecast.sizes, not forecast.policy.offload
            zero = forecast.policy.stage if sizes.data_ranks > 1 else 0
            key = sizes.dp, sizes.cp, sizes.ep, sizes.tp, sizes.pp, zero
            is_new = len(best) < limit and key not in best
            if not (is_new or (lacks_plain and is_plain)):
                continue
            if self.hardware.holds(forecast, headroom):
                if len(best) == limit:
                    best.popitem()
                best[key if is_new else ()], lacks_plain = candidate, lacks_plain and not is_plain
            elif self.hardware.may_hold(forecast):
                for smaller in smaller_passes(forecast.config, sizes, self.fixed):
                    if (case := (id(forecast.config), smaller)) not in seen:
                        seen.add(case)
                        with suppress(Refusal):
                            heapq.heappush(queue, self.candidate(forecast.config, smaller))
        return sorted(best.values())

    def _smallest(self, candidate: Candidate) -> Iterator[Candidate]:
        """With the smallest micro-batch, and then with recomputation too."""
        config, sizes = candidate.forecast.config, candidate.forecast.sizes
        while smaller := smaller_passes(config, sizes, {RECOMPUTE, *self.fixed}):
            sizes = smaller[0]
        yield self.candidate(config, sizes)
        for recomputing in smaller_passes(config, sizes, self.fixed):
            with suppress(Refusal):
                yield self.candidate(config, recomputing)

    def _choices(self, ranks: int) -> Iterator[Choices]:
        per_host, on_gpu = self.hardware.ranks_per_host, self.hardware.device == "cuda"
        divisors = [number for number in range(1, ranks + 1) if ranks % number == 0]
        tps = self._options("parallel.tp", *(tp for tp in divisors if tp <= per_host))
        seq_len = self.config.data.sample_length
        cps = (cp for cp in divisors if cp == 1 or (seq_len or 0) >= cp * _FEWEST_POSITIONS)
        for cp, tp, pp in product(
            self._options("parallel.cp", *cps), tps, self._options("parallel.pp", *divisors)
        ):
            dp, left = divmod(ranks, cp * tp * pp)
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
                MICRO_BATCH: (AUTO,),
                RECOMPUTE: (AUTO,),
                "trainer.offload": ("none", "cpu" if on_gpu else "disk"),
                "trainer.offload_params": (False, True) if on_gpu else (False,),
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
        if dp == 1:
            return bool(zero == self.config.parallel.zero or (zero and choices["trainer.offload"] != "none"))
        return bool(zero or choices["parallel.replicas"] == 1 or "parallel.replicas" in self.fixed)

    def _options(self, key: str, *offered: Any) -> tuple[Any, ...]:
        return (attrgetter(key)(self.config),) if key in self.fixed else offered
