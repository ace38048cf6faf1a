"""Forecasts as lines for the terminal, and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from shardtrain.config.arrangement import describe
from shardtrain.planner.forecast import KINDS, PLACES, Forecast, RankMemory
from shardtrain.planner.search import Candidate
from shardtrain.report import text

UNMEASURED = "GPU figures are unmeasured: the planner has been checked against real runs only on CPUs."


def notes(forecast: Forecast) -> list[str]:
    """What the figures leave out. Ask after reading them, when the model has been tried."""
    unknown = forecast.sketch.unknown
    found = {
        UNMEASURED: forecast.sizes.device == "cuda",
        f"Activations are left out, so these are lower bounds: {unknown}.": unknown,
        "Activations are those of the uncompiled model.": forecast.config.trainer.compile,
    }
    return [note for note, applies in found.items() if applies]


def as_json(forecast: Forecast) -> dict[str, Any]:
    sizes, stages = forecast.sizes, []
    for number, (memory, sent) in enumerate(zip(forecast.memory, forecast.sent, strict=True)):
        stage = {"first_rank": number * sizes.dp * sizes.tp, "peak_at": memory.moment, "bytes_sent": sent}
        stages.append(stage | {place: {k: memory.usage[place, k] for k in KINDS} for place in PLACES})
    return {
        "layout": describe(forecast.config, sizes),
        "device": sizes.device,
        "measured": sizes.device == "cpu",
        "parameters": forecast.sketch.num_parameters,
        "world_size": sizes.world_size,
        "peak_memory_bytes": [memory.reported for memory in forecast.by_world_rank()],
        "needed_bytes": max(memory.needed for memory in forecast.memory),
        "bytes_sent_per_step": max(sum(sent.values()) for sent in forecast.sent),
        "pipeline_bubble": forecast.bubble,
        "activations_known": forecast.sketch.unknown is None,
        "stages": stages,
        "notes": notes(forecast),
    }


def forecast_lines(forecast: Forecast) -> Iterator[str]:
    sizes, per_stage = forecast.sizes, forecast.sizes.dp * forecast.sizes.tp
    yield (
        f"{text.count(forecast.sketch.num_parameters)} parameters in {forecast.config.trainer.precision} on "
        f"{sizes.device}: {describe(forecast.config, sizes)}"
    )
    yield ""
    rows = [["ranks", "memory", *KINDS, "peak", ""]]
    for number, memory in enumerate(forecast.memory):
        ranks = f"{number * per_stage}" + f"-{(number + 1) * per_stage - 1}" * (per_stage > 1)
        for place, by_kind in _places(memory):
            moment = f"in {memory.moment}" if ranks else ""
            rows.append([ranks, place, *map(_size, by_kind), _size(sum(by_kind)), moment])
            ranks = ""
    yield from text.table(rows, right=range(2, len(KINDS) + 3))
    yield ""
    sent = max(forecast.sent, key=lambda by_axis: sum(by_axis.values()))
    if parts := ", ".join(f"{text.size(size)} {axis}" for axis, size in sent.items() if size):
        yield f"The busiest rank sends {text.size(sum(sent.values()))} a step. By axis: {parts}."
    if sizes.pp > 1:
        yield f"Pipeline bubble: {forecast.bubble:.0%} of the step."


def search_lines(candidates: Sequence[Candidate]) -> Iterator[str]:
    rows = [["time", "peak", "offloaded", "sent", "bubble", "overrides"]]
    for candidate in candidates:
        forecast = candidate.forecast
        offloaded = (m.total("disk") + m.total("host") - m.usage["host", "runtime"] for m in forecast.memory)
        rows.append(
            [
                f"{candidate.seconds / candidates[0].seconds:.2f}×",
                _size(max(memory.needed for memory in forecast.memory)),
                _size(max(offloaded) * (forecast.config.trainer.offload != "none")),
                _size(max(sum(sent.values()) for sent in forecast.sent)),
                f"{forecast.bubble:.0%}",
                " ".join(candidate.overrides),
            ]
        )
    yield from text.table(rows, right=range(5))


def _places(memory: RankMemory) -> Iterator[tuple[str, list[int]]]:
    merged = {"RAM": ("device", "host")} if memory.on_cpu else {"GPU": ("device",), "host": ("host",)}
    for name, places in (merged | {"disk": ("disk",)}).items():
        by_kind = [sum(memory.usage[place, kind] for place in places) for kind in KINDS]
        if any(by_kind):
            yield name, by_kind


def _size(num_bytes: int) -> str:
    return text.size(num_bytes) if num_bytes else "-"
