"""Which part of a logical tensor a rank holds."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, product
from typing import NamedTuple, TypeVar

import torch

from shardtrain.core.axis import Axis

TensorT = TypeVar("TensorT", bound=torch.Tensor)
_ATTRIBUTE = "shardtrain_layout"


class Rectangle(NamedTuple):
    """One block of elements, as an index into the logical tensor and into the local one."""

    logical: tuple[slice, ...]
    local: tuple[slice, ...]


@dataclass(frozen=True)
class Layout:
    """A tensor's logical name and shape, and the rectangles of it that this rank holds.

    The local tensor is dense: along each dim it has the indices of `spans[dim]`, one range after
    another. A logical scalar is held as a vector of one element, or of none.
    """

    name: str
    shape: tuple[int, ...]
    spans: tuple[tuple[range, ...], ...]
    counts: bool = True
    """Whether statistics and checkpoints use this rank's copy, of all the copies of these elements."""
    repeats: bool = False
    """Whether another rank of `axes` holds the same elements, and adds them to sums in place of this one."""
    axes: tuple[Axis, ...] = field(default=(), compare=False, repr=False)
    """The ranks that together hold one whole tensor."""
    partial_over: tuple[Axis, ...] = field(default=(), compare=False, repr=False)
    """The ranks, apart from the data axis, over which the gradients of these elements must be summed."""

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> "Layout":
        return cls(name, tuple(shape), tuple((range(size),) for size in shape or (1,)))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        """The layout attached to `tensor`. A tensor with none is taken to be whole."""
        return getattr(tensor, _ATTRIBUTE, None) or cls.whole("", tensor.shape)

    def attach(self, tensor: TensorT) -> TensorT:
        setattr(tensor, _ATTRIBUTE, self)
        return tensor

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, spans)) for spans in self.spans)

    @property
    def local_numel(self) -> int:
        return math.prod(self.local_shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def rectangles(self) -> Iterator[Rectangle]:
        """The blocks held here, leaving out empty ones."""
        for sides in product(*map(_placed, self.spans)):
            logical, local = zip(*sides, strict=True)
            yield Rectangle(logical, local)

    def select(self, dim: int, spans: Iterable[range]) -> "Layout":
        """A layout that holds the logical indices `spans` along `dim`, in place of those held now."""
        selected = list(self.spans)
        selected[dim] = tuple(spans)
        return replace(self, spans=tuple(selected))

    def rows(self, start: int, stop: int) -> "Layout":
        """The layout of `local[start:stop]`."""
        return self.select(
            0,
            (
                range(logical.start, logical.stop)[max(start - local.start, 0) : stop - local.start]
                for logical, local in _placed(self.spans[0])
                if start < local.stop and local.start < stop
            ),
        )

    def without(self, dim: int) -> "Layout":
        """The layout of a sum or mean along `dim`. The rank that holds index 0 has the copy that counts."""
        dim %= len(self.spans)
        leads = any(0 in span for span in self.spans[dim])
        reduced = replace(
            self,
            shape=self.shape[:dim] + self.shape[dim + 1 :],
            spans=self.spans[:dim] + self.spans[dim + 1 :] or ((range(1),),),
            counts=self.counts and leads,
            repeats=self.repeats or not leads,
        )
        return reduced if self.local_numel else reduced.rows(0, 0)

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """A copy of this rank's part of the logical tensor."""
        whole = torch.atleast_1d(whole)
        local = whole.new_empty(self.local_shape)
        for rectangle in self.rectangles():
            local[rectangle.local] = whole[rectangle.logical]
        return local

    def place(self, local: torch.Tensor) -> torch.Tensor:
        """The logical tensor, with `local` in this rank's part and zeros elsewhere."""
        whole, local = local.new_zeros(self.shape or (1,)), torch.atleast_1d(local)
        for rectangle in self.rectangles():
            whole[rectangle.logical] = local[rectangle.local]
        return whole.view(self.shape)

    @staticmethod
    def sum(partials: Sequence[tuple["Layout", torch.Tensor]]) -> list[torch.Tensor]:
        """Adds each partial result over the ranks that hold its tensor, counting every element once.

        `Layout.sum([(layout, local.square().sum())])` gives the squared norm of the logical tensor, and
        `Layout.sum([(layout, layout.place(local))])` gathers it. One call is one collective per axis,
        so pass many at once. Every rank of a pipeline stage must pass the same shapes in the same order.
        """
        axes = dict.fromkeys(axis for layout, _ in partials for axis in layout.axes if axis.size > 1)
        if not axes:
            return [partial for _, partial in partials]
        flat = torch.cat([(torch.zeros_like(p) if layout.repeats else p).flatten() for layout, p in partials])
        for axis in axes:
            axis.all_reduce(flat)
        totals = flat.split([partial.numel() for _, partial in partials])
        return [total.view(p.shape).to(p.dtype) for total, (_, p) in zip(totals, partials, strict=True)]


WeightSource = Callable[[Layout], torch.Tensor]
"""Gives the initial values of just the part of a parameter that a Layout describes."""


def even_split(total: int, parts: int, index: int) -> range:
    """Part `index` of `range(total)`. Earlier parts take the remainder."""
    size, remainder = divmod(total, parts)
    start = index * size + min(index, remainder)
    return range(start, start + size + (index < remainder))


def _placed(spans: tuple[range, ...]) -> list[tuple[slice, slice]]:
    """Each span that is not empty, with the place it takes in the local tensor."""
    ends = accumulate(map(len, spans))
    return [
        (slice(span.start, span.stop), slice(end - len(span), end))
        for span, end in zip(spans, ends, strict=True)
        if span
    ]
