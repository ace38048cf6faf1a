"""Causal attention for the built-in models."""

import torch

from shardtrain.core.batches.documents import Documents
from shardtrain.models.document_attention import attend_by_row, attend_within


def positions(x: torch.Tensor, length: int, given: torch.Tensor | None) -> torch.Tensor:
    """The batch's own, as [B, T], or else the first `length`, as [1, T]."""
    return torch.arange(length, device=x.device)[None] if given is None else given


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, documents: Documents | None
) -> torch.Tensor:
    """From [B, H, T, D] to [B, T, C]. There may be fewer heads of keys and values than of queries."""
    if documents is None:
        return attend_by_row(q, k, v, dropout).flatten(2)
    return attend_within(documents, q, k, v, dropout).flatten(2)
