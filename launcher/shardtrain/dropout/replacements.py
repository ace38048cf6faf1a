"""What stands in for torch's kinds of dropout while a model that is not ours runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from shardtrain.core.compiling import uncompiled
from shardtrain.dropout.guessing import dropped
from shardtrain.dropout.keyed import attention, dropped_weights, keys_attention
from shardtrain.dropout.scope import replaced

_TORCH_MULTI_HEAD = F.multi_head_attention_forward
# What SELU gives for minus infinity, and alpha dropout for a dropped element.
_SATURATED = -1.7580993408473766


def _as_function(drop: Callable[[torch.Tensor, float], torch.Tensor], *, is_on: bool = True) -> Any:
    """Gives `drop` the arguments of torch's functions."""

    def dropout(input: torch.Tensor, p: float = 0.5, training: bool = is_on, inplace: bool = False) -> Any:
        if not 0 <= p <= 1:
            raise ValueError(f"A dropout probability must be from 0 to 1, not {p}.")
        if not training or not p:
            return input
        return input.copy_(drop(input, p)) if inplace else drop(input, p)

    return dropout


def _dropped_channels(num_dims: int, x: torch.Tensor, rate: float) -> torch.Tensor:
    """As in torch, a 1d or 3d input that lacks a dim has its channels first."""
    leading = x.shape[: 1 if num_dims != 2 and x.ndim == num_dims + 1 else 2]
    return x * dropped(x.new_ones(leading), rate).view(*leading, *[1] * (x.ndim - len(leading)))


def _alpha_dropped(x: torch.Tensor, rate: float) -> torch.Tensor:
    """It keeps a mean of 0 and a variance of 1 (Klambauer et al., 2017)."""
    scale = ((1 - rate) * (1 + rate * _SATURATED**2)) ** -0.5 if rate < 1 else 0
    return (x.where(dropped(torch.ones_like(x), rate) != 0, _SATURATED) - rate * _SATURATED) * scale


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    rate = args[10] if len(args) > 10 else kwargs["dropout_p"]
    return (_multi_head_with_dropout if rate else _TORCH_MULTI_HEAD)(*args, **kwargs)


@uncompiled
def _multi_head_with_dropout(*args: Any, **kwargs: Any) -> Any:
    """All that it drops are attention weights. The compiler would not look inside it for our functions."""
    with replaced({"dropout": _as_function(dropped_weights)} if keys_attention() else {}):
        return _TORCH_MULTI_HEAD(*args, **kwargs)


REPLACEMENTS = {
    "dropout": _as_function(dropped),
    **{f"dropout{n}d": _as_function(partial(_dropped_channels, n)) for n in (1, 2, 3)},
    "alpha_dropout": _as_function(_alpha_dropped, is_on=False),
    "scaled_dot_product_attention": attention,
    "multi_head_attention_forward": _multi_head_attention,
}
