"""Which source each sample of a mixture comes from, computed one sample at a time and with no table."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from shardtrain.core.seeds import derive_seed


@dataclass(frozen=True)
class _Fork:
    """Deals a stream out to two branches, as Bresenham's algorithm spreads the steps of a line."""

    left: "_Fork | str"
    right: "_Fork | str"
    left_weight: int
    weight: int
    phase: int

    def to_left(self, count: int) -> int:
        """How many of the first `count` go left. That is always less than one away from its share."""
        return (count * self.left_weight + self.phase) // self.weight


class Interleaving:
    """The sources are the leaves of a Huffman tree, and each fork is off by less than one sample.

    A fork's error reaches a source scaled by that source's part of the branch. Up a Huffman tree the weights
    grow at least as Fibonacci's numbers do, so the errors add up to less than 5 for any number of sources.
    """

    def __init__(self, shares: Mapping[str, Fraction], seed: int) -> None:
        unit = math.lcm(*(share.denominator for share in shares.values()))
        # Names break the ties, so the order in which the sources are listed does not matter.
        heap: list[tuple[int, str, _Fork | str]] = sorted(
            (int(share * unit), name, name) for name, share in shares.items() if share
        )
        while len(heap) > 1:
            (lighter, name, left), (heavier, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            weight = lighter + heavier
            phase = derive_seed(seed, "mixture", len(heap)) * weight >> 63
            heapq.heappush(heap, (weight, name, _Fork(left, right, lighter, weight, phase)))
        self._root = heap[0][2]

    def place(self, number: int) -> tuple[str, int]:
        """The source of this sample of the stream, and how many samples that source has given before it."""
        node = self._root
        while isinstance(node, _Fork):
            before = node.to_left(number)
            goes_left = node.to_left(number + 1) > before
            node, number = (node.left, before) if goes_left else (node.right, number - before)
        return node, number

    def counts(self, count: int) -> dict[str, int]:
        """How many of the stream's first `count` samples each source gives."""
        counts, waiting = {}, [(self._root, count)]
        while waiting:
            node, count = waiting.pop()
            if isinstance(node, _Fork):
                waiting += (node.left, node.to_left(count)), (node.right, count - node.to_left(count))
            else:
                counts[node] = count
        return counts
