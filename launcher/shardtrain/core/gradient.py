"""A parameter's gradient that is computed only when there is a place to write it."""

from dataclasses import dataclass
from typing import Protocol

import torch

_SLAB = 2**18


class Gradient(Protocol):
    def write(self, into: torch.Tensor, *, add: bool) -> None: ...


@dataclass(frozen=True)
class Dense:
    values: torch.Tensor

    def write(self, into: torch.Tensor, *, add: bool) -> None:
        if not add:
            into.copy_(self.values)
        elif into.dtype == self.values.dtype or not into.is_cpu:
            into.add_(self.values)
        else:
            # On a CPU, torch would first widen the whole operand into a fresh buffer.
            for part, values in zip(
                into.view(-1).split(_SLAB), self.values.reshape(-1).split(_SLAB), strict=True
            ):
                part.add_(values)


@dataclass(frozen=True)
class Product:
    """A Linear's: the transpose of `output_grads` [N, out] times `inputs` [N, in]."""

    output_grads: torch.Tensor
    inputs: torch.Tensor

    def write(self, into: torch.Tensor, *, add: bool) -> None:
        if into.dtype == self.inputs.dtype:
            into.addmm_(self.output_grads.T, self.inputs, beta=int(add))
        else:
            Dense(self.output_grads.T @ self.inputs).write(into, add=add)


@dataclass(frozen=True)
class Rows:
    """An Embedding's: `output_grads` [N, C] belong to the rows `ids` [N], and all others are zero."""

    output_grads: torch.Tensor
    ids: torch.Tensor

    def write(self, into: torch.Tensor, *, add: bool) -> None:
        # Each row's sum is formed first, in fp32. Its repeats then add exact zeros, in whatever order.
        rows = self.ids.sort().values
        places = torch.searchsorted(rows, self.ids)
        sums = torch.ops.aten.embedding_dense_backward(
            self.output_grads.float(), places, len(rows), -1, False
        )
        if not add:
            into.zero_()
        into.index_add_(0, rows, sums.to(self.output_grads.dtype).to(into.dtype))


def is_unsaved(output: torch.Tensor) -> bool:
    """Whether the node that made it says that backward does not need it, so that it may be overwritten."""
    return getattr(output.grad_fn, "output_is_unsaved", False)
