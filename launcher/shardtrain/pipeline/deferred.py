"""Weight gradients computed apart from input gradients, for the zero-bubble schedule.

A Linear's weight gradient needs only its input and its output's gradient. Keeping that pair, and not
the graph, means that the weight pass gathers no weights and recomputes nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Owed = list[tuple[nn.Parameter, Callable[[], torch.Tensor]]]


class DeferredGradients:
    def __init__(self, root: nn.Module) -> None:
        self._owed: Owed = []
        for layer in root.modules():
            if type(layer).forward is nn.Linear.forward and isinstance(layer.weight, nn.Parameter):
                layer.forward = partial(self._linear, layer)  # type: ignore[method-assign]

    def keep(self, parameter: nn.Parameter, grad: torch.Tensor) -> None:
        """Holds a gradient that the input pass gave anyway, so that a bucket is filled all at once."""
        self._owed.append((parameter, lambda: grad))

    def take(self) -> Owed:
        """All that is owed since the last call, in the order of the backward pass."""
        owed, self._owed = self._owed, []
        return owed

    @torch.compiler.disable
    def _linear(self, layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
        owe = partial(self._owe, layer.weight)
        output: torch.Tensor = _Linear.apply(x, layer.weight, layer.bias, owe)
        return output

    def _owe(self, weight: nn.Parameter, x: torch.Tensor, grad: torch.Tensor) -> None:
        self._owed.append((weight, lambda: grad.T @ x))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, owe: Any
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.owe = owe
        # Not a view, which a custom function's output must not be if it is edited in place.
        return F.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grads[0]
        needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.size(-1))
        if needs_weight:
            ctx.owe(x.detach().reshape(-1, x.size(-1)), rows)
        return grad @ weight if needs_input else None, None, rows.sum(0) if needs_bias else None, None
