"""Keeps a rank's steady steps free of page faults, which cost about as much as ten passes over the memory."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path

from shardtrain.core.sizes import LARGE_BYTES

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# torch aligns its tensors, which leaves a sliver of the heap beside each. malloc's caches of small chunks
# keep those slivers from merging, so a freed tensor's hole is too small for the next tensor of its size.
# Under recomputation the heap then grows with every layer, to several times what is in use.
_NO_SMALL_CHUNK_CACHES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"


def environment_for_cpu_ranks() -> dict[str, str]:
    """What glibc reads only as a process starts. The user's own tunables come last, and so they win."""
    return {"GLIBC_TUNABLES": f"{_NO_SMALL_CHUNK_CACHES}:{os.environ.get('GLIBC_TUNABLES', '')}".rstrip(":")}


def tune_allocator() -> None:
    """Call it before torch is imported. Settings that the user made in the environment stay."""
    with suppress(OSError):
        if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # oneDNN keeps up to a megabyte for each shape that it has multiplied, and by default 1,024 of them.
    # Experts and records bring new shapes in every pass, and one pass has fewer than this many.
    for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(name, "64")
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, LARGE_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
