"""Runs one layer's own forward on small tensors on the host, to see what it computes between its parts."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Call(NamedTuple):
    layer: nn.Module
    args: tuple[Any, ...]
    named: dict[str, Any]
    output: Tensor

    @property
    def only_input(self) -> Any:
        return self.args[0] if len(self.args) == 1 and not self.named else None


class StandIn:
    """A copy of a layer in training mode. Its parts that have weights only record their calls."""

    def __init__(self, layer: nn.Module, **parameters: Tensor) -> None:
        self._layer, self._parameters = layer, parameters
        self.parts = {
            n: part for n, part in layer.named_children() if next(part.parameters(), None) is not None
        }
        self.calls: list[Call] = []

    def run(
        self,
        x: Tensor,
        /,
        outputs: Callable[[int], Tensor] | None = None,
        pair_at: int | None = None,
        **named: Any,
    ) -> Any:
        """`outputs` gives the result of the nth call of a part, and call `pair_at` returns it with a None."""

        def recorder(part: nn.Module) -> Callable[..., Any]:
            def record(*args: Any, **named: Any) -> Any:
                assert outputs is not None
                self.calls.append(Call(part, args, named, output := outputs(len(self.calls))))
                return (output, None) if len(self.calls) - 1 == pair_at else output

            return record

        self.calls, layer = [], copy.copy(self._layer)
        parts = {
            name: recorder(part) if name in self.parts else copy.deepcopy(part).train()
            for name, part in self._layer.named_children()
        }
        vars(layer).update(_modules=parts, _parameters=self._parameters, _buffers={}, training=True)
        return self.attempt(lambda: type(layer).forward(layer, x, **named))

    @staticmethod
    def attempt(compute: Callable[[], Any]) -> Any:
        """None if it fails, or draws random numbers, as dropout does."""
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
            before = torch.get_rng_state()
            try:
                found = compute()
            except Exception:  # A layer that computes something else may fail in any way.
                return None
            return found if torch.equal(before, torch.get_rng_state()) else None


def sample(*shape: int, row_scales: tuple[int, int] | None = None, seed: int = 0) -> Tensor:
    """Random values. With `row_scales`, the rows' sizes run between those two powers of ten."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values * torch.logspace(*row_scales, shape[-2], device="cpu")[:, None] if row_scales else values


def agrees(found: Any, expected: Tensor) -> bool:
    """To within fp32's rounding of each row."""
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(((found - expected).abs().amax(-1) <= 2e-6 * expected.abs().amax(-1)).all())
