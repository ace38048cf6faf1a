"""Dropout whose masks are a function of the logical element, so that no layout changes them.

Whether an element is dropped follows from four things: the seed; its token, which is a sample's place in the
run and a position in that sample; its site, which is a block and the number of the call within it; and its
column. For attention weights the column is the distance from the query to the key, and each head differs.

While a forward pass is inside `Masks.drawing`, torch's `dropout` and `scaled_dot_product_attention` are ours.
So built-in models, transformers' models and LoRA all get these masks with no code of their own. A
TorchFunctionMode could do the same, but it would slow down every other operation.

Shapes: B rows of T positions; H heads of D channels; Q queries and K keys.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain import ops
from shardtrain.core.axis import Axis
from shardtrain.core.batch import TokenCoordinates, to_device
from shardtrain.core.compiling import uncompiled
from shardtrain.core.layout import Layout
from shardtrain.core.parameters import repeated_blocks
from shardtrain.core.plan import Plan
from shardtrain.core.seeds import derive_seed

log = logging.getLogger(__name__)

_TORCH_DROPOUT, _TORCH_ATTENTION = F.dropout, F.scaled_dot_product_attention
_LOW_HALF = 2**32 - 1
_HEAD_STRIDE = 0x85EBCA6B


@dataclass
class _Scope:
    """One call of a block, or what lies outside all blocks."""

    masks: "Masks"
    tokens: torch.Tensor
    """[B, T]: 32 bits for each token."""
    position: int
    """Of the global batch in the run."""
    path: tuple[str | int, ...] = ()
    arguments: tuple[Any, ...] = ()
    num_sites: int = 0
    num_attended: int = 0
    """Attention may go through the tokens in several calls, as it does with documents. They are one site."""
    first_column: int = 0
    """Between a column layer and its row layer, where this rank's features begin."""
    by_head: bool = False
    """Whether those features are this rank's attention heads."""
    calls: Counter[str] = field(default_factory=Counter)

    def site(self) -> int:
        return derive_seed(self.masks.seed, "dropout", *self.path, self.num_sites) & _LOW_HALF


_scope: _Scope | None = None


class Masks:
    """Gives one model its masks. `in_attention=False` leaves fused attention kernels to draw their own."""

    def __init__(self, seed: int, *, in_attention: bool = True) -> None:
        self.seed, self.in_attention = seed, in_attention
        self.tensor = self.sequence = Axis()

    def follow_split(self, model: nn.Module, plan: Plan, tensor: Axis, *, sequence: bool) -> None:
        """Call it once the model is split by tensor."""
        self.tensor, self.sequence = tensor, tensor if sequence else Axis()
        for name, style in plan.styles(model).items() if tensor.size > 1 else ():
            layer = model.get_submodule(name)
            if style.kind == "column":
                spans = Layout.of(layer.get_parameter("weight")).spans[int(style.acts_as == "transposed")]
                layer.register_forward_hook(partial(_note_split, spans[0].start, style.heads is not None))
            if style.kind == "row":
                layer.register_forward_hook(partial(_note_split, 0, False))

    def name_blocks(self, model: nn.Module, plan: Plan | None) -> None:
        """Each block numbers its own sites, so that they are the same on whichever stage it runs."""
        blocks = set(repeated_blocks(model))
        if plan is not None and plan.own_forward is None:
            blocks.update(map(model.get_submodule, plan.block_names(model)))
        for name, module in model.named_modules():
            if module in blocks:
                module.forward = partial(_run_block, name, module.forward)

    def drawing(
        self, places: TokenCoordinates, position: int, device: torch.device
    ) -> AbstractContextManager[None]:
        """Wraps a forward pass. `position` is that of the global batch in the run."""
        samples = ops.scrambled(places.samples + ops.scrambled(places.samples >> 32))
        tokens = ops.scrambled(samples + ops.scrambled(places.offsets + 1))
        return _entered(_Scope(self, to_device(tokens, device, torch.float32), position))


def replaying() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A `context_fn` for torch's checkpoint, under which a recomputed block draws what it drew at first."""
    return nullcontext(), _entered(replace(_scope, calls=_scope.calls.copy())) if _scope else nullcontext()


def keys_attention() -> bool:
    """Whether attention must go through `scaled_dot_product_attention` to get its mask."""
    return _scope is not None and _scope.masks.in_attention


@contextmanager
def _entered(scope: _Scope) -> Iterator[None]:
    global _scope
    before = _scope, F.dropout, F.scaled_dot_product_attention
    attention = _attention if scope.masks.in_attention else _TORCH_ATTENTION
    _scope, F.dropout, F.scaled_dot_product_attention = scope, _dropout, attention
    try:
        yield
    finally:
        _scope, F.dropout, F.scaled_dot_product_attention = before


