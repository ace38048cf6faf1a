"""Which part of a logical tensor a rank holds."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, product
from typing import ClassVar, NamedTuple, TypeVar

import torch

from shardtrain.core.axis import Axis

TensorT = TypeVar("TensorT", bound=torch.Tensor)
_ATTRIBUTE = "shardtrain_layout"
BAND_ELEMENTS = 2**26
"""How much of a frozen weight is read at once. An 8B model's table of tokens would take 2 GB in fp32."""


class Rectangle(NamedTuple):
    """One block of elements, as an index into the logical tensor and into the local one."""

    logical: tuple[slice, ...]
    local: tuple[slice | None, ...]


@dataclass(frozen=True)
class Layout:
    """A tensor's logical name and shape, and the rectangles of it that this rank holds.

    The local tensor is dense: along each dim it has the indices of `spans[dim]`, one range after
    another. A logical scalar is held as a vector of one element, or of none.
    """

    is_packed: ClassVar[bool] = False
    """Whether the local tensor holds bytes, in which a row's elements are quantized."""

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
    by_expert: bool = False
    """Whether dim 0 numbers a mixture's experts. The last of `axes` is then the expert axis."""
    window: range | None = None
    """For a stack that ZeRO has cut: the rows held, counting through the matrices of `spans` end to end.

    The local tensor then has the first two dims merged. Cutting only between experts would leave most
    ranks with nothing.
    """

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

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        shape = tuple(sum(map(len, spans)) for spans in self.spans)
        return shape if self.window is None else (len(self.window), *shape[2:])

    @property
    def is_stack(self) -> bool:
        """Whether the tensor holds one matrix for each expert."""
        return self.by_expert and len(self.shape) == 3

    def unsplit(self) -> "Layout":
        """The layout of a rank that holds the whole tensor."""
        return replace(Layout.whole(self.name, self.shape), by_expert=self.by_expert)

    def in_rows(self) -> "Layout":
        """The same elements, with the rows of a stack's matrices as the first local dim."""
        if not self.is_stack or self.window is not None:
            return self
        return replace(self, window=range(math.prod(self.local_shape[:2])))

    def experts(self) -> Iterator[tuple[int, "Layout", slice]]:
        """Each expert of `spans`: its number, the layout of its matrix, and its rows in `in_rows()`."""
        window, height = self.in_rows().window, sum(map(len, self.spans[1]))
        assert window is not None
        matrix = replace(
            self,
            shape=self.shape[1:],
            spans=self.spans[1:],
            axes=self.axes[:-1],
            by_expert=False,
            window=None,
        )
        for place, expert in enumerate(chain(*self.spans[0])):
            top = place * height
            start, stop = (min(max(row - top, 0), height) for row in (window.start, window.stop))
            first = max(top - window.start, 0)
            yield expert, matrix.rows(start, stop), slice(first, first + stop - start)

    @cached_property
    def local_numel(self) -> int:
        return math.prod(self.local_shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def rectangles(self) -> Iterator[Rectangle]:
        """The blocks held here, leaving out empty ones."""
        if self.window is None:
            for sides in product(*map(_placed, self.spans)):
                yield Rectangle(*zip(*sides, strict=True))
            return
        for expert, matrix, held in self.experts():
            for logical, (rows, *columns) in matrix.rectangles():
                assert rows is not None
                rows = slice(held.start + rows.start, held.start + rows.stop)
                yield Rectangle((slice(expert, expert + 1), *logical), (None, rows, *columns))

    def select(self, dim: int, spans: Iterable[range]) -> "Layout":
        """A layout that holds the logical indices `spans` along `dim`, in place of those held now."""
        selected = list(self.spans)
        selected[dim] = tuple(spans)
        return replace(self, spans=tuple(selected))

    def rows(self, start: int, stop: int) -> "Layout":
        """The layout of `local[start:stop]`."""
        if self.window is not None:
            return replace(self, window=self.window[start:stop])
        return self.select(
            0,
            (
                range(logical.start, logical.stop)[max(start - local.start, 0) : stop - local.start]
                for logical, local in _placed(self.spans[0])
                if start < local.stop and local.start < stop
            ),
        )

    def bands(self) -> Iterator[tuple[slice, "Layout"]]:
        """Runs of local rows with their layouts, each small enough to be read in fp32."""
        height = self.local_shape[0]
        step = max(BAND_ELEMENTS * height // max(self.local_numel, 1), 1)
        for start in range(0, height, step):
            yield slice(start, start + step), self.rows(start, start + step)

    def without(self, dim: int) -> "Layout":
        """The layout of a sum or mean along `dim`. The rank that holds index 0 has the copy that counts."""
        dim %= len(self.spans)
        leads, window = any(0 in span for span in self.spans[dim]), self.window
        if window is not None and dim < 2:
            # Every rank then keeps the sums of all the experts in `spans`, also where it has no rows.
            leads, window = leads and 0 in window, None
        reduced = replace(
            self,
            shape=self.shape[:dim] + self.shape[dim + 1 :],
            spans=self.spans[:dim] + self.spans[dim + 1 :] or ((range(1),),),
            counts=self.counts and leads,
            repeats=self.repeats or not leads,
            window=window,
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
        totals = [partial for _, partial in partials]
        by_axes: dict[tuple[tuple[Axis, ...], torch.dtype], list[int]] = {}
        for index, (layout, partial) in enumerate(partials):
            if axes := tuple(axis for axis in layout.axes if axis.size > 1):
                by_axes.setdefault((axes, partial.dtype), []).append(index)
        for (axes, _), indices in by_axes.items():
            parts = [torch.zeros_like(totals[i]) if partials[i][0].repeats else totals[i] for i in indices]
            flat = torch.cat([part.flatten() for part in parts])
            for axis in axes:
                if torch.are_deterministic_algorithms_enabled():
                    # In a fixed order, no sum depends on which others travel with it.
                    axis.all_reduce_in_order(flat)
                else:
                    axis.all_reduce(flat)
            sums = flat.split([part.numel() for part in parts])
            for index, part, total in zip(indices, parts, sums, strict=True):
                totals[index] = total.view(part.shape).clone()
        return totals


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
