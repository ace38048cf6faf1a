"""A parameter whose values are not on this rank at the moment, and are gathered when it is read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from shardtrain.core.compiling import uncompiled

_PROPERTIES_THAT_READ = {"data", "T", "mT", "H", "mH"}
_METHODS_THAT_DO_NOT_READ = {
    *("__set__", "__len__", "__hash__", "size", "dim", "numel", "stride", "element_size", "untyped_storage"),
    *("is_floating_point", "is_complex", "is_contiguous", "requires_grad_", "register_hook"),
    *("register_post_accumulate_grad_hook", "backward", "grad", "data_ptr"),
}


class Guarded(nn.Parameter):
    """The class that a parameter has while its storage is freed, or is still being gathered."""

    on_use: Callable[[], None]

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__name__
        if name == "__get__":
            reads = getattr(func.__self__, "__name__", "") in _PROPERTIES_THAT_READ
        else:
            reads = name not in _METHODS_THAT_DO_NOT_READ
        if reads:
            for value in tree_leaves((args, kwargs)):
                if isinstance(value, Guarded):
                    value.on_use()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))
