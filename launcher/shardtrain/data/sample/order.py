"""A shuffle that is computed one index at a time, with no table."""

import hashlib

from shardtrain.core.seeds import derive_seed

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
