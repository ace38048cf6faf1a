"""A hash of logical tensors that does not depend on how they are cut, so each rank hashes only its own part.

A tensor's sum adds each element's bits, times an odd number for each of its indices, modulo 2⁶⁴. Any one
changed element changes it. It finds accidents, and would not stop a forger.
"""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from shardtrain.checkpoint.manifest import Entry


def piece_sum(start: torch.Size, piece: torch.Tensor, data: memoryview) -> int:
    """For a rectangle with these bytes, whose first element has the logical index `start`."""
    # Words of at most 32 bits, since a product would keep too little of a wider one's highest bits.
    width = min(piece.itemsize, 4)
    words = np.frombuffer(data, f"<u{width}").reshape(*piece.shape[:-1], -1)
    firsts = *start[:-1], start[-1] * piece.itemsize // width
    for dim in reversed(range(piece.ndim)):
        words = np.einsum("...i,i->...", words, _factors(dim, firsts[dim], words.shape[-1]))
    return int(words)


def digest(entries: Mapping[str, Entry], sums: Iterable[tuple[str, int]]) -> str:
    """`sums` has each piece's, with its tensor's key."""
    totals = dict.fromkeys(entries, 0)
    for key, total in sums:
        totals[key] = (totals[key] + total) % 2**64
    lines = (
        f"{key} {list(shape)} {dtype} {totals[key]}\n" for key, (shape, dtype) in sorted(entries.items())
    )
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:32]


def _factors(dim: int, first: int, count: int) -> NDArray[np.uint64]:
    """SplitMix64 of each index, made odd. Each dim has a range of its own."""
    first += dim << 48 | 1 << 47
    x: NDArray[np.uint64] = np.arange(first, first + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    x ^= x >> np.uint64(31)
    x |= np.uint64(1)
    return x
