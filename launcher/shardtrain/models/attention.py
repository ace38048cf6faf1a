"""Causal attention for the built-in models."""

import torch

from shardtrain.core.batches.documents import Documents
from shardtrain.dropout import attention
from shardtrain.models.document_attention import attend_within


def positions(x: torch.Tensor, length: int, given: torch.Tensor | None) -> torch.Tensor:
    """The batch's own, as [B, T], or else the first `length`, as [1, T]."""
    return torch.arange(length, device=x.device)[None] if given is None else given


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, documents: Documents | None
) -> torch.Tensor:
    """From [B, H, T, D] to [B, T, C]. There may be fewer heads of keys and values than of queries."""
    if documents is not None:
        return attend_within(documents, q, k, v, dropout).flatten(2)
    if q.dtype == torch.float32 and not q.is_cpu:
        # A GPU's fused fp32 kernel takes no grouped heads, and torch would fall back to T × T scores.
        k, v = (
            x.repeat_interleave(q.size(1) // x.size(1), 1) if x.size(1) < q.size(1) else x for x in (k, v)
        )
    grouped = k.size(1) < q.size(1)
    y = attention(q, k, v, None, dropout, is_causal=True, enable_gqa=grouped)
    return y.transpose(1, 2).flatten(2)
