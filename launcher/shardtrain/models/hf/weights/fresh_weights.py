"""First weights as transformers draws them, one parameter at a time."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.seeds import derive_seed

_IS_NEW = "shardtrain_is_new"


def mark_as_new(parameter: torch.Tensor) -> None:
    """Notes that a pretrained checkpoint lacks it."""
    vars(parameter)[_IS_NEW] = True


def is_new(parameter: torch.Tensor) -> bool:
    return _IS_NEW in vars(parameter)


def fresh_weights(build: Callable[[], nn.Module], seed: int) -> WeightSource:
    """They depend on the seed and the name alone. `build` makes the model on the meta device."""
    unsplit = cache(build)

    @torch.no_grad()
    def draw(layout: Layout) -> torch.Tensor:
        model, (path, _, key) = unsplit(), layout.name.rpartition(".")
        owner = model.get_submodule(path)
        empty, whole = owner.get_parameter(key), nn.Parameter(torch.full(layout.shape, torch.nan))
        setattr(owner, key, whole)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, layout.name))
            for initialize, module in _initializers(model, path):
                initialize(module)
        setattr(owner, key, empty)
        if whole.isnan().any():
            raise Refusal(
                f"transformers has no rule for the first values of {layout.name}, so {type(model).__name__} "
                "cannot start from its config.json alone. Save a model with save_pretrained, and name that."
            )
        return layout.take(whole.data)

    return draw


def _initializers(model: Any, path: str) -> list[tuple[Callable[[nn.Module], None], nn.Module]]:
    """From the module at `path` outwards, since an outer module may rescale the weights of an inner one."""
    chain = [(model._init_weights, model)]
    for part in filter(None, path.split(".")):
        initialize, module = chain[-1][0], chain[-1][1].get_submodule(part)
        chain.append((getattr(module, "_init_weights", initialize), module))
    return chain[::-1]
