"""Initial weights that depend on the seed and the name alone, whatever the layout."""

import math
from collections.abc import Callable

import torch

from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.seeds import derive_seed

# Rows are drawn in bands with a seed each, so that a rank draws little more than it keeps.
_BAND_ELEMENTS = 2**18
_STD = 0.02


def seeded_weights(distribution: Callable[[str], tuple[float, float]], seed: int) -> WeightSource:
    """`distribution` gives the mean and standard deviation of the parameter with a name."""

    def draw(layout: Layout) -> torch.Tensor:
        mean, std = distribution(layout.name)
        local = torch.full(layout.local_shape, mean)
        row_shape = layout.shape[1:]
        height = max(_BAND_ELEMENTS // max(math.prod(row_shape), 1), 1)
        for (rows, *columns), place in layout.rectangles() if std else ():
            for top in range(rows.start - rows.start % height, rows.stop, height):
                generator = torch.Generator().manual_seed(derive_seed(seed, layout.name, top))
                band = torch.empty(height, *row_shape).normal_(mean, std, generator=generator)
                first, last = max(top, rows.start), min(top + height, rows.stop)
                local[place][first - rows.start : last - rows.start] = band[
                    first - top : last - top, *columns
                ]
        return local

    return draw


def transformer_distribution(name: str, num_layers: int) -> tuple[float, float]:
    """GPT-2's scheme: layers that write to the residual stream start smaller in a deeper model."""
    if name.endswith(".bias"):
        return 0.0, 0.0
    if name.endswith("norm.weight"):
        return 1.0, 0.0
    writes_residual = name.endswith(("attention.output.weight", "mlp.down.weight", "experts.down"))
    return 0.0, _STD / math.sqrt(2 * num_layers) if writes_residual else _STD
