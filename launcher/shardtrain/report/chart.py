"""Line charts as inline SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from statistics import median_high

from shardtrain.report import text

Point = tuple[int, float | None]
"""A position on the x axis, such as a step, and a value. None breaks the line."""

_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 300, 58, 20, 10, 26


@dataclass(frozen=True)
class Series:
    label: str
    colour: str
    points: Sequence[Point]


def thinned(points: Sequence[Point], limit: int = 1200) -> list[Point]:
    """About `limit` points at most. Each stretch keeps its extremes, so a spike is never lost."""
    if len(points) <= limit:
        return list(points)
    stride = math.ceil(2 * len(points) / limit)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), stride):
        stretch = enumerate(points[start : start + stride], start)
        values = [(value, index) for index, (_, value) in stretch if value is not None]
        kept.update((min(values)[1], max(values)[1]) if values else (start,))
    return [points[index] for index in sorted(kept)]


def ticks(low: float, high: float) -> list[float]:
    """Round values between the two."""
    rough = (high - low) / 6
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def chart(
    title: str, series: Sequence[Series], width: int = 480, legend: str = "", axis: str = "steps"
) -> str:
    """A figure with all the series overlaid, or nothing if they hold no value. `legend` is HTML."""
    known = [(step, value) for one in series for step, value in one.points if value is not None]
    if not known:
        return ""
    steps, values = [step for step, _ in known], [value for _, value in known]
    first, last = min(steps), max(max(steps), min(steps) + 1)
    # On a linear scale, one run that diverges would flatten all the others.
    middle = min(median_high([v for _, v in one.points if v is not None] or [math.inf]) for one in series)
    logarithmic = min(values) > 0 and max(values) > 30 * middle
    scale: Callable[[float], float] = math.log10 if logarithmic else float
    low, high = scale(min(values)), scale(max(values))
    margin = max((high - low) * 0.04, abs(high) * 1e-3) or 1
    low, high = low - margin, high + margin

    def x(step: float) -> float:
        return round(_LEFT + (step - first) / (last - first) * (width - _LEFT - _RIGHT), 1)

    def y(scaled: float) -> float:
        return round(_TOP + (high - scaled) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def shapes() -> Iterator[str]:
        for tick in ticks(low, high):
            label = _label(10 ** min(tick, 308) if logarithmic else tick)
            yield f'<path class="grid" d="M{_LEFT} {y(tick)}H{width - _RIGHT}"/>'
            yield f'<text x="{_LEFT - 8}" y="{y(tick) + 4:g}" text-anchor="end">{label}</text>'
        for tick in filter(float.is_integer, ticks(first, last)):
            yield f'<text x="{x(tick)}" y="{_HEIGHT - 6}" text-anchor="middle">{_label(tick)}</text>'
        for one in reversed(series):  # The first is drawn on top.
            yield f'<g class="series" color="{one.colour}"><title>{escape(text.inert(one.label))}</title>'
            for _, stretch in groupby(one.points, lambda point: point[1] is None):
                places = [(x(step), y(scale(value))) for step, value in stretch if value is not None]
                if len(places) > 1:
                    yield f'<polyline points="{" ".join(f"{a:g},{b:g}" for a, b in places)}"/>'
                if len(places) == 1 or len(one.points) <= 25:
                    yield from (f'<circle cx="{a}" cy="{b}" r="2.5"/>' for a, b in places)
            yield "</g>"

    caption = escape(title) + (" (log scale)" if logarithmic else "")
    return (
        f"<figure><figcaption><b>{caption}</b> &ensp; {legend}</figcaption>"
        f'<svg viewBox="0 0 {width} {_HEIGHT}" role="img" '
        f'aria-label="{caption} by {axis}">{"".join(shapes())}</svg></figure>'
    )


def _label(value: float) -> str:
    for unit, least, size in ("k", 1e4, 1e3), ("M", 1e6, 1e6), ("B", 1e9, 1e9), ("T", 1e12, 1e12):
        if least <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{unit}"
    return f"{value:.4g}" if value == 0 or 1e-3 <= abs(value) < 1e4 else f"{value:.2e}".replace(".00e", "e")
