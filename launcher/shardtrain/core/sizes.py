"""Sizes in bytes. It needs no torch."""

import re

from shardtrain.core.errors import Refusal

# Activations are smaller than this, and come from malloc's heap. Buckets are larger and would fragment it.
LARGE_BYTES = 8 * 2**20
"""malloc's settings, the scratch pool and the planner must agree on it."""


def parse_size(text: str, name: str) -> int:
    """`80GiB` and `80G` count in 1,024s, and `80GB` in 1,000s."""
    found = re.fullmatch(r"(\d{1,15}\.?\d*|\.\d+) *([kmgt])(i?b|i)?", text.strip().lower())
    size = found and float(found[1]) * (1000 if found[3] == "b" else 1024) ** ("kmgt".index(found[2]) + 1)
    if not size or size < 1:
        raise Refusal(f"{name} must be a size above 0 with its unit, such as 80GiB or 512MiB, not {text}.")
    return int(size)
