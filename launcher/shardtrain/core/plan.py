"""What a plain model says about itself so that it can be split."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from shardtrain.core.errors import Refusal, suggest

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Style:
    kind: Literal["column", "row", "vocabulary", "inside"]
    heads: int | None = None
    fused: int = 1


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
        return [name for pattern in self.blocks for name in _modules_matching(pattern, model)]

    def styles(self, model: "nn.Module") -> dict[str, Style]:
        return {
            name: style
            for pattern, style in self.tensor.items()
            for name in _modules_matching(pattern, model)
        }


def _modules_matching(pattern: str, model: "nn.Module") -> Iterable[str]:
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    expression = re.compile(re.escape(pattern).replace(r"\*", r"[^.]*"))
    matches = [name for name in names if expression.fullmatch(name)]
    if not matches:
        raise Refusal(
            f"The Plan of {type(model).__name__} names {pattern}, which matches no module. "
            + suggest(pattern, names)
        )
    return matches
