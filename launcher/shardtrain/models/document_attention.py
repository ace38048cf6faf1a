"""Causal attention within each document of a micro-batch. Its cost follows their lengths, not the row's.

Shapes: B rows of T positions, which hold N = B × T tokens; H heads of D channels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch.backends.cuda import SDPAParams

from shardtrain.core.batches.documents import Documents, Rows
from shardtrain.core.compiling import uncompiled
from shardtrain.dropout import attention, keys_attention
from shardtrain.models.key_value_cache import NextTokens
from shardtrain.ops.host_attention import attend_on_host, can_attend

_CAUSAL_FROM_TOP_LEFT, _CAUSAL_FROM_BOTTOM_RIGHT = 1, 2
_WIDEST_FLASH_HEAD = 256


def attend_within(
    documents: Documents | None,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout: float = 0.0,
    scale: float | None = None,
    window: int | None = None,
) -> torch.Tensor:
    """From [B, H, T, D] to [B, T, H, D]. With no `documents`, each row is one.

    There may be fewer heads of keys than of queries. A token sees `window` tokens, itself included.
    """
    if documents is None or (isinstance(documents, Rows) and (window is None or window >= q.size(2))):
        return _by_row(q, k, v, dropout, scale)
    return _by_document(documents, q, k, v, dropout=dropout, scale=scale, window=window)


def _by_row(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, scale: float | None = None
) -> torch.Tensor:
    """Where each row is one document. A compiled graph can hold this, and on a GPU cuDNN can take it."""
    if not dropout and can_attend(q):
        bounds = torch.arange(len(q) + 1) * q.size(2)
        return _on_host(q, k, v, bounds, bounds, scale, None)
    is_before_ampere = q.is_cuda and torch.cuda.get_device_capability(q.device) < (8, 0)
    if not q.is_cpu and (q.dtype == torch.float32 or is_before_ampere or q.size(3) > _WIDEST_FLASH_HEAD):
        # Only FlashAttention takes grouped heads, and torch would fall back to T × T scores.
        k, v = _ungrouped(k, q), _ungrouped(v, q)
    y = attention(q, k, v, None, dropout, is_causal=True, scale=scale, enable_gqa=k.size(1) < q.size(1))
    return y.transpose(1, 2)


@uncompiled
def _by_document(
    documents: Documents, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
) -> torch.Tensor:
    """It stays out of compiled graphs, which would otherwise depend on the documents' lengths."""
    return documents.attend(partial(_attend_here, **options), q, k, v)


