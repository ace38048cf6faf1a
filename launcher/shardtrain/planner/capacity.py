"""How much memory there is. It does not import torch."""

import os
import re
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.launch.host import control_groups, read_or_empty


def parse_size(text: str) -> int:
    """`80GiB` and `80G` count in 1,024s, and `80GB` in 1,000s."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt])(i?b|i)?", text.strip().lower())
    size = found and float(found[1]) * (1000 if found[3] == "b" else 1024) ** ("kmgt".index(found[2]) + 1)
    if not size:
        raise Refusal(f"--memory must be a size above 0 with its unit, such as 80GiB or 512MiB, not {text}.")
    return int(size)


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
