"""Shows how far rounding alone moves a model's results, by running it with other rounding.

Trained weights can magnify rounding by 10^5. float64 shows the errors that every fp32 pass shares, such as
those of a sum over the vocabulary. Random rounding shows those of fp16 and bf16 too, and suits any model.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# One number, such as the loss, may by chance move little in each of a few passes.
_RANDOM_PASSES = 8


def reruns(run: Callable[[], Result], model: nn.Module, dtype: torch.dtype) -> Iterator[Result]:
    """The results of `run` in float64, if the model can, and then with ever other rounding to `dtype`."""
    try:
        with _in_float64(model):
            result = run()
    except (RuntimeError, TypeError):
        log.debug("The model has an operation with no float64 form.", exc_info=True)
    else:
        yield result
    for seed in range(_RANDOM_PASSES):
        with _rounded_at_random(model, dtype, seed):
            result = run()
        yield result


class _WideCasts(TorchFunctionMode):
    """Models and losses cast to fp32 to be more exact, which here would make them less so."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.dtype, _widened, (args, kwargs or {}))
        return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **kwargs)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float32 else dtype


@contextmanager
def _in_float64(model: nn.Module) -> Iterator[None]:
    before = {tensor: tensor.data for tensor in (*model.parameters(), *model.buffers())}
    for tensor, values in before.items():
        tensor.data = values.to(_widened(values.dtype))
    try:
        with _WideCasts():
            yield
    finally:
        model.zero_grad()
        for tensor, values in before.items():
            tensor.data = values


@contextmanager
def _rounded_at_random(model: nn.Module, dtype: torch.dtype, seed: int) -> Iterator[None]:
    """Moves each output of a layer with weights by up to the error of one rounding to `dtype`."""
    generator, error = torch.Generator().manual_seed(seed), torch.finfo(dtype).eps / 2

    def moved(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        noise = torch.empty_like(x).uniform_(-error, error, generator=generator)
        # A mask may hold infinities.
        return x + noise.mul_(x.detach().nan_to_num(0, 0, 0))

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(
                    module.register_forward_hook(lambda _, args, y: tree_map_only(torch.Tensor, moved, y))
                )
        yield