def _attend_here(
    documents: Documents,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    dropout: float,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    if isinstance(documents, NextTokens):
        # The heads that share keys act as several queries of one head, so that those keys are read once.
        grouped = q.reshape(len(q), k.size(1), -1, q.size(3))
        y = attention(grouped, k, v, documents.mask(window, q.dtype), scale=scale)
        return y.reshape(len(q), 1, q.size(1), -1)
    if window is not None and window >= max(documents.key_lengths):
        window = None
    if not dropout and can_attend(q):
        return _on_host(q, k, v, documents.bounds, documents.key_bounds, scale, window)
    may_fuse = q.is_cuda and not (dropout and keys_attention())
    if may_fuse and (flat := _in_one_kernel(documents, q, k, v, dropout, scale, window)) is not None:
        return flat.view(q.size(0), -1, *flat.shape[1:])

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        num_queries, num_keys = q.size(2), k.size(2)
        attended = partial(attention, dropout_p=dropout, scale=scale, enable_gqa=k.size(1) < q.size(1))
        if num_queries == num_keys <= (window or num_keys):
            y = attended(q, k, v, is_causal=True)
        elif dropout or q.is_cuda:
            y = attended(q, k, v, visible(num_queries, num_keys, window, q.device))
        else:
            y = attended(q.flip(2), k, v, _reversed_mask(q, num_keys, window)).flip(2)
        return y.transpose(1, 2)

    # With a mask or in fp32, a GPU's fused kernels take no grouped heads.
    return one_by_one(attend, documents, q, *(_ungrouped(x, q) if q.is_cuda else x for x in (k, v)))


def one_by_one(attend: Callable[..., torch.Tensor], documents: Documents, *qkv: torch.Tensor) -> torch.Tensor:
    """Calls `attend`, which goes from [1, H, T, D] to [1, T, H, D], on each document alone."""
    lengths = documents.lengths, documents.key_lengths, documents.key_lengths
    parts = [_end_to_end(x)[None].split(list(sizes), 1) for x, sizes in zip(qkv, lengths, strict=True)]
    outputs = [attend(*(x.transpose(1, 2) for x in document)) for document in zip(*parts, strict=True)]
    joined = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
    return joined.reshape(qkv[0].size(0), -1, *joined.shape[2:])


def visible(num_queries: int, num_keys: int, window: int | None, device: torch.device) -> torch.Tensor:
    """Whether each query may see each key. The last query lines up with the last key."""
    earlier = num_keys - num_queries
    causal = torch.ones(num_queries, num_keys, dtype=torch.bool, device=device).tril(earlier)
    return causal if window is None else causal.triu(earlier + 1 - window)


def _reversed_mask(q: torch.Tensor, num_keys: int, window: int | None) -> torch.Tensor:
    """`visible` as an additive mask, for the queries in reverse order.

    Each row is then the one above it, moved left by one. So all rows are views of one vector, and a long
    context keeps no table of queries × keys for the backward pass.
    """
    diagonals = q.new_full((q.size(2) + num_keys - 1,), -torch.inf)
    diagonals[max(num_keys - (window or num_keys), 0) : num_keys] = 0
    return diagonals.as_strided((q.size(2), num_keys), (1, 1))


def _on_host(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *extent: Any) -> torch.Tensor:
    flat = attend_on_host(_end_to_end(q), _end_to_end(k), _end_to_end(v), *extent)
    return flat.view(len(q), -1, *flat.shape[1:])


def _in_one_kernel(
    documents: Documents,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout: float,
    scale: float | None,
    window: int | None,
) -> torch.Tensor | None:
    """[N, H, D] from one of torch's variable-length GPU kernels, or None if neither takes these inputs."""
    extent = documents.bounds, documents.key_bounds, max(documents.lengths), max(documents.key_lengths)
    grouped = k.size(1) < q.size(1)
    # With more keys than queries, the last of each must line up. torch's `is_causal` lines up the first.
    is_square = documents.lengths == documents.key_lengths
    # torch would pad other head widths before this kernel, but only on its own way there.
    if q.size(3) % 8 == 0 and torch.backends.cuda.can_use_flash_attention(
        SDPAParams(q, k, v, None, dropout, is_square, grouped)
    ):
        sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        flat = (_end_to_end(x) for x in (q, k, v))
        results = torch.ops.aten._flash_attention_forward(
            *flat, *extent, dropout, True, False, scale=scale, **sides
        )
        return cast(torch.Tensor, results[0])
    # This kernel serves fp32 and GPUs before Ampere. Its backward pass ignores a window, and with
    # documents it does not move the generator on, so every layer would drop the same elements.
    if window is None and not dropout:
        k, v = _ungrouped(k, q), _ungrouped(v, q)
        if torch.backends.cuda.can_use_efficient_attention(SDPAParams(q, k, v, None, 0.0, is_square, False)):
            causal = _CAUSAL_FROM_TOP_LEFT if is_square else _CAUSAL_FROM_BOTTOM_RIGHT
            flat = (_end_to_end(x)[None] for x in (q, k, v))
            results = torch.ops.aten._efficient_attention_forward(
                *flat, None, *extent, 0.0, causal, torch.is_grad_enabled(), scale=scale
            )
            return cast(torch.Tensor, results[0]).squeeze(0)
    return None


def _end_to_end(x: torch.Tensor) -> torch.Tensor:
    """From [B, H, T, D] to [N, H, D]. It is a view if the heads were split from [B, T, C]."""
    return x.transpose(1, 2).flatten(0, 1)


def _ungrouped(x: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    return x if x.size(1) == q.size(1) else x.repeat_interleave(q.size(1) // x.size(1), 1)
