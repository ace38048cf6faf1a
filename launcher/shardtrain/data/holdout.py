"""Chooses the samples that are held out for validation."""

import bisect
import hashlib
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Spread:
    """One sample from each of `count` equal blocks of `total`, or all the other samples. It needs no table.

    The place within a block is scrambled, or data whose classes repeat in a cycle could lose one whole.
    """

    total: int
    count: int
    is_held_out: bool

    def __len__(self) -> int:
        return self.count if self.is_held_out else self.total - self.count

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < len(self):
            raise IndexError(index)
        if self.is_held_out:
            return self._held_out(index)
        # The held-out sample of block n has `_held_out(n) - n` training samples before it.
        return index + bisect.bisect_right(range(self.count), index, key=lambda n: self._held_out(n) - n)

    def _held_out(self, block: int) -> int:
        start, stop = (number * self.total // self.count for number in (block, block + 1))
        return start + int.from_bytes(hashlib.blake2b(b"%d" % block, digest_size=8).digest()) % (stop - start)


def spread_count(total: int, fraction: float, most: int | None) -> int:
    """How many of `total` to hold out. Each side gets one at least, where there are two."""
    return min(max(math.floor(total * fraction + 0.5), 1), most or total, total - 1)


def tail_start(total: int, fraction: float) -> int:
    # From the decimal digits, so that a tenth of 10 is exactly 1.
    return int(total * (1 - Fraction(str(fraction))))


def by_hash(hashes: NDArray[Any], classes: NDArray[Any] | None, fraction: float, most: int | None) -> Mask:
    """Records with equal hashes stay together. Each class gives its share, and keeps a record to train on."""
    _, firsts, group_of, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    strata = [np.arange(len(sizes))]
    if classes is not None and len(np.unique(classes)) <= (most or len(hashes)) // 2:
        strata = _grouped(classes[firsts])
    # Each class's share is rounded, and is one record at least. That must not pass the limit.
    share = min(fraction, ((most or math.inf) - len(strata) + 1) / len(hashes))
    chosen = np.zeros(len(sizes), bool)
    for groups in (groups for groups in strata if len(groups) > 1):
        quota = max(math.floor(sizes[groups].sum() * share + 0.5), 1)
        # A group may pass the quota if none is smaller, but not so far that it costs much of the training.
        small = groups[sizes[groups] <= min(max(quota, sizes[groups].min()), 3 * quota)]
        taken = max(int((sizes[small].cumsum() <= quota).sum()), 1)
        chosen[small[: min(taken, len(groups) - 1)]] = True
    return chosen[group_of]


def by_label(labels: NDArray[Any], fraction: float) -> Mask:
    """Evenly spaced records of each class, or of all in the order of their numbers."""
    chosen = np.zeros(len(labels), bool)
    for group in [np.argsort(labels, kind="stable")] if labels.dtype.kind == "f" else _grouped(labels):
        if count := spread_count(len(group), fraction, None):
            chosen[group[(2 * np.arange(count) + 1) * len(group) // (2 * count)]] = True
    return chosen


def _grouped(values: NDArray[Any]) -> list[NDArray[np.int64]]:
    """The places of each distinct value, in their order."""
    order = np.argsort(values, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(values[order])) + 1)
