"""Forecasts as lines for the terminal, and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from shardtrain.config.overrides import as_overrides
from shardtrain.config.parallel_dims import describe
from shardtrain.config.schema import Config
from shardtrain.planner.forecast import KINDS, MEMORY_TIERS, Forecast, RankMemory
from shardtrain.planner.hardware import Hardware
from shardtrain.planner.search import Candidate
from shardtrain.report import text

UNMEASURED = "GPU figures are unmeasured: the planner has been checked against real runs only on CPUs."


def _notes(forecast: Forecast) -> list[str]:
    """Notes on what the figures leave out. Call it after reading the figures, which traces the model."""
    unknown = forecast.model.unknown
    found = {
        UNMEASURED: forecast.sizes.device == "cuda",
        f"Activations are left out, so these are lower bounds: {unknown}.": unknown,
        "Activations are those of the uncompiled model.": forecast.config.trainer.compile,
    }
    return [note for note, applies in found.items() if applies]


def assumptions(forecast: Forecast) -> str:
    config = forecast.config
    length = f" of {config.data.sample_length:,} tokens" if config.data.sample_length else ""
    return f"A step is {config.trainer.batch_size:,} samples{length}, in {config.trainer.precision}."


def as_json(forecast: Forecast, hardware: Hardware) -> dict[str, Any]:
    sizes, stages = forecast.sizes, []
    for number, (memory, sent) in enumerate(zip(forecast.memory, forecast.sent, strict=True)):
        stage = {
            "first_rank": number * sizes.data_ranks * sizes.tp,
            "peak_at": memory.moment,
            "bytes_sent": sent,
        }
        stages.append(stage | {place: {k: memory.usage[place, k] for k in KINDS} for place in MEMORY_TIERS})
    ranks_on_host, host_bytes = hardware.on_a_host(forecast)
    return {
        "layout": describe(forecast.config, sizes),
        "device": sizes.device,
        "checked_against_runs": sizes.device == "cpu",
        "batch_size": forecast.config.trainer.batch_size,
        "seq_len": forecast.config.data.sample_length,
        "precision": forecast.config.trainer.precision,
        "estimated_step_seconds": hardware.step_seconds(forecast),
        "parameters": forecast.model.num_parameters,
        "world_size": sizes.world_size,
        "peak_memory_bytes": [memory.reported for memory in forecast.by_world_rank()],
        "needed_bytes": forecast.needed,
        "ranks_per_host": ranks_on_host,
        "host_bytes": host_bytes,
        "bytes_sent_per_step": sum(forecast.most_sent.values()),
        "pipeline_bubble": forecast.bubble,
        "activations_known": forecast.model.unknown is None,
        "stages": stages,
        "notes": _notes(forecast),
    }


def forecast_lines(forecast: Forecast, hardware: Hardware) -> Iterator[str]:
    sizes, per_stage = forecast.sizes, forecast.sizes.data_ranks * forecast.sizes.tp
    yield (
        f"{text.count(forecast.model.num_parameters)} parameters in {forecast.config.trainer.precision} on "
        f"{sizes.device}: {describe(forecast.config, sizes)}"
    )
    yield ""
    rows = [["ranks", "memory", *KINDS, "peak", ""]]
    for number, memory in enumerate(forecast.memory):
        ranks = f"{number * per_stage}"
        if per_stage > 1:
            ranks += f"-{(number + 1) * per_stage - 1}"
        for place, by_kind in _places(memory):
            moment = f"in {memory.moment}" if ranks else ""
            rows.append([ranks, place, *map(_size, by_kind), _size(sum(by_kind)), moment])
            ranks = ""
    yield from text.table(rows, right=range(2, len(KINDS) + 3))
    yield ""
    yield f"{assumptions(forecast)} It should take about {_duration(hardware.step_seconds(forecast))}."
    ranks_on_host, host_bytes = hardware.on_a_host(forecast)
    if ranks_on_host > 1:
        yield f"A host with {ranks_on_host} ranks needs {text.size(host_bytes)} of its own memory."
    sent = forecast.most_sent
    if parts := ", ".join(f"{text.size(size)} {axis}" for axis, size in sent.items() if size):
        yield f"The busiest rank sends {text.size(sum(sent.values()))} a step. By axis: {parts}."
    if sizes.pp > 1:
        yield f"Pipeline bubble: {forecast.bubble:.0%} of the step."


def search_lines(candidates: Sequence[Candidate], config: Config, hardware: Hardware) -> Iterator[str]:
    rows = [["step", "peak", "a host", "disk", "sent", "bubble", "overrides"]]
    for candidate in candidates:
        forecast = candidate.forecast
        rows.append(
            [
                _duration(candidate.seconds),
                _size(forecast.needed),
                _size(hardware.on_a_host(forecast)[1]),
                _size(max(memory.total("disk") for memory in forecast.memory)),
                _size(sum(forecast.most_sent.values())),
                f"{forecast.bubble:.0%}",
                " ".join(as_overrides(candidate.changes(config))),
            ]
        )
    yield from text.table(rows, right=range(6))


def _places(memory: RankMemory) -> Iterator[tuple[str, list[int]]]:
    merged = {"RAM": ("device", "host")} if memory.on_cpu else {"GPU": ("device",), "host": ("host",)}
    for name, places in (merged | {"disk": ("disk",)}).items():
        by_kind = [sum(memory.usage[place, kind] for place in places) for kind in KINDS]
        if any(by_kind):
            yield name, by_kind


def _duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _size(num_bytes: int) -> str:
    return text.size(num_bytes) if num_bytes else "-"
