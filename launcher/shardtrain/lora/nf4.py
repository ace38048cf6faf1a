"""Which bytes of an NF4 weight a rank holds, and how they are made from its values.

Blocks run over the whole weight, row after row, so a rank's columns may start inside one. Each of its rows
carries the scales that it needs. ZeRO can then cut between any two rows, as it does for other weights.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar

import torch

from shardtrain.core.layout import BAND_ELEMENTS, Layout, WeightSource
from shardtrain.ops import nf4

# Packing takes several passes, so it works on about this many codes at a time.
_IN_CACHE = 2**20


@dataclass(frozen=True)
class PackedLayout(Layout):
    """The local tensor has bytes along its last dim, as ops/nf4.py packs a row."""

    is_packed: ClassVar[bool] = True
    transposed: bool = False
    """Whether the model has this matrix transposed. bitsandbytes quantizes a Conv1D as a Linear."""

    @classmethod
    def packing(cls, layout: Layout, transposed: bool) -> "PackedLayout":
        if transposed:
            layout = replace(layout, shape=layout.shape[::-1], spans=layout.spans[::-1])
        return cls(**{key.name: getattr(layout, key.name) for key in fields(Layout)}, transposed=transposed)

    @cached_property
    def width(self) -> int:
        return sum(map(len, self.spans[-1]))

    @cached_property
    def group(self) -> int:
        """The most neighbours in a local row that always lie in one block."""
        edges = (edge for span in self.spans[-1] for edge in (span.start, span.stop))
        return math.gcd(nf4.BLOCK, self.shape[-1], *edges)

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return *super().local_shape[:-1], nf4.row_bytes(self.width, self.group)


def packing(source: WeightSource) -> WeightSource:
    """Extends `source` to packed layouts."""
    return lambda layout: _packed(layout, source) if isinstance(layout, PackedLayout) else source(layout)


def rounded(weight: torch.Tensor, transposed: bool) -> torch.Tensor:
    """The fp32 values that a whole weight has once it is quantized."""
    layout = PackedLayout.packing(Layout.whole("", weight.shape), transposed)
    packed = _packed(layout, lambda band: band.take(weight))
    values = nf4.dequantize(packed, layout.width, layout.group, torch.float32)
    return values.T.contiguous() if transposed else values


def _packed(layout: PackedLayout, source: WeightSource) -> torch.Tensor:
    """Rows are numbered through all of a stack's matrices."""
    *leading, length = layout.shape
    height, num_bytes = math.prod(leading), layout.local_shape[-1]
    one_column = Layout("", (*leading, 1), (*layout.spans[:-1], (range(1),)), window=layout.window)
    rows = (
        replace(one_column, by_expert=layout.by_expert).take(torch.arange(height).view(*leading, 1)).view(-1)
    )
    groups = torch.cat([torch.arange(span.start, span.stop, layout.group) for span in layout.spans[-1]])
    packed = torch.empty(len(rows), num_bytes, dtype=torch.uint8)
    # After this many rows, a block starts with a row again.
    period = nf4.BLOCK // math.gcd(nf4.BLOCK, length)
    bands = rows // (period * max(BAND_ELEMENTS // (period * length), 1))
    for band in bands.unique():
        (places,) = (bands == band).nonzero(as_tuple=True)
        first, last = map(int, rows[places].aminmax())
        top, bottom = first - first % period, min(last - last % period + period, height)
        codes, scales = nf4.quantize(_read_rows(layout, source, top, bottom).flatten())
        for some in places.split(max(_IN_CACHE // length, 1)):
            own = rows[some] - top
            whole = codes.view(-1, length).index_select(0, own)
            part = torch.cat([whole[:, span.start : span.stop] for span in layout.spans[-1]], dim=1)
            packed[some] = nf4.pack(part, scales[(own[:, None] * length + groups) // nf4.BLOCK])
    return packed.view(layout.local_shape)


def _read_rows(layout: PackedLayout, source: WeightSource, top: int, bottom: int) -> torch.Tensor:
    if layout.transposed:
        return source(Layout.whole(layout.name, layout.shape[::-1]).select(1, [range(top, bottom)])).T
    whole = replace(Layout.whole(layout.name, layout.shape), by_expert=len(layout.shape) == 3)
    return source(whole.in_rows().rows(top, bottom))
