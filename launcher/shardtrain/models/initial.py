"""Initial weights that depend on the seed and the name alone, whatever the layout."""

import math
from collections.abc import Callable

import torch

from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.seeds import derive_seed

# Rows are drawn in bands with a seed each, so that a rank draws little more than it keeps.
_BAND_ELEMENTS = 2**18


def seeded_weights(distribution: Callable[[str], tuple[float, float]], seed: int) -> WeightSource:
    """`distribution` gives the mean and standard deviation of the parameter with a name."""

    def draw(layout: Layout) -> torch.Tensor:
        mean, std = distribution(layout.name)
        local = torch.full(layout.local_shape, mean)
        if not std:
            return local
        row_shape = layout.shape[1:]
        height = max(_BAND_ELEMENTS // max(math.prod(row_shape), 1), 1)
        for (rows, *columns), place in layout.rectangles():
            for top in range(rows.start - rows.start % height, rows.stop, height):
                generator = torch.Generator().manual_seed(derive_seed(seed, layout.name, top))
                band = torch.empty(height, *row_shape).normal_(mean, std, generator=generator)
                kept = band[max(rows.start - top, 0) : rows.stop - top, *columns]
                at = max(top - rows.start, 0)
                local[place][at : at + len(kept)] = kept
        return local

    return draw
