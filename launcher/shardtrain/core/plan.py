"""What a plain model says about itself so that it can be split."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from shardtrain.core.errors import Refusal, nearest, suggest

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Style:
    """How one module splits over the tensor ranks. `Plan` makes the first four kinds.

    The others appear in Plans that are derived from a model:
    - "region" holds column layers and a row layer. Its input enters once, for all of them.
    - "experts" holds stacks of column and row weights, and its outputs are summed.
    - "gathered" is a Linear whose outputs are split and joined again, which suits any Linear.
    - "across" is a norm in a region that needs all heads at once.
    - "whole" needs every position, so sequence parallelism joins them around it.
    """

    kind: Literal["column", "row", "vocabulary", "inside", "region", "experts", "gathered", "across", "whole"]
    heads: int | None = None
    fused: int | tuple[int, ...] = 1
    """The number of equal parts in one matrix, or the heads of each part if they differ."""
    acts_as: Literal["linear", "transposed", "embedding"] | None = None
    """The standard layer that a module of another class acts as. "transposed" has an [in, out] weight."""
    weights: Mapping[str, tuple[int, "Style"]] = field(default_factory=dict, hash=False)
    """For a region or experts: the dim along which each named parameter is split, and how."""
    resize: Callable[["nn.Module", int], None] | None = None
    """Given the module and the number of ranks, corrects the sizes that its forward pass relies on."""

    def spans(self, name: str, size: int, ranks: int, rank: int) -> list[range]:
        """A rank's indices along the split dim: one span in each of the fused parts."""
        from shardtrain.core.layout import even_split

        parts = self.fused
        if isinstance(parts, int):
            if self.heads is None and size // parts < ranks:
                raise Refusal(
                    f"{name} has {size // parts} features, too few for parallel.tp={ranks}. "
                    f"Use parallel.tp={size // parts} or less."
                )
            parts = (self.heads or size // parts,) * parts
        if size % sum(parts):
            raise Refusal(
                f"The Plan gives {name} {len(parts)} × {parts[0]} heads, but it has {size} features."
            )
        width, start, spans = size // sum(parts), 0, []
        for heads in parts:
            if self.heads is not None and heads % ranks and ranks % heads:
                raise uneven_heads(name, heads, ranks)
            owners = min(ranks, heads)
            mine = even_split(heads, owners, rank * owners // ranks)
            spans.append(range(start + mine.start * width, start + mine.stop * width))
            start += heads * width
        return spans


@dataclass(frozen=True)
class OwnForward:
    """Marks a model whose own forward must call the blocks, as they need more than each other's outputs."""

    before: Sequence[str] = ()
    """The modules with weights that run before the first block."""
    after: Sequence[str] = ()
    handed_on: Mapping[str, tuple[bool, ...]] = field(default_factory=dict)
    """For each block that returns a sequence, which of its items the next block needs."""


@dataclass(frozen=True)
class Plan:
    """Returned by a model's `plan()` method. In names, `*` stands for one part between dots.

    `blocks` are the modules whose composition is the model's forward pass, in order. Each returns a
    float tensor, or a tuple of them, which the next takes as its first arguments. `tensor` gives the
    tensor-parallel style of layers inside them. Tied weights need no entry: they are the parameters
    that several modules share.
    """

    blocks: Sequence[str]
    tensor: Mapping[str, Style] = field(default_factory=dict)
    own_forward: OwnForward | None = None

    @staticmethod
    def column(*, heads: int | None = None, fused: int = 1) -> Style:
        """Splits a Linear's outputs, keeping `heads` whole. `fused=3` is for Q, K and V in one matrix."""
        return Style("column", heads, fused)

    @staticmethod
    def row(*, heads: int | None = None) -> Style:
        """Splits a Linear's inputs to match the column layers before it, and sums its outputs."""
        return Style("row", heads)

    @staticmethod
    def vocabulary() -> Style:
        """Splits an Embedding, or the Linear that gives the logits, by token."""
        return Style("vocabulary")

    @staticmethod
    def inside() -> Style:
        """Marks a module that stays whole but acts between a column and a row layer, like a QK norm."""
        return Style("inside")

    @staticmethod
    def of(model: "nn.Module") -> "Plan | None":
        describe = getattr(type(model), "plan", None)
        plan = describe(model) if callable(describe) else None
        return plan if isinstance(plan, Plan) else None

    def block_names(self, model: "nn.Module") -> list[str]:
        return [name for _, name in _modules_matching(self.blocks, model)]

    def sections(self, model: "nn.Module") -> list[list[str]]:
        """The groups of modules that a pipeline deals out to its stages, in order."""
        sections = [[name] for name in self.block_names(model)]
        if self.own_forward is not None and sections:
            sections[0][:0] = self.own_forward.before
            if self.own_forward.after:
                sections.append(list(self.own_forward.after))
        return sections

    def styles(self, model: "nn.Module") -> dict[str, Style]:
        return {name: self.tensor[pattern] for pattern, name in _modules_matching(self.tensor, model)}


def uneven_heads(name: str, heads: int, tp: int) -> Refusal:
    fitting = nearest(tp, lambda n: heads % n == 0)
    return Refusal(
        f"parallel.tp={tp} does not divide the {heads} heads of {name}. Try parallel.tp={fitting}."
    )


def _modules_matching(patterns: Iterable[str], model: "nn.Module") -> Iterable[tuple[str, str]]:
    """Each pattern with each name that it matches."""
    names = dict.fromkeys(name for name, _ in model.named_modules(remove_duplicate=False) if name)
    for pattern in patterns:
        expression = re.escape(pattern).replace(r"\*", r"[^.]*")
        matches = [pattern] if pattern in names else list(filter(re.compile(expression).fullmatch, names))
        if not matches:
            raise Refusal(
                f"The Plan of {type(model).__name__} names {pattern}, which matches no module. "
                + suggest(pattern, list(names))
            )
        yield from ((pattern, name) for name in matches)
