"""The order in which a run takes its samples, computed one index at a time and with no table."""

import bisect
import hashlib
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.seeds import derive_seed
from shardtrain.data.sample.interleaving import Interleaving
from shardtrain.data.sample.samples import Samples
from shardtrain.data.store.splits import Records

_ROUNDS = 8
_WORD = 2**64 - 1


class Permutation:
    """A Feistel network with cycle walking: it is applied again until the result is below `size`."""

    def __init__(self, size: int, seed: int) -> None:
        self._size = size
        # A network on very few bits reaches only some of the orders.
        self._half = max(((size - 1).bit_length() + 1) // 2, 3)
        digest = hashlib.blake2b(str(seed).encode(), digest_size=8 * _ROUNDS).digest()
        self._keys = [int.from_bytes(digest[8 * n : 8 * n + 8], "little") for n in range(_ROUNDS)]

    def __call__(self, index: int) -> int:
        half = self._half
        while True:
            left, right = divmod(index, 1 << half)
            for key in self._keys:
                mixed = (right ^ key) * 0xBF58476D1CE4E5B9 & _WORD
                mixed = (mixed ^ mixed >> 29) * 0x94D049BB133111EB & _WORD
                left, right = right, left ^ mixed >> 64 - half
            index = left << half | right
            if index < self._size:
                return index


class EpochOrder:
    """From a place in an endless stream to the index of its sample. Each epoch has its own shuffle."""

    def __init__(self, size: int, seed: int, shuffle: bool) -> None:
        self._size, self._seed, self._shuffle = size, seed, shuffle
        self._latest: tuple[int, Permutation] | None = None

    def __call__(self, number: int) -> int:
        epoch, index = divmod(number, self._size)
        if not self._shuffle:
            return index
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, Permutation(self._size, derive_seed(self._seed, "order", epoch))
        return self._latest[1](index)


class MixedOrder:
    """Each part of a corpus goes through its own epochs, at the pace that its share sets."""

    def __init__(self, samples: Samples, seed: int, shuffle: bool) -> None:
        self._samples, self._interleaving = samples, Interleaving(samples.shares, seed)
        self._firsts = dict(zip(samples.splits, samples.firsts, strict=False))
        self._orders = {
            name: EpochOrder(len(split), derive_seed(seed, "source", name) if name else seed, shuffle)
            for name, split in samples.splits.items()
        }

    def __call__(self, number: int) -> int:
        name, number = self._interleaving.place(number)
        return self._firsts[name] + self._orders[name](number)

    def samples_holding(self, num_targets: int) -> int:
        """The fewest samples from the start of the stream that have this many targets."""
        splits = self._samples.splits
        counts = {name: split.target_counts() for name, split in splits.items() if isinstance(split, Records)}
        per_epoch = {name: int(each.sum()) for name, each in counts.items()}

        @cache
        def running_totals(name: str, epoch: int) -> NDArray[np.int64]:
            size = len(splits[name])
            numbers = range(epoch * size, (epoch + 1) * size)
            return np.append(0, counts[name][np.fromiter(map(self._orders[name], numbers), int)].cumsum())

        def is_enough(count: int) -> bool:
            taken = self._interleaving.counts(count)
            missing = num_targets - self._samples.seq_len * sum(taken[n] for n in taken if n not in counts)
            begun = {name: divmod(taken[name], len(splits[name])) for name in counts}
            missing -= sum(epochs * per_epoch[name] for name, (epochs, _) in begun.items())
            # Putting an epoch in order is slow, and matters only near the answer.
            if 0 < missing <= sum(per_epoch.values()):
                missing -= sum(int(running_totals(n, epoch)[rest]) for n, (epoch, rest) in begun.items())
            return missing <= 0

        enough = 1
        while not is_enough(enough):
            enough *= 2
        return bisect.bisect_left(range(enough), True, enough // 2, key=is_enough)
