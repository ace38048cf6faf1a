"""How much memory the host has. It does not import torch."""

import os
import re
from pathlib import Path

from shardtrain.launch.host import control_groups, read_or_empty


def host_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the limit of an enclosing control group if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in control_groups(root):
        values = read_or_empty(folder / "memory.max"), read_or_empty(folder / "memory.limit_in_bytes")
        limits += [int(value) for value in values if value.isdigit()]
    return min(limits)


def swap_space() -> int:
    found = re.search(r"SwapTotal: +(\d+) kB", read_or_empty(Path("/proc/meminfo")))
    return int(found[1]) * 1024 if found else 0
