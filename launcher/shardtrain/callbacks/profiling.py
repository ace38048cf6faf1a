"""Where a step's time goes."""

import json
import logging
import os
from collections import Counter
from pathlib import Path

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from shardtrain.callbacks.base import Callback, State
from shardtrain.core.phases import PREFIX

log = logging.getLogger(__name__)

_NUM_OPERATIONS_SHOWN = 8


class Profiler(Callback):
    """Writes a Chrome trace of one step, and logs its phases and its slowest operations."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu, self._after = device.type == "cuda", 0
        self._running: profile | None = None
        # Or the profiler prints a line of its own at each start and stop.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    def on_start(self, state: State) -> None:
        # The first two steps allocate, compile and learn the order of blocks.
        self._after = min(state.step + 2, state.total_steps - 1)
        self._start_if_due(state)

    def after_step(self, state: State) -> None:
        if finished := self._stop():
            _report(finished, state.run_dir / "profile" / f"rank{state.rank}.json", self._on_gpu)
        self._start_if_due(state)

    def after_validation(self, state: State) -> None:
        """Starts again, to leave the validation out."""
        self._stop()
        self._start_if_due(state)

    def on_end(self, state: State) -> None:
        self._stop()

    def _start_if_due(self, state: State) -> None:
        if state.step == self._after:
            activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu]
            self._running = profile(activities=activities, acc_events=True)
            self._running.start()

    def _stop(self) -> profile | None:
        running, self._running = self._running, None
        if running:
            running.stop()
        return running


def _report(profiler: profile, trace: Path, on_gpu: bool) -> None:
    trace.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(trace))
    try:
        json.loads(trace.read_bytes())  # The profiler does not notice a write that fails.
    except (OSError, ValueError):
        trace.unlink(missing_ok=True)
        log.warning(f"The trace could not be written to {trace}. Check the free space.")

    phases: Counter[str] = Counter()
    operations: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type != DeviceType.CPU:
            continue
        if event.name.startswith(PREFIX):
            phases[event.name] += event.cpu_time_total
            # Phases nest, and each moment counts for the innermost.
            parent = event.cpu_parent
            while parent is not None and not parent.name.startswith(PREFIX):
                parent = parent.cpu_parent
            if parent is not None:
                phases[parent.name] -= event.cpu_time_total
        elif event.name.startswith("aten::"):
            operations[event.name] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
    total = max(sum(phases.values()), 1)
    clock = "on the GPU" if on_gpu else "within those"
    lines = [f"Where the step's {total / 1e3:,.1f} ms went on this rank's host:"]
    lines += [_line(name.removeprefix(PREFIX), time, total) for name, time in phases.most_common()]
    lines += [f"The slowest operations {clock}:"]
    lines += [_line(name, time, total) for name, time in operations.most_common(_NUM_OPERATIONS_SHOWN)]
    log.info("\n".join([*lines, f"Trace: {trace}"]))


def _line(name: str, microseconds: float, total: float) -> str:
    return f"  {microseconds / total:6.1%} {microseconds / 1e3:10,.1f} ms  {name}"
