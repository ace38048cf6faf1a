"""Where a step's time goes, and how much of the hardware it uses."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from shardtrain.core.phases import PREFIX

log = logging.getLogger(__name__)

# Dense 16-bit tensor-core rates in TFLOP/s, from NVIDIA's data sheets. The first name that fits is taken.
_PEAK_TFLOPS = {
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "V100-SXM": 125,
}
_NUM_OPERATIONS_SHOWN = 8


def peak_flops(device_name: str, precision: str) -> float | None:
    if precision == "fp32" or "MIG" in device_name:
        return None
    return next((rate * 1e12 for name, rate in _PEAK_TFLOPS.items() if name in device_name), None)


@contextmanager
def profiled(trace: Path, device: torch.device) -> Iterator[None]:
    """Writes a Chrome trace of the step inside, and logs its phases and its slowest operations."""
    # Or the profiler prints a line of its own at each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with profile(activities=activities, acc_events=True) as profiler:
        yield
    trace.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(trace))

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
