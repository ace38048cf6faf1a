"""The end of a sweep: a ranked table, sweep.csv and a page with the curves overlaid."""

import csv
import io
import math
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rich.text import Text

from shardtrain.core.errors import Refusal
from shardtrain.report import page, screen, text
from shardtrain.report.run_files import read_summary, replace_file
from shardtrain.report.sweep_charts import overlaid_curves

CSV = "sweep.csv"
_RESULTS = ("val_loss", "loss", "steps", "status")


@dataclass(frozen=True)
class SweepJob:
    run_dir: Path
    overrides: list[str]
    error: str | None = None


@dataclass(frozen=True)
class _Row:
    folder: str
    overrides: Mapping[str, str]
    """Each as it was typed, by its key."""
    results: Mapping[str, Any]
    error: str

    @classmethod
    def of(cls, job: SweepJob, sweep_dir: Path) -> "_Row":
        error = job.error
        try:
            summary = read_summary(job.run_dir) or {}
        except Refusal as refusal:
            summary, error = {}, error or str(refusal)
        results = {name: summary.get(name) for name in _RESULTS}
        if error is not None and results["status"] != "interrupted":
            results["status"] = "failed"
        overrides = {override.partition("=")[0].lstrip("+"): override for override in job.overrides}
        return cls(os.path.relpath(job.run_dir, sweep_dir), overrides, results, error or "")

    @property
    def settings(self) -> dict[str, str]:
        return {key: override.partition("=")[2] for key, override in self.overrides.items()}

    def order(self) -> tuple[bool, float, float]:
        val_loss, loss = (math.inf if (v := self.results[n]) is None else v for n in ("val_loss", "loss"))
        return bool(self.error), val_loss, loss

    def cells(self, keys: Sequence[str]) -> list[str]:
        val_loss, loss, steps, status = self.results.values()
        settings = (self.settings.get(key, "-") for key in keys)
        return [
            *settings,
            text.loss(val_loss),
            text.loss(loss),
            str(steps or "-"),
            status or "-",
            self.folder,
        ]


def report_sweep(sweep_dir: Path, jobs: Sequence[SweepJob]) -> None:
    sweep_dir = Path(sweep_dir)
    rows = sorted((_Row.of(job, sweep_dir) for job in jobs), key=_Row.order)
    keys = list(dict.fromkeys(key for row in rows for key in row.settings))
    varied = [key for key in keys if len({row.settings.get(key) for row in rows}) > 1]
    head = ["#", *varied, "val loss", "loss", "steps", "status", "folder"]
    table = [["-" if row.error else str(place), *row.cells(varied)] for place, row in enumerate(rows, 1)]
    _print_table(head, table, rows)
    _write_csv(sweep_dir / CSV, keys, rows)
    path = _write_page(sweep_dir, head, table, rows, varied)
    screen.print_line(f"\nTable:  {sweep_dir / CSV}\nCurves: {path}", sys.stdout)


def _print_table(head: list[str], table: list[list[str]], rows: Sequence[_Row]) -> None:
    styles = ["dim", *("red" if row.error else "" if i else "bold green" for i, row in enumerate(rows))]
    screen.print_line("", sys.stdout)
    for line, style in zip(text.table([head, *table]), styles, strict=True):
        screen.print_line(Text(line, style), sys.stdout)
    for row in rows:
        if row.error:
            screen.print_line(f"\nJob {row.folder}: {row.error}", sys.stdout)


def _write_csv(path: Path, keys: Sequence[str], rows: Sequence[_Row]) -> None:
    buffer = io.StringIO()
    lines: list[list[Any]] = [["rank", *keys, *_RESULTS, "folder", "error"]]
    for place, row in enumerate(rows, 1):
        settings = (row.settings.get(key) for key in keys)
        lines.append([None if row.error else place, *settings, *row.results.values(), row.folder, row.error])
    csv.writer(buffer).writerows(map(_no_formula, line) for line in lines)
    replace_file(path, [buffer.getvalue().encode()])


def _no_formula(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    is_number = re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", cell)
    return ("'" if cell.lstrip().startswith(tuple("=+-@")) and not is_number else "") + text.inert(cell)


def _write_page(
    sweep_dir: Path, head: list[str], table: list[list[str]], rows: Sequence[_Row], varied: Sequence[str]
) -> Path:
    curves, lines = [], []
    for index, (row, cells) in enumerate(zip(rows, table, strict=True)):
        colour = page.COLOURS[min(index, len(page.COLOURS) - 1)]  # Beyond the best few, all are grey.
        label = shlex.join(row.overrides[key] for key in varied if key in row.overrides) or row.folder
        curves.append((label, colour, sweep_dir / row.folder))
        place, *middle, folder = map(page.html_text, cells)
        if (sweep_dir / row.folder / page.PAGE).exists():
            folder = f'<a href="./{quote(os.fsencode(row.folder))}/{page.PAGE}">{folder}</a>'
        lines.append([f"{page.swatch(colour)}&nbsp;{place}", *middle, folder])
    failures = [(page.html_text(row.folder), page.html_text(row.error)) for row in rows if row.error]
    shared = [override for row in rows[:1] for key, override in row.overrides.items() if key not in varied]
    sections = [
        f"<p>Every job: <code>{page.html_text(shlex.join(['shardtrain', *shared]))}</code></p>",
        page.html_table(lines, head),
        overlaid_curves(curves),
        page.html_table(failures, ("folder", "cause of failure")) if failures else "",
    ]
    return page.write_page(sweep_dir, f"Sweep {sweep_dir.absolute().name}", sections)
