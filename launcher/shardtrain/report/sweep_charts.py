"""A sweep's loss curves, overlaid. Radio buttons choose the axis and the smoothing, with CSS alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from shardtrain.report.chart import Point, Series, chart, thinned
from shardtrain.report.run_files import iterate_metrics

_AXES = ("steps", "tokens")
_SMOOTHING = {"off": 0.0, "light": 0.9, "strong": 0.99}
_POINTS_PER_CURVE = 600
_LARGEST = 1e39  # No fp32 number is so large.


def figure(value: object) -> float | None:
    """A value from a run's files, if it is a number that can be drawn."""
    return value if isinstance(value, int | float) and abs(value) < _LARGEST else None


def overlaid_curves(jobs: Sequence[tuple[str, str, Path]]) -> str:
    """`jobs` has each one's label, colour and folder. Every view is drawn, and the buttons show one."""
    views: dict[tuple[str, str], list[Series]] = {}
    for label, colour, run_dir in jobs:
        for view, points in _curves(run_dir):
            views.setdefault(view, []).append(Series(label, colour, thinned(points, _POINTS_PER_CURVE)))
    rules = "".join(
        f"body:has(#{name}:not(:checked)) .{name} {{ display: none }}" for name in (*_AXES, *_SMOOTHING)
    )
    figures = (
        f'<div class="{classes}">{chart(title, series, width=1000, axis=classes.split()[0])}</div>'
        for (title, classes), series in sorted(views.items())
    )
    buttons = f"{_buttons('Axis', _AXES)} &emsp; {_buttons('Smoothing', list(_SMOOTHING))}"
    return f"<style>{rules}</style><p>{buttons}</p>{''.join(figures)}"


def smoothed(points: Sequence[Point], weight: float) -> list[Point]:
    """An exponential moving average, corrected for its start as TensorBoard's is."""
    total = norm = 0.0
    averaged: list[Point] = []
    for position, value in points:
        if value is not None:
            total, norm = weight * total + value, weight * norm + 1
        averaged.append((position, None if value is None else total / norm))
    return averaged


def _curves(run_dir: Path) -> Iterator[tuple[tuple[str, str], list[Point]]]:
    """For each view, named by its title and CSS classes, this job's points."""
    points: dict[tuple[str, str], list[Point]] = {
        (m, axis): [] for m in ("loss", "val_loss") for axis in _AXES
    }
    tokens = 0
    for line in iterate_metrics(run_dir):
        metric = "val_loss" if "val_loss" in line else "loss"
        if not line.get("skipped") and figure(line["step"]) is not None:
            tokens += int(figure(line.get("tokens")) or 0)
            value = figure(line.get(metric))
            points[metric, "steps"].append((line["step"], value))
            points[metric, "tokens"].append((tokens, value))
    for axis in _AXES:
        yield ("Validation loss", axis), points["val_loss", axis]
        for name, weight in _SMOOTHING.items():
            yield ("Training loss", f"{axis} {name}"), smoothed(points["loss", axis], weight)


def _buttons(title: str, names: Sequence[str]) -> str:
    buttons = (
        f'<label><input type="radio" name="{title}" id="{name}"{" checked" if name == names[0] else ""}>'
        f" {name}</label>"
        for name in names
    )
    return f"<b>{title}</b> {' '.join(buttons)}"
