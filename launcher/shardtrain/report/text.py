"""Numbers and users' text, made fit to show."""

import math
import re
from collections.abc import Collection, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shardtrain.core.io.environment import concealed

# Control codes other than tab and newline, text-direction overrides, and undecodable bytes of file names.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LEVELS = "▁▂▃▄▅▆▇█"


def inert(text: str) -> str:
    """Spells out every character that a terminal would act on, and hides values from the environment."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], concealed(text))


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """One line a row, never wrapped or cut. The columns numbered in `right` are aligned right."""
    columns = (Column(justify="right" if i in right else "left") for i in range(len(rows[0])))
    grid = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(inert(" ".join(cell.split()))) for cell in row))
    lines = Console(width=10**6).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def count(number: float) -> str:
    for unit in ("", "k", "M", "B"):
        if abs(number) < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}T"


def size(num_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if num_bytes < 999.5:
            return f"{num_bytes:.3g} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:.3g} TiB"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"


def loss(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if value == 0 or 1e-2 <= abs(value) < 1e4 else f"{value:.3e}"


def sparkline(values: Sequence[float], width: int) -> str:
    """At most `width` bars, each the mean of its share of `values`."""
    values = [value for value in values if math.isfinite(value)]
    width = min(width, len(values))
    if width <= 0:
        return ""
    shares = (values[len(values) * i // width : len(values) * (i + 1) // width] for i in range(width))
    means = [sum(share) / len(share) for share in shares]
    low, spread = min(means), max(means) - min(means) or 1
    return "".join(_LEVELS[round((mean - low) / spread * (len(_LEVELS) - 1))] for mean in means)
