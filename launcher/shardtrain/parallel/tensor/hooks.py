"""The collectives that surround a split module. They are hooks, so the module keeps its own forward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from shardtrain.core.batches.batch import hidden_input, hidden_output, with_hidden_input, with_hidden_output
from shardtrain.core.gradient import Change
from shardtrain.parallel.tensor.region import Region


def on_input(module: nn.Module, change: Change) -> None:
    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return with_hidden_input(args, kwargs, change(hidden_input(args, kwargs)))

    module.register_forward_pre_hook(hook, with_kwargs=True)


def on_inputs_by_position(module: nn.Module, change: Change) -> None:
    """Changes the main input, and any other with the same samples and positions, such as a residual."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        main = hidden_input(args, kwargs)

        def changed(x: torch.Tensor) -> torch.Tensor:
            is_alike = x.is_floating_point() and x.ndim == main.ndim and x.shape[:2] == main.shape[:2]
            return change(x) if is_alike else x

        return tree_map_only(torch.Tensor, changed, (args, kwargs))

    module.register_forward_pre_hook(hook, with_kwargs=True)


def on_output(module: nn.Module, change: Change) -> None:
    module.register_forward_hook(
        lambda module, args, output: with_hidden_output(output, change(hidden_output(output)))
    )


def enter_with_all_inputs(module: nn.Module, region: Region) -> None:
    """For experts, whose routing weights get a partial gradient from each rank, just as their tokens do."""

    def enter(x: torch.Tensor) -> torch.Tensor:
        return region.cross(x, "keep", private=True) if x.is_floating_point() else x

    module.register_forward_pre_hook(
        lambda module, args, kwargs: tree_map_only(torch.Tensor, enter, (args, kwargs)), with_kwargs=True
    )


def padded(part: torch.Tensor, span: range, size: int) -> torch.Tensor:
    """Zeros in place of the other ranks' features, so that a sum over the ranks joins the parts."""
    return F.pad(part, (span.start, size - span.stop))


def run_on_all_heads(norm: nn.Module, region: Region, span: range, size: int, copies: int) -> None:
    """`span` is this rank's part of the `size` features, and `copies` ranks hold each part."""

    def join(part: torch.Tensor) -> torch.Tensor:
        # Each rank uses another part of the result, so the gradients are summed as well.
        return region.cross(region.cross(padded(part / copies, span, size), "all_reduce"), "keep")

    on_input(norm, join)
    on_output(norm, lambda whole: whole[..., span.start : span.stop].contiguous())


def look_up_own_tokens(look_up: Change, tokens: range, region: Region, ids: torch.Tensor) -> torch.Tensor:
    elsewhere = (ids < tokens.start) | (ids >= tokens.stop)
    found = look_up((ids - tokens.start).masked_fill(elsewhere, 0))
    return region.cross(found.masked_fill(elsewhere[..., None], 0), "all_reduce")
