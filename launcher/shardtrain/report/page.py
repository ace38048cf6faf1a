"""report.html: one file with no script, which needs no network."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from shardtrain.report import text
from shardtrain.report.chart import Point, Series, chart, thinned
from shardtrain.report.run_files import iterate_metrics, read_summary, replace_file

PAGE = "report.html"
COLOURS = ("#2f7ed8", "#e8710a", "#1e9e6a", "#d6409f", "#8e6bd8", "#b8960c", "#12a5b8", "#d9453d", "#7d8590")

_LARGEST = 1e39  # No fp32 number is so large.
_CHARTS = {
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Tokens per second",
    "samples_per_second": "Samples per second",
    "loss_scale": "Loss scale",
}
_STYLE = """
:root { color-scheme: light dark; --faint: #8883; --soft: #777f89 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1000px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; margin: 0; overflow-wrap: anywhere }
h1 + p { color: var(--soft); margin: 0 0 1.5rem; overflow-wrap: anywhere }
figure { margin: 0 0 1.5rem }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(380px, 100%), 1fr)); gap: 0 2rem }
svg text { font-size: 12px; fill: var(--soft) }
.grid { stroke: var(--faint) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linejoin: round }
circle { fill: currentColor }
svg:has(.series:hover) .series:not(:hover) { opacity: .2 }
table { border-collapse: collapse; width: 100%; margin-bottom: 2rem; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0 }
tr { border-bottom: 1px solid var(--faint) }
th { color: var(--soft); font-weight: 500; white-space: nowrap }
td { overflow-wrap: break-word; max-width: 32rem }
a { color: inherit }
"""


class Html(str):
    """A cell that is not escaped again."""


def html_text(value: object) -> str:
    return value if isinstance(value, Html) else escape(text.inert(str(value)))


def html_table(rows: Iterable[Sequence[str]], head: Sequence[str] = ()) -> str:
    lines = ["".join(f"<th>{html_text(name)}</th>" for name in head)] if head else []
    lines += ["".join(f"<td>{html_text(cell)}</td>" for cell in row) for row in rows]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def figure(value: object) -> float | None:
    """A value from a run's files, if it is a number that can be drawn."""
    return value if isinstance(value, int | float) and abs(value) < _LARGEST else None


def read_curves(run_dir: Path, names: Iterable[str]) -> tuple[dict[str, list[Point]], dict[int, int]]:
    """Each metric of the steps that counted, and the number of tokens up to the end of each step."""
    curves: dict[str, list[Point]] = {name: [] for name in names}
    tokens, tokens_by_step = 0, {}
    for line in iterate_metrics(run_dir):
        if not line.get("skipped") and figure(line["step"]) is not None:
            tokens += int(figure(line.get("tokens")) or 0)
            tokens_by_step[line["step"]] = tokens
            for name in curves.keys() & line.keys():
                curves[name].append((line["step"], figure(line[name])))
    return curves, tokens_by_step


def write_page(path: Path, title: str, sections: Iterable[str]) -> Path:
    content = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{html_text(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{html_text(title)}</h1><p>{html_text(path.parent.absolute())}</p>\n"
        + "\n".join(sections)
        + "\n</body></html>\n"
    )
    replace_file(path, [content.encode()])
    return path


def write_run_page(run_dir: Path) -> Path:
    whole, _ = read_curves(run_dir, ["loss", "val_loss", *_CHARTS])
    curves, summary = {name: thinned(points) for name, points in whole.items()}, read_summary(run_dir) or {}
    losses = [Series("training", COLOURS[0], curves["loss"])]
    if curves["val_loss"]:
        losses.insert(0, Series("validation", COLOURS[1], curves["val_loss"]))
    if all(scale == 1 for _, scale in curves["loss_scale"]):
        curves["loss_scale"] = []
    if curves["samples_per_second"]:
        curves["tokens_per_second"] = []
    legend = " &ensp; ".join(f"{swatch(one.colour)} {one.label}" for one in reversed(losses))
    figures = (chart(title, [Series(title, COLOURS[0], curves[name])]) for name, title in _CHARTS.items())
    sections = [
        chart("Loss", losses, width=1000, legend=legend) or "<p>This run has taken no step.</p>",
        f'<div class="pair">{"".join(figures)}</div>',
        html_table((key, _described(key, value)) for key, value in summary.items()),
    ]
    return write_page(run_dir / PAGE, f"Run {run_dir.absolute().name}", sections)


def swatch(colour: str) -> str:
    return f'<span style="color:{colour}">●</span>'


def _described(key: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_described(name, item)}" for name, item in value.items())
    if isinstance(value, list):
        return ", ".join(_described(key, item) for item in value)
    if isinstance(value, int) and not isinstance(value, bool):
        return text.size(value) if key.endswith("_bytes") else f"{value:,}"
    return text.loss(value) if value is None or isinstance(value, float) else str(value)
