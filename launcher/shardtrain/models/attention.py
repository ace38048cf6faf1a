"""Causal attention, and the cache that lets it go on from where it stopped."""

import torch

from shardtrain.core.documents import Documents
from shardtrain.dropout import attention
from shardtrain.models.document_attention import attend_within


class KeyValues:
    """What one layer has seen so far, as [B, H, T, D]."""

    def __init__(self) -> None:
        self._held: tuple[torch.Tensor, torch.Tensor] | None = None

    @property
    def length(self) -> int:
        return self._held[0].size(2) if self._held else 0

    def extend(self, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._held:
            k, v = torch.cat([self._held[0], k], dim=2), torch.cat([self._held[1], v], dim=2)
        self._held = k, v
        return k, v


def positions(
    x: torch.Tensor, length: int, cache: KeyValues | None, given: torch.Tensor | None
) -> torch.Tensor:
    """The batch's own, as [B, T], or else those of the next `length` tokens, as [1, T]."""
    if given is not None:
        return given
    start = cache.length if cache else 0
    return torch.arange(start, start + length, device=x.device)[None]


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout: float,
    cache: KeyValues | None,
    documents: Documents | None,
) -> torch.Tensor:
    """From [B, H, T, D] to [B, T, C]. There may be fewer heads of keys and values than of queries."""
    if documents is not None:
        return attend_within(documents, q, k, v, dropout).flatten(2)
    mask = None
    if cache:
        # `is_causal` would line the new queries up with the first keys, not the last.
        mask = q.new_ones(q.size(2), cache.length + q.size(2), dtype=torch.bool).tril(cache.length)
        k, v = cache.extend(k, v)
    if q.dtype == torch.float32 and not q.is_cpu:
        # A GPU's fused fp32 kernel takes no grouped heads, and torch would fall back to T × T scores.
        k, v = (
            x.repeat_interleave(q.size(1) // x.size(1), 1) if x.size(1) < q.size(1) else x for x in (k, v)
        )
    grouped = k.size(1) < q.size(1)
    y = attention(q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=grouped)
    return y.transpose(1, 2).flatten(2)
