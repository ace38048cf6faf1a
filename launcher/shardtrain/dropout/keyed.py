"""Dropout on tensors whose dims are known. Outside `Masks.drawing`, it is torch's own."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from shardtrain import ops
from shardtrain.core.compiling import uncompiled
from shardtrain.core.seeds import derive_seed
from shardtrain.dropout.scope import LOW_HALF, Scope, current

_TORCH_ATTENTION = F.scaled_dot_product_attention
_HEAD_STRIDE = 0x85EBCA6B


def dropped_features(x: torch.Tensor, rate: float, training: bool) -> torch.Tensor:
    """`x` is [B, T, C] with all its features, and all positions or those of sequence parallelism."""
    return _dropped_features(x, rate) if training and rate else x


@uncompiled
def _dropped_features(x: torch.Tensor, rate: float) -> torch.Tensor:
    if (scope := current()) is None:
        return F.dropout(x, rate)
    keys = scope.of.tokens if x.size(1) == scope.of.tokens.size(1) else own_tokens(scope)
    return at_next_site(scope, x, keys, 0, rate)


def keys_attention() -> bool:
    """Whether attention must go through `attention` to get its mask."""
    return (scope := current()) is not None and scope.of.in_attention


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """torch's `scaled_dot_product_attention`. With dropout it computes all Q × K weights, in fp32 or more."""
    if not dropout_p or not _keys_attention_now():
        return _TORCH_ATTENTION(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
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
    return (dropped_weights(scores.softmax(-1), dropout_p) @ v).to(query.dtype)


# A compiled graph must not depend on the scope, which differs from call to call.
_keys_attention_now = uncompiled(keys_attention)


@uncompiled
def dropped_weights(weights: torch.Tensor, rate: float) -> torch.Tensor:
    """Attention weights [B, H, Q, K], or [B × H, Q, K]."""
    scope = current()
    assert scope is not None
    height, length = scope.of.tokens.shape
    if (scope.of.rows_are_samples or weights.ndim == 3) and len(weights) % height:
        return torch.dropout(weights, rate, True)
    by_head = weights.unflatten(0, (height, -1)) if weights.ndim == 3 else weights
    first_head = scope.of.tensor.rank * by_head.size(1) * scope.by_head
    if scope.of.rows_are_samples and (len(by_head), *by_head.shape[2:-1]) != (height, length):
        # Its queries are not tokens, as in attention over an image's patches.
        rows = weights.reshape(height, -1, *weights.shape[-2:])
        keys = keys_within_samples(scope, rows.shape[1:-1], first_head)
        return at_next_site(scope, rows, keys, 0, rate).view(weights.shape)
    return _dropped_by_distance(scope, by_head, first_head, rate).view(weights.shape)


def _dropped_by_distance(scope: Scope, weights: torch.Tensor, first_head: int, rate: float) -> torch.Tensor:
    """The queries are the next B × Q tokens, and the last of a row lines up with the last key."""
    height, num_heads, num_queries, num_keys = weights.shape
    start, stop = scope.num_attended, scope.num_attended + height * num_queries
    queries = scope.of.tokens.view(-1)[start:stop].view(height, 1, num_queries)
    heads = torch.arange(first_head, first_head + num_heads, device=weights.device)[:, None]
    first_columns = -torch.arange(num_keys - num_queries, num_keys, device=weights.device)
    keys = (queries + heads * _HEAD_STRIDE) & LOW_HALF | first_columns * 2**32
    mask = ops.Mask(keys, scope.site(), 0, rate)
    scope.num_attended = stop % scope.of.tokens.numel()
    scope.num_sites += not scope.num_attended
    return ops.dropout(weights, mask)


def keys_within_samples(scope: Scope, sizes: Sequence[int], first: int = 0) -> torch.Tensor:
    """Of shape [B, *sizes], whose second dim begins at `first`. Padding the end of a dim changes none."""
    keys = scope.of.samples
    for dim, size in enumerate(sizes):
        indices = torch.arange(size, device=keys.device) + (0 if dim else first)
        keys = keys[..., None] + ops.scrambled(indices * (derive_seed("dim", dim) & LOW_HALF | 1))
    return keys & LOW_HALF


def own_tokens(scope: Scope) -> torch.Tensor:
    """Those that sequence parallelism leaves on this rank."""
    return scope.of.tokens.tensor_split(scope.of.sequence.size, 1)[scope.of.sequence.rank]


def at_next_site(scope: Scope, x: torch.Tensor, keys: torch.Tensor, first: int, rate: float) -> torch.Tensor:
    """`keys` has one for each vector along the last dim of `x`, whose columns begin at `first`."""
    mask = ops.Mask(keys, scope.site(), first, rate)
    scope.num_sites += 1
    return ops.dropout(x, mask)
