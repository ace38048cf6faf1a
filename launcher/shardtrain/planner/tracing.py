"""Runs a block's forward and backward passes on the meta device, and watches what they allocate."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardtrain.core.sizes import LARGE_BYTES
from shardtrain.ops.overrides import replacements

aten = torch.ops.aten


@dataclass
class Gauge:
    alive: int = 0
    peak: int = 0

    def add(self, num_bytes: int) -> None:
        self.alive += num_bytes
        self.peak = max(self.peak, self.alive)


class Watch(TorchDispatchMode):
    """The bytes of the storages made inside it. A CPU rank takes the small ones from its heap."""

    def __init__(self, dtype: torch.dtype, device: str, *, agrees: bool, tiles: bool) -> None:
        """With `agrees`, a test of values that do not exist comes out true, and not as an error.

        `tiles` says that 16-bit matrices are widened in tiles, where a CPU cannot multiply them as they are.
        """
        super().__init__()  # type: ignore[no-untyped-call]
        self.gauges = {"all": Gauge(), "small": Gauge(), "large": Gauge()}
        self._agrees = agrees
        self._resizable: WeakKeyDictionary[torch.UntypedStorage, list[int]] = WeakKeyDictionary()
        """The counted size of each storage that may be emptied and refilled, which no operator announces."""
        self._dtype, wide = dtype, replacements(dtype, torch.device(device))
        self._widened = {name: wide[name] for name in wide if tiles or not name.startswith(("mm", "addmm"))}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._agrees and func is aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            return True
        for storage, counted in list(self._resizable.items()):
            if storage.nbytes() != counted[0]:
                self._add(-counted.pop())
                counted.append(storage.nbytes())
                self._add(counted[0])
        widened = self._widened.get(func.name().removeprefix("aten::"))
        if widened is not None and args[0].dtype == args[1].dtype == self._dtype:
            with self, torch.device("meta"):
                return widened(*args, **kwargs or {})
        if func.name() == "aten::_grouped_mm":
            # The experts' product runs in any precision, but its rule for shapes accepts only bf16.
            shaped = func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs or {})
            result = shaped.to(args[0].dtype)
        else:
            result = func(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for storage in _storages(result) - given:
            counted = [storage.nbytes()]
            self._add(counted[0])
            weakref.finalize(storage, lambda size: self._add(-size[0]), counted)
            if func is aten.new_empty.default:
                self._resizable[storage] = counted
        return result

    def _add(self, num_bytes: int) -> None:
        self.gauges["all"].add(num_bytes)
        self.gauges["small" if abs(num_bytes) < LARGE_BYTES else "large"].add(num_bytes)


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


@contextmanager
def kernels_of(device: str, *, by_document: bool) -> Iterator[None]:
    """On the meta device torch picks its plainest kernels, which keep far more than a real device's do."""

    def attention(*args: Any, **named: Any) -> Any:
        output = _attention(device, *args, **named)
        # Where attention runs on one document at a time, joining its outputs makes a copy.
        return output.clone() if by_document else output

    chosen: dict[str, Callable[..., Any]] = {"scaled_dot_product_attention": attention}
    if device == "cuda":
        chosen |= {"dropout": _masked_dropout, "rms_norm": _fused_norm}
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in chosen.items():
            library.impl(name, kernel, "AutogradMeta")
        yield


def _attention(
    device: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Every fused kernel keeps what the CPU's does: its inputs, its output and one number a query."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.empty_like(attn_mask, dtype=q.dtype)
    # The CPU's kernel has no dropout, and the one that GPUs have for fp32 has no grouped heads.
    unfused = dropout_p > 0 if device == "cpu" else q.dtype == torch.float32 and k.size(-3) != q.size(-3)
    if unfused or q.ndim != 4:
        return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, dropout_p, is_causal, **options)[0]
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, attn_mask=attn_mask)[0]


def _masked_dropout(x: torch.Tensor, p: float, train: bool) -> Any:
    return aten.native_dropout(x, p, train)[0] if train and p > 0 else x


def _fused_norm(x: torch.Tensor, shape: Any, weight: torch.Tensor | None = None, eps: Any = None) -> Any:
    """A GPU's RMSNorm is one kernel, which keeps what LayerNorm's does."""
    return aten.native_layer_norm(x, shape, weight, None, 1e-5)[0]
