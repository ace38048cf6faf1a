"""The geometry of flat buckets. Nothing here allocates."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import nn

from shardtrain.core.layout import Layout
from shardtrain.core.mesh import Mesh

# Matmul kernels want their operands on 128-byte boundaries.
_ALIGNMENT = 64


def pack(
    parameters: Iterable[nn.Parameter], kind: Callable[[nn.Parameter], Hashable], bucket_size: int
) -> list[list[nn.Parameter]]:
    """Fills buckets in order, each with parameters of one kind.

    Sizes are logical ones, so that all the ranks of a tensor group form the same buckets.
    """
    buckets: list[list[nn.Parameter]] = []
    filling: dict[Hashable, tuple[list[nn.Parameter], int]] = {}
    for parameter in parameters:
        key, size = kind(parameter), Layout.of(parameter).numel
        bucket, used = filling.get(key, ([], 0))
        if not bucket or used + size > bucket_size:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(parameter)
        filling[key] = bucket, used + size
    return buckets


class Partition:
    """Lays tensors end to end, and cuts the result between the shard ranks on row boundaries."""

    def __init__(self, layouts: Sequence[Layout], mesh: Mesh) -> None:
        self.layouts = layouts
        self._starts: list[int] = []
        self.numel = 0
        for layout in layouts:
            self._starts.append(-(-self.numel // _ALIGNMENT) * _ALIGNMENT)
            self.numel = self._starts[-1] + layout.local_numel
        inner = (self._nearest_row(self.numel * r // mesh.shard.size) for r in range(1, mesh.shard.size))
        self.cuts = [0, *inner, self.numel]
        self.owned = slice(*self.cuts[mesh.shard.rank : mesh.shard.rank + 2])
        self.owned_numel = self.owned.stop - self.owned.start
        self.owned_rows = [
            slice(self._row_at(index, self.owned.start), self._row_at(index, self.owned.stop))
            for index in range(len(layouts))
        ]
        self.owned_layouts = [
            replace(
                layout.rows(rows.start, rows.stop),
                counts=layout.counts and mesh.replica.rank == 0,
                axes=(mesh.shard, mesh.tensor),
            )
            for layout, rows in zip(layouts, self.owned_rows, strict=True)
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

    def _row_size(self, index: int) -> int:
        return torch.Size(self.layouts[index].local_shape[1:]).numel()

    def _row_at(self, index: int, position: int) -> int:
        row = round((position - self._starts[index]) / max(self._row_size(index), 1))
        return min(max(row, 0), self.layouts[index].local_shape[0])

    def _nearest_row(self, position: int) -> int:
        index = bisect_right(self._starts, position) - 1
        return self._starts[index] + self._row_at(index, position) * self._row_size(index)
