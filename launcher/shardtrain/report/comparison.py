"""Runs side by side: a list, the settings in which they differ, and a page with their curves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import cycle
from pathlib import Path
from typing import Any

from shardtrain.report import page, text
from shardtrain.report.chart import Point, Series, chart, thinned

_MOST_METRICS = 4
_AXES = "steps", "tokens"
_SMOOTHING = {"off": 0.0, "light": 0.9, "strong": 0.99}
_POINTS_PER_CURVE = 600


@dataclass(frozen=True)
class Overview:
    folder: Path
    started: datetime
    model: str
    data: str
    status: str
    results: Mapping[str, Any]
    """As in summary.json. The values are not checked."""
    settings: Mapping[str, Any]
    """By dotted key. There are none if the config cannot be read."""
    has_curves: bool
    faults: Sequence[str]


def listing(runs: Sequence[Overview]) -> list[list[str]]:
    """A table with its head."""
    rows = [["#", "started", "folder", "model", "data", "status", "steps", "result"]]
    for number, run in enumerate(runs, 1):
        steps = str(page.figure(run.results.get("steps")) or "-")
        about = f"{run.started:%Y-%m-%d %H:%M}", str(run.folder), run.model, run.data, run.status
        rows.append([str(number), *about, steps, _result(run.results)])
    return rows


def _result(results: Mapping[str, Any]) -> str:
    known = {name: value for name, value in results.items() if page.figure(value) is not None}
    names = sorted((name for name in known if name.startswith("val_")), key=lambda name: name != "val_loss")
    shown = names[:_MOST_METRICS] or known.keys() & {"loss"}
    return ", ".join(f"{name} {text.loss(known[name])}" for name in shown) or "-"


def differences(runs: Sequence[Overview]) -> list[list[str]]:
    """A table with its head, and a column for each run. A key that a run lacks counts as unset."""
    read = {number: run.settings for number, run in enumerate(runs, 1) if run.settings}
    rows = [["setting", *(f"#{number}" for number in read)]]
    for key in dict.fromkeys(key for settings in read.values() for key in settings):
        values = [settings.get(key) for settings in read.values()]
        if any(value != values[0] for value in values):
            rows.append([key, *("-" if value is None else str(value) for value in values)])
    return rows


def write_comparison(path: Path, runs: Sequence[Overview]) -> None:
    curves = [(str(run.folder), run.folder if run.has_curves else None) for run in runs]
    names, *settings = differences(runs)
    sections = table_and_curves(listing(runs), curves, cycle(page.COLOURS))
    page.write_page(
        path, f"{len(runs)} runs", [sections, page.html_table(settings, names) if settings else ""]
    )


def table_and_curves(
    table: Sequence[Sequence[str]], runs: Sequence[tuple[str, Path | None]], colours: Iterable[str]
) -> str:
    """`runs` has the label and the folder for each row below the head, and the row gets its curves' colour.

    Every view is drawn, and radio buttons show one, with CSS alone.
    """
    rows, views = [], defaultdict(list)
    for (place, *cells), (label, run_dir), colour in zip(table[1:], runs, colours, strict=False):
        rows.append([page.Html(f"{page.swatch(colour)}&nbsp;{place}"), *cells])
        for view, points in _views(run_dir) if run_dir else ():
            views[view].append(Series(label, colour, thinned(points, _POINTS_PER_CURVE)))
    rules = "".join(
        f"body:has(#{name}:not(:checked)) .{name} {{ display: none }}" for name in (*_AXES, *_SMOOTHING)
    )
    figures = (
        f'<div class="{classes}">{chart(title, series, width=1000, axis=classes.split()[0])}</div>'
        for (title, classes), series in sorted(views.items())
    )
    buttons = f"{_buttons('Axis', _AXES)} &emsp; {_buttons('Smoothing', list(_SMOOTHING))}"
    return f"{page.html_table(rows, table[0])}\n<style>{rules}</style><p>{buttons}</p>{''.join(figures)}"


def _views(run_dir: Path) -> Iterator[tuple[tuple[str, str], list[Point]]]:
    """For each view, named by its title and CSS classes, this run's points."""
    by_steps, tokens = page.read_curves(run_dir, ["loss", "val_loss"])
    by_tokens = {name: [(tokens[step], value) for step, value in points] for name, points in by_steps.items()}
    for axis, curves in zip(_AXES, (by_steps, by_tokens), strict=True):
        yield ("Validation loss", axis), curves["val_loss"]
        for name, weight in _SMOOTHING.items():
            yield ("Training loss", f"{axis} {name}"), _smoothed(curves["loss"], weight)


def _smoothed(points: Sequence[Point], weight: float) -> list[Point]:
    """An exponential moving average, corrected for its start as TensorBoard's is."""
    total = norm = 0.0
    averaged: list[Point] = []
    for position, value in points:
        if value is not None:
            total, norm = weight * total + value, weight * norm + 1
        averaged.append((position, None if value is None else total / norm))
    return averaged


def _buttons(title: str, names: Sequence[str]) -> str:
    buttons = (
        f'<label><input type="radio" name="{title}" id="{name}"{" checked" if name == names[0] else ""}>'
        f" {name}</label>"
        for name in names
    )
    return f"<b>{title}</b> {' '.join(buttons)}"
