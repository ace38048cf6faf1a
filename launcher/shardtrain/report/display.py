"""A run's progress, as a live panel on a terminal and as plain lines elsewhere."""

import math
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean

from rich.text import Text

from shardtrain.report import screen, text
from shardtrain.report.records import RunHeader, StepRecord

LINE_SECONDS = 1.0
"""Redirected, faster steps are thinned to about one line in this time. metrics.jsonl has them all."""
MAX_WIDTH = 110
_LABEL = 12


class Trend:
    """The whole history of a value in bounded memory: means over stretches that double when it fills."""

    CAPACITY = 512

    def __init__(self) -> None:
        self.means: list[float] = []
        self._stretch, self._sum, self._count = 1, 0.0, 0

    def add(self, value: float) -> None:
        self._sum += value
        self._count += 1
        if self._count == self._stretch:
            self.means.append(self._sum / self._count)
            self._sum, self._count = 0.0, 0
        if len(self.means) == self.CAPACITY:
            self.means = [(a + b) / 2 for a, b in zip(self.means[::2], self.means[1::2], strict=True)]
            self._stretch *= 2


class Display:
    def __init__(self, header: RunHeader) -> None:
        self._header = header
        self._live = screen.is_terminal(sys.stdout)
        self._start = time.monotonic()
        self._last_line = -math.inf
        self._updates: deque[StepRecord] = deque(maxlen=32)
        self._losses = Trend()
        self._loss_scale = 1.0
        self._num_skipped = 0
        self._validation: tuple[int, str] | None = None

    @contextmanager
    def shown(self) -> Iterator[None]:
        width = screen.console_on(sys.stdout).width if self._live else MAX_WIDTH
        for line in _header_lines(self._header, width):
            screen.print_line(line)
        if not self._live:
            yield
            return
        try:
            with screen.showing(self.draw, sys.stdout):
                yield
        finally:
            for line in self.draw(screen.console_on(sys.stdout).width):
                screen.print_line(line)

    def step(self, record: StepRecord) -> None:
        self._loss_scale = record.loss_scale
        if record.skipped:
            self._num_skipped += 1
        else:
            self._updates.append(record)
            self._losses.add(record.loss)
        if self._live:
            return
        if record.skipped:
            self._print(record.step, f"skipped  loss {text.loss(record.loss)}  scale {record.loss_scale:.8g}")
        elif record.step == self._header.total_steps or time.monotonic() - self._last_line >= LINE_SECONDS:
            self._last_line = time.monotonic()
            figures = [("loss", text.loss(record.loss)), *self._figures()]
            if record.step < self._header.total_steps:
                figures.append(("eta", text.duration(self._seconds_left())))
            self._print(record.step, "  ".join(f"{name} {value}" for name, value in figures))

    def validation(self, step: int, metrics: Mapping[str, float]) -> None:
        own = {name.removeprefix("val_"): mean for name, mean in metrics.items() if name != "val_loss"}
        shown = text.loss(metrics["val_loss"]) + "".join(f"  {name} {mean}" for name, mean in _shown(own))
        self._validation = step, shown
        if not self._live:
            self._print(step, f"val loss {shown}")

    def draw(self, width: int) -> list[Text]:
        width = min(width - 1, MAX_WIDTH)
        last = self._updates[-1] if self._updates else None
        done, total = last.step if last else self._header.first_step - 1, self._header.total_steps
        timing = text.duration(time.monotonic() - self._start)
        if last and done < total:
            timing += f", {text.duration(self._seconds_left())} left"
        steps = f"{done:,}/{total:,}".rjust(2 * len(f"{total:,}") + 1)
        track = max(width - _LABEL - len(steps) - 26, 4)
        lines = [
            Text(),
            _row("step", (steps, "bold"), " ", screen.bar(done / max(total, 1), track), " ", (timing, "dim")),
        ]
        if last:
            spark = text.sparkline(self._losses.means, track)
            value = text.loss(last.loss).ljust(len(steps))
            lines.append(_row("loss", (value, "bold"), " ", (spark, screen.ACCENT)))
        if self._validation:
            step, shown = self._validation
            lines.append(_row("val loss", (shown, "bold"), (f" at step {step:,}", "dim")))
        if last:
            cells = [_row(name, value.ljust(_LABEL)) for name, value in self._figures()]
            columns = max(width // (2 * _LABEL), 1)
            lines += [Text().join(cells[i : i + columns]) for i in range(0, len(cells), columns)]
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return lines

    def _recent(self) -> list[StepRecord]:
        """The steps that speed is judged by. The first pays for warming up, so it leaves when it can."""
        recent = list(self._updates)
        return recent[1:] or recent

    def _seconds_left(self) -> float:
        recent = self._recent()
        return (self._header.total_steps - recent[-1].step) * fmean(r.step_seconds for r in recent)

    def _figures(self) -> list[tuple[str, str]]:
        recent = self._recent()
        last, seconds = recent[-1], sum(record.step_seconds for record in recent)
        speed = sum(record.tokens for record in recent) / seconds if seconds else 0.0
        samples = len(recent) * self._header.batch_size / (seconds or math.inf)
        figures = [
            *_shown(last.own_metrics),
            *([("epoch", f"{last.epoch:,.2f}")] if last.epoch or not self._header.counts_samples else []),
            ("lr", f"{last.lr:.2e}"),
            ("grad norm", f"{last.grad_norm:.4g}"),
            ("zeros", text.count(last.grad_zeros)),
            ("samples/s", text.count(samples))
            if self._header.counts_samples
            else ("tokens/s", text.count(speed)),
            ("step time", text.duration(seconds / len(recent))),
        ]
        if (utilisation := self._header.utilisation(speed)) is not None:
            figures.append(("MFU", f"{utilisation:.1%}"))
        if self._header.precision == "fp16":
            figures.append(("loss scale", f"{self._loss_scale:.8g}"))
        if self._num_skipped:
            figures.append(("skipped", f"{self._num_skipped:,}"))
        return figures

    def _print(self, step: int, message: str) -> None:
        total = str(self._header.total_steps)
        screen.print_line(f"step {step:>{len(total)}}/{total}  {message}")


def _shown(metrics: Mapping[str, float]) -> list[tuple[str, str]]:
    return [(text.inert(name), f"{mean:.4g}") for name, mean in metrics.items()]


def _row(label: str, *parts: str | Text | tuple[str, str]) -> Text:
    return Text.assemble((f"{label} ".ljust(_LABEL), "dim"), *parts)


def _header_lines(header: RunHeader, width: int) -> Iterator[Text]:
    title = (text.inert(header.title), f"bold {screen.ACCENT}")
    trained = f", of which LoRA trains {header.trained_by_lora:,}" if header.trained_by_lora else ""
    yield Text.assemble(title, f"  {header.parameters:,} parameters{trained}")
    yield _row("layout", text.inert(header.layout))
    if header.num_samples:
        length = f"{header.total_steps:,} steps of {header.batch_size:,} make {header.epochs:.4g} epochs"
        yield _row("data", f"{header.num_samples:,} samples; {length}")
    for number, source in enumerate(header.sources):
        yield _row("", (source, "" if number else "dim"))
    yield _row("compute", f"{header.precision} on {header.device}, {' + '.join(header.kernels)} kernels")
    for side, place in enumerate(("device", "host", "disk")):
        sizes = {kind: size for kind, held in header.memory.items() if (size := sum(held[side : side + 1]))}
        if sizes:
            line = _row(f"on {place}", text.size(sum(sizes.values())))
            for kind, held in sizes.items():
                part = f"{kind} {text.size(held)}"
                if len(line) + 2 + len(part) >= width:
                    yield line
                    line = _row("", (part, "dim"))
                else:
                    line.append(f"  {part}", "dim")
            yield line
    yield _row("folder", text.inert(str(header.run_dir)))
