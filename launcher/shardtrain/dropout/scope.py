"""Where a forward pass is, which is all that a mask depends on."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F

from shardtrain.core.axis import Axis
from shardtrain.core.seeds import derive_seed

LOW_HALF = 2**32 - 1


@dataclass(frozen=True)
class Pass:
    """What stays the same through the forward pass of one micro-batch."""

    seed: int
    position: int
    """Of the global batch in the run."""
    tokens: torch.Tensor
    """[B, T]: 32 bits for each token."""
    samples: torch.Tensor
    """[B]: 32 bits for each row's first sample."""
    rows_are_samples: bool
    in_attention: bool
    tensor: Axis
    sequence: Axis
    replacements: Mapping[str, Callable[..., Any]]
    """For functions of torch.nn.functional."""


@dataclass
class Scope:
    """One call of a block, or what lies outside all blocks."""

    of: Pass
    path: tuple[str | int, ...] = ()
    is_sequence_first: bool = False
    """Whether it has layers that take [T, B, ...], as torch's own do by default."""
    tables: tuple[torch.Tensor, ...] = ()
    """What all samples share, such as DeBERTa's relative positions."""
    num_sites: int = 0
    num_attended: int = 0
    """Attention may go through the tokens in several calls, as it does with documents. They are one site."""
    first_column: int = 0
    """Between a column layer and its row layer, where this rank's features begin."""
    by_head: bool = False
    """Whether those features are this rank's attention heads."""
    calls: Counter[str] = field(default_factory=Counter)

    def site(self) -> int:
        return derive_seed(self.of.seed, "dropout", *self.path, self.num_sites) & LOW_HALF


_current: Scope | None = None


def current() -> Scope | None:
    return _current


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    global _current
    outer, _current = _current, scope
    try:
        with nullcontext() if outer else replaced(scope.of.replacements):
            yield
    finally:
        _current = outer


@contextmanager
def replaced(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """A TorchFunctionMode could do the same, but it would slow down every other operation."""
    before = {name: getattr(F, name) for name in functions}
    vars(F).update(functions)
    try:
        yield
    finally:
        vars(F).update(before)


def replaying() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A `context_fn` for torch's checkpoint, under which a recomputed block draws what it drew at first."""
    again = entered(replace(_current, calls=_current.calls.copy())) if _current else nullcontext()
    return nullcontext(), again
