"""Runs side by side: a list, the settings in which they differ, and a page with their curves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from shardtrain.report import page, text
from shardtrain.report.sweep_charts import figure, overlaid_curves

_MOST_METRICS = 4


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
        steps = str(figure(run.results.get("steps")) or "-")
        about = f"{run.started:%Y-%m-%d %H:%M}", str(run.folder), run.model, run.data, run.status
        rows.append([str(number), *about, steps, _result(run.results)])
    return rows


def _result(results: Mapping[str, Any]) -> str:
    known = {name: value for name, value in results.items() if figure(value) is not None}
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
    (head, *rows), (names, *settings) = listing(runs), differences(runs)
    lines, curves = [], []
    for index, (run, (number, *cells)) in enumerate(zip(runs, rows, strict=True)):
        colour = page.COLOURS[index % len(page.COLOURS)]
        lines.append([f"{page.swatch(colour)}&nbsp;{number}", *map(page.html_text, cells)])
        if run.has_curves:
            curves.append((str(run.folder), colour, run.folder))
    sections = [
        page.html_table(lines, head),
        overlaid_curves(curves),
        page.html_table(([*map(page.html_text, row)] for row in settings), names) if settings else "",
    ]
    page.write_page(path.parent, f"{len(runs)} runs", sections, path.name)
