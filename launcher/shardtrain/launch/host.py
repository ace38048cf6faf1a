"""The cores, memory and open files that the host allows this process."""

import math
import os
import re
import resource
import sys
from pathlib import Path

from shardtrain.core.errors import Refusal

_OPEN_FILES = resource.RLIMIT_NOFILE


def occupy_standard_streams() -> None:
    """Opens /dev/null on any of descriptors 0 to 2 that is closed, as after `>&-`.

    Otherwise the next socket or file would get that number, and the ranks would print into it.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def raise_open_file_limit(world_size: int) -> None:
    """The usual soft limit of 1,024 open files is too low from a few hundred ranks on."""
    soft, hard = (math.inf if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(_OPEN_FILES))
    # Rank 0 has a socket to every rank for the store, for the control channel and for gloo.
    if hard < (least := 64 + 3 * world_size):
        raise Refusal(
            f"{world_size:,} ranks need at least {least:,} open files each, and the hard limit is {hard:,}. "
            "Raise it with `ulimit -Hn`, in /etc/security/limits.conf, or with Docker's `--ulimit nofile`."
        )
    # Each further process group adds a socket for each peer, and NCCL adds several.
    if soft < (wanted := min(4096 + 32 * world_size, hard)):
        resource.setrlimit(_OPEN_FILES, (int(wanted), resource.getrlimit(_OPEN_FILES)[1]))


def allowed_cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def threads_per_rank(num_sharing: int) -> int:
    """OMP_NUM_THREADS if it is set, else an equal share of the physical cores."""
    chosen = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if chosen.isdigit() and int(chosen) > 0:
        return int(chosen)
    return max(num_cores() // num_sharing, 1)


def num_cores() -> int:
    # Two hardware threads of one core share its vector units, and a matmul fills those.
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    physical = {read_or_empty(Path(siblings.format(core))) or core for core in allowed_cores()}
    return max(int(min(len(physical), cpu_quota())), 1)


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
