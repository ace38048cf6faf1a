"""Naming a model's parameters and changing what they hold."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout

_STAYS_FP32 = "shardtrain_stays_fp32"


def shardable(named: Iterable[tuple[str, nn.Parameter]]) -> Iterator[tuple[str, nn.Parameter]]:
    """The float parameters. Integer ones cannot be trained, and stay whole like buffers."""
    for name, parameter in named:
        refuse_lazy(name, parameter)
        if parameter.is_complex() and parameter.requires_grad:
            raise Refusal(
                f"{name} is complex, which shardtrain cannot train. Store it as real numbers with a last "
                "dim of 2, and use torch.view_as_complex in forward."
            )
        if parameter.is_floating_point():
            yield name, parameter


def refuse_lazy(name: str, parameter: nn.Parameter) -> None:
    if nn.parameter.is_lazy(parameter):
        raise Refusal(
            f"{name} belongs to a lazy module, and has no shape yet. Give the layer its sizes, or run one "
            "batch through the model as soon as it is built."
        )


def name_parameters(named: Iterable[tuple[str, nn.Parameter]]) -> None:
    """Gives a whole Layout to each parameter that has none. The name then survives any splitting."""
    for name, parameter in named:
        if not Layout.of(parameter).name:
            Layout.whole(name, parameter.shape).attach(parameter)


def keep_in_fp32(parameter: nn.Parameter) -> None:
    """Exempts a parameter from the cast to the working precision."""
    vars(parameter)[_STAYS_FP32] = True


def stays_fp32(parameter: nn.Parameter) -> bool:
    return _STAYS_FP32 in vars(parameter)


def rebind(parameter: nn.Parameter, data: torch.Tensor) -> None:
    """Points a parameter at `data` and keeps its identity, so that ties and optimizers stay valid."""
    if parameter.is_meta == data.is_meta:
        parameter.data = data
        return
    # `.data` has its own version counter, so writes to the bucket do not count as edits of the parameter.
    torch._C._swap_tensor_impl(parameter, nn.Parameter(data.data, parameter.requires_grad))


def parameters_on_meta() -> RemovableHandle:
    """Moves each parameter to the meta device as a module registers it. Buffers keep their values."""

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.data.to("meta"), parameter.requires_grad)

    return nn.modules.module.register_module_parameter_registration_hook(emptied)


def wrap_forward(module: nn.Module, wrapper: Callable[[Any], Callable[..., Any]]) -> None:
    """Inside the module's hooks, so that those of ZeRO-3 are neither compiled nor fired again by backward."""
    module.forward = wrapper(module.forward)


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The blocks of a model that has no Plan: the members of its outermost module lists."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    for child in module.children():
        if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            if next(child.parameters(), None) is not None:
                yield child
        else:
            yield from repeated_blocks(child)
