"""The GPUs and cores that this process may use, found without torch."""

import importlib.util
import math
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

# The driver applies CUDA_VISIBLE_DEVICES, MIG and container limits exactly as it will for the ranks.
# Asking it initialises CUDA, so a throwaway process asks.
_COUNT_GPUS = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
print(0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value)
"""


def num_visible_gpus() -> int:
    """0 if the installed torch is a CPU build."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return _ask_driver(visible) if visible != "" and _torch_has_cuda() else 0


def _torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    version = Path(spec.origin).with_name("version.py").read_text()
    return re.search(r"^cuda\b[^=]*=\s*['\"]", version, re.MULTILINE) is not None


@cache
def _ask_driver(visible: str | None) -> int:
    """The argument only keys the cache."""
    answer = subprocess.run([sys.executable, "-ISc", _COUNT_GPUS], capture_output=True, check=False)
    return int(answer.stdout) if answer.returncode == 0 else 0


def allowed_cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def threads_per_rank(num_sharing: int) -> int:
    """OMP_NUM_THREADS if it is set, else an equal share of the physical cores."""
    chosen = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if chosen.isdigit() and int(chosen) > 0:
        return int(chosen)
    # Two hardware threads of one core share its vector units, and a matmul fills those.
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    physical = {read_or_empty(Path(siblings.format(core))) or core for core in allowed_cores()}
    return max(int(min(len(physical), cpu_quota()) // num_sharing), 1)


def cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that the tightest enclosing control group allows."""
    quotas = [math.inf]
    for folder in control_groups(root):
        version_1 = (
            f"{read_or_empty(folder / 'cpu.cfs_quota_us')} {read_or_empty(folder / 'cpu.cfs_period_us')}"
        )
        if limit := re.fullmatch(r"(\d+) (\d+)", read_or_empty(folder / "cpu.max") or version_1):
            quotas.append(int(limit[1]) / int(limit[2]))
    return min(quotas)


def num_oom_kills(root: Path = Path("/")) -> int | None:
    """How many processes the kernel has killed for memory, in the nearest scope that counts them."""
    counters = [f / name for f in control_groups(root) for name in ("memory.events", "memory.oom_control")]
    for path in (*counters, root / "proc/vmstat"):
        if kills := re.search(r"^oom_kill (\d+)", read_or_empty(path), re.MULTILINE):
            return int(kills[1])
    return None


def control_groups(root: Path) -> list[Path]:
    """The folders of this process's groups, each followed by its ancestors."""
    folders = []
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        folders += [root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents)]
    return folders


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
