"""Shows how far rounding alone moves a model's results, by rounding its layers' outputs another way.

Trained weights can magnify rounding by 10^5. A pass in float64 would show that too, but only for fp32, and
many models cast to fp32 inside or use operations that have no float64 form.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


@contextmanager
def rounded_at_random(model: nn.Module, dtype: torch.dtype, seed: int) -> Iterator[None]:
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
