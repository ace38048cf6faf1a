"""The geometry of flat buckets. Nothing here allocates."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace

import torch

from shardtrain.core.layout import Layout
from shardtrain.core.mesh import Mesh

# Matmul kernels want their operands on 128-byte boundaries.
_ALIGNMENT = 64
# The share of a bucket that may be padding, to make its shards equal.
_MOST_PADDING = 1 / 16


def row_size(layout: Layout) -> int:
    return max(math.prod(layout.in_rows().local_shape[1:]), 1)


class Partition:
    """Lays tensors end to end, and cuts the result between the shard ranks on row boundaries.

    NCCL's fastest collectives need equal shards. A bucket with too few rows for that gets uneven ones.
    With `owners`, each tensor lies whole in the shard of the rank that they name.
    """

    def __init__(self, layouts: Sequence[Layout], mesh: Mesh, owners: Sequence[int] = ()) -> None:
        mesh = mesh.holding(layouts[0])
        self.layouts, shards = layouts, mesh.shard.size
        self._in_rows = [layout.in_rows() for layout in layouts]
        self._row_sizes = list(map(row_size, layouts))
        # If a tensor's start and the length of a shard are both multiples of its row, no cut splits a row.
        alignments = [math.lcm(size, _ALIGNMENT) for size in self._row_sizes]
        even_starts, even_end = _lay_out(layouts, alignments)
        shard_size = _round_up(-(-even_end // shards), math.lcm(*alignments))
        self._starts, self.numel = _lay_out(layouts, [_ALIGNMENT] * len(layouts))
        if owners:
            order = sorted(range(len(layouts)), key=owners.__getitem__)
            starts, self.numel = _lay_out([layouts[index] for index in order], [_ALIGNMENT] * len(layouts))
            self._starts = [start for _, start in sorted(zip(order, starts, strict=True))]
            firsts = (bisect_left(sorted(owners), rank) for rank in range(shards + 1))
            self.cuts = [[*starts, self.numel][first] for first in firsts]
        elif shards > 1 and shards * shard_size <= (1 + _MOST_PADDING) * self.numel:
            self._starts, self.numel = even_starts, shards * shard_size
            self.cuts = [rank * shard_size for rank in range(shards + 1)]
        else:
            inner = (self._nearest_row(self.numel * rank // shards) for rank in range(1, shards))
            self.cuts = [0, *inner, self.numel]
        self.owned = slice(*self.cuts[mesh.shard.rank : mesh.shard.rank + 2])
        self.owned_numel = self.owned.stop - self.owned.start
        self._owned_rows = [
            slice(self._row_at(index, self.owned.start), self._row_at(index, self.owned.stop))
            for index in range(len(layouts))
        ]
        self.owned_layouts = [
            replace(
                layout.in_rows().rows(rows.start, rows.stop) if shards > 1 else layout,
                counts=layout.counts and mesh.replica.rank == 0,
                axes=(mesh.shard, mesh.tensor, *[mesh.expert] * layout.by_expert),
            )
            for layout, rows in zip(layouts, self._owned_rows, strict=True)
        ]

    def view(self, flat: torch.Tensor, index: int) -> torch.Tensor:
        """One tensor in a buffer as long as the bucket."""
        layout, start = self.layouts[index], self._starts[index]
        return flat[start : start + layout.local_numel].view(layout.local_shape if layout.shape else ())

    def owned_views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """This rank's rows of each tensor, in a buffer as long as the owned range."""
        return [
            flat[max(start - self.owned.start, 0) :][: layout.local_numel].view(layout.local_shape)
            for layout, start in zip(self.owned_layouts, self._starts, strict=True)
        ]

    def owned_part(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        """This rank's rows of a tensor that has all of them."""
        rows = tensor.reshape(self._in_rows[index].local_shape)[self._owned_rows[index]]
        return rows.reshape(self.owned_layouts[index].local_shape)

    def filled_before(self, position: int) -> int:
        """How many of the first `position` elements are not padding."""
        pairs = zip(self._starts, self.layouts, strict=True)
        return sum(min(max(position - start, 0), layout.local_numel) for start, layout in pairs)

    def _row_at(self, index: int, position: int) -> int:
        row = round((position - self._starts[index]) / self._row_sizes[index])
        return min(max(row, 0), self._in_rows[index].local_shape[0])

    def _nearest_row(self, position: int) -> int:
        index = bisect_right(self._starts, position) - 1
        rows_before = self._row_at(index, position) * self._row_sizes[index]
        return self._starts[index] + min(rows_before, self.layouts[index].local_numel)


def _lay_out(layouts: Sequence[Layout], alignments: Sequence[int]) -> tuple[list[int], int]:
    """Where each tensor starts, and where the last one ends."""
    starts, end = [], 0
    for layout, alignment in zip(layouts, alignments, strict=True):
        starts.append(_round_up(end, alignment))
        end = starts[-1] + layout.local_numel
    return starts, end


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