def _run_block(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _scope is None:
        return forward(*args, **kwargs)
    _scope.calls[name] += 1
    path, others = (name, _scope.calls[name]), (*args[1:], *kwargs.values())
    with _entered(_Scope(_scope.masks, _scope.tokens, _scope.position, path, others)):
        return forward(*args, **kwargs)


@uncompiled
def _note_split(first_column: int, by_head: bool, *_: object) -> None:
    if _scope is not None:
        _scope.first_column, _scope.by_head = first_column, by_head


@uncompiled
def dropped_input(x: torch.Tensor, rate: float, weight: torch.Tensor) -> torch.Tensor:
    """Dropout on what `weight` [out, in] is about to multiply, whose Layout says which features these are."""
    if _scope is None:
        return F.dropout(x, rate)
    return _dropped_features(_scope, x, rate, Layout.of(weight).spans[1][0].start)


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not training or not p:
        return input
    return input.copy_(_dropped(input, p)) if inplace else _dropped(input, p)


@uncompiled
def _dropped(x: torch.Tensor, rate: float) -> torch.Tensor:
    scope = _scope
    assert scope is not None
    height, length = scope.tokens.shape
    if x.ndim == 2 and any(x is argument for argument in scope.arguments):
        # A table that all samples share, such as DeBERTa's relative positions, has one mask a step.
        keys = ops.scrambled(torch.arange(len(x), device=x.device) + scope.position * len(x))
        return _at_next_site(scope, x, keys, 0, rate)
    if x.ndim == 4 and x.size(2) <= length:
        return _dropped_weights(scope, x, rate)
    # Some models merge samples with heads. A single head then has the shape of features, but is split.
    if x.shape[1:] == (length, length) and len(x) % height == 0 and (len(x) > height or scope.by_head):
        return _dropped_weights(scope, x.unflatten(0, (height, -1)), rate).view(x.shape)
    return _dropped_features(scope, x, rate, scope.first_column)


def _dropped_features(scope: _Scope, x: torch.Tensor, rate: float, first_column: int) -> torch.Tensor:
    if (keys := _keys_of_rows(scope, x)) is None:
        _warn_of_unknown(str(scope.path[0]) if scope.path else "the model", x.ndim)
        return _TORCH_DROPOUT(x, rate)
    return _at_next_site(scope, x, keys, first_column, rate)


def _at_next_site(
    scope: _Scope, x: torch.Tensor, keys: torch.Tensor, first: int, rate: float
) -> torch.Tensor:
    mask = ops.Mask(keys, scope.site(), first, rate)
    scope.num_sites += 1
    return ops.dropout(x, mask)


def _keys_of_rows(scope: _Scope, x: torch.Tensor) -> torch.Tensor | None:
    """Its vectors may belong to all tokens, to those that sequence parallelism left here, or to samples."""
    tokens, sequence = scope.tokens, scope.masks.sequence
    own, firsts = tokens.tensor_split(sequence.size, 1)[sequence.rank], tokens[:, :1]
    # A rank may have a single position, so one vector for each sample is told from that by its dims.
    for keys in (firsts, tokens, own) if x.ndim == 2 else (tokens, own, firsts):
        if x.shape[:-1] in (keys.shape, keys[:, None].shape, (keys.numel(),)):
            return keys.reshape(x.shape[:-1])
    return None


def _dropped_weights(scope: _Scope, weights: torch.Tensor, rate: float) -> torch.Tensor:
    """Attention weights [B, H, Q, K] of the next B × Q tokens. The last query lines up with the last key."""
    height, num_heads, num_queries, num_keys = weights.shape
    start, stop = scope.num_attended, scope.num_attended + height * num_queries
    queries = scope.tokens.view(-1)[start:stop].view(height, 1, num_queries)
    first_head = scope.masks.tensor.rank * num_heads * scope.by_head
    heads = torch.arange(first_head, first_head + num_heads, device=weights.device)[:, None]
    first_columns = -torch.arange(num_keys - num_queries, num_keys, device=weights.device)
    keys = (queries + heads * _HEAD_STRIDE) & _LOW_HALF | first_columns * 2**32
    mask = ops.Mask(keys, scope.site(), 0, rate)
    scope.num_attended = stop % scope.tokens.numel()
    scope.num_sites += not scope.num_attended
    return ops.dropout(weights, mask)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """With dropout, it computes all Q × K weights, in at least fp32, as torch's own does on a CPU."""
    if not dropout_p:
        return _TORCH_ATTENTION(
            query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (query, key, value))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    scores = (q * (q.size(-1) ** -0.5 if scale is None else scale)) @ k.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        # Finite, so that a row of padding that sees no key gives no NaN.
        attn_mask = torch.where(attn_mask, 0, torch.finfo(torch.float32).min)
    if attn_mask is not None:
        scores += attn_mask
    return (_dropped(scores.softmax(-1), dropout_p) @ v).to(query.dtype)


@cache
def _warn_of_unknown(block: str, ndim: int) -> None:
    log.warning(
        f"A tensor of {ndim} dims in {block} does not go by token, so its dropout mask depends on the layout."
    )
