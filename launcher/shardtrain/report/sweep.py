"""The end of a sweep: a ranked table, sweep.csv and a page with the curves overlaid."""

import csv
import io
import math
import os
import re
import shlex
from collections.abc import Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rich.text import Text

from shardtrain.core.errors import Refusal
from shardtrain.report import page, screen, text
from shardtrain.report.comparison import table_and_curves
from shardtrain.report.run_files import read_summary, replace_file

CSV = "sweep.csv"
_RESULTS = ("val_loss", "loss", "steps", "status")


class SweepJob:
    def __init__(self, run_dir: Path, overrides: Sequence[str], error: str | None = None) -> None:
        try:
            summary = read_summary(run_dir) or {}
        except Refusal as refusal:
            summary, error = {}, error or str(refusal)
        self.run_dir, self.error = run_dir, error or ""
        self.overrides = {override.partition("=")[0].lstrip("+"): override for override in overrides}
        self.settings = {key: override.partition("=")[2] for key, override in self.overrides.items()}
        self.results = {name: summary.get(name) for name in _RESULTS}
        if error is not None and self.results["status"] != "interrupted":
            self.results["status"] = "failed"

    def order(self) -> tuple[bool, float, float]:
        val_loss, loss = (math.inf if (v := self.results[n]) is None else v for n in ("val_loss", "loss"))
        return bool(self.error), val_loss, loss


def report_sweep(sweep_dir: Path, jobs: Sequence[SweepJob]) -> None:
    jobs = sorted(jobs, key=SweepJob.order)
    keys = list(dict.fromkeys(key for job in jobs for key in job.settings))
    varied = [key for key in keys if len({job.settings.get(key) for job in jobs}) > 1]
    table = [["#", *varied, "val loss", "loss", "steps", "status", "folder"]]
    sheet: list[list[Any]] = [["rank", *keys, *_RESULTS, "folder", "error"]]
    failures = []
    for place, job in enumerate(jobs, 1):
        rank, folder = None if job.error else place, os.path.relpath(job.run_dir, sweep_dir)
        sheet.append([rank, *map(job.settings.get, keys), *job.results.values(), folder, job.error])
        val_loss, loss, steps, status = job.results.values()
        results = text.loss(val_loss), text.loss(loss), str(steps or "-"), status or "-"
        table.append([str(rank or "-"), *(job.settings.get(key, "-") for key in varied), *results, folder])
        if job.error:
            failures.append((folder, job.error))

    styles = ["dim", *("red" if job.error else "" if i else "bold green" for i, job in enumerate(jobs))]
    screen.print_line("")
    for line, style in zip(text.table(table), styles, strict=True):
        screen.print_line(Text(line, style))
    for folder, error in failures:
        screen.print_line(f"\nJob {folder}: {error}")
    csv.writer(buffer := io.StringIO()).writerows(map(_no_formula, row) for row in sheet)
    replace_file(sweep_dir / CSV, [buffer.getvalue().encode()])
    sections = _sections(jobs, table, varied)
    sections += [page.html_table(failures, ("folder", "cause of failure"))] if failures else []
    path = page.write_page(sweep_dir / page.PAGE, f"Sweep {sweep_dir.absolute().name}", sections)
    screen.print_line(f"\nTable:  {sweep_dir / CSV}\nCurves: {path}")


def _no_formula(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    is_number = re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", cell)
    return ("'" if cell.lstrip().startswith(tuple("=+-@")) and not is_number else "") + text.inert(cell)


def _sections(jobs: Sequence[SweepJob], table: list[list[str]], varied: Sequence[str]) -> list[str]:
    rows, curves = table[:1], []
    for job, (*cells, folder) in zip(jobs, table[1:], strict=True):
        link = f'<a href="./{quote(os.fsencode(folder))}/{page.PAGE}">{page.html_text(folder)}</a>'
        rows.append([*cells, page.Html(link) if (job.run_dir / page.PAGE).exists() else folder])
        label = shlex.join(job.overrides[key] for key in varied if key in job.overrides)
        curves.append((label or folder, job.run_dir))
    shared = shlex.join(
        ["shardtrain", *(each for key, each in jobs[0].overrides.items() if key not in varied)]
    )
    colours = chain(page.COLOURS, repeat(page.COLOURS[-1]))  # Beyond the best few, all are grey.
    return [
        f"<p>Every job: <code>{page.html_text(shared)}</code></p>",
        table_and_curves(rows, curves, colours),
    ]
