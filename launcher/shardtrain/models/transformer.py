"""What GPT-2 and Llama have in common."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardtrain.core.batches.documents import Documents
from shardtrain.dropout import dropped_features

_STD = 0.02


def positions(x: torch.Tensor, length: int, given: torch.Tensor | None) -> torch.Tensor:
    """The batch's own, as [B, T], or else the first `length`, as [1, T]."""
    return torch.arange(length, device=x.device)[None] if given is None else given


class Block(nn.Module):
    def __init__(
        self, norm: Callable[[], nn.Module], attention: nn.Module, mlp: nn.Module, dropout: float
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention = norm(), attention
        self.mlp_norm, self.mlp = norm(), mlp
        self.dropout = dropout

    def forward(
        self, x: torch.Tensor, token_positions: torch.Tensor | None = None, documents: Documents | None = None
    ) -> torch.Tensor:
        attended = self.attention(self.attention_norm(x), token_positions, documents)
        x = x + dropped_features(attended, self.dropout, self.training)
        return x + dropped_features(self.mlp(self.mlp_norm(x)), self.dropout, self.training)


class Head(nn.Module):
    def __init__(self, norm: nn.Module, width: int, vocab_size: int) -> None:
        super().__init__()
        self.norm = norm
        self.output = nn.Linear(width, vocab_size, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.output(self.norm(x))  # [B, T, vocabulary]
        return logits


class Transformer(nn.Module):
    embed: nn.Module
    blocks: nn.ModuleList
    head: Head

    def forward(
        self,
        input_ids: torch.Tensor,
        token_positions: torch.Tensor | None = None,
        documents: Documents | None = None,
    ) -> torch.Tensor:
        x = self.embedded(input_ids, token_positions)
        for block in self.blocks:
            x = block(x, token_positions=token_positions, documents=documents)
        logits: torch.Tensor = self.head(x)
        return logits

    def embedded(self, input_ids: torch.Tensor, token_positions: torch.Tensor | None) -> Any:
        return self.embed(input_ids)

    def initial_distribution(self, name: str) -> tuple[float, float]:
        """GPT-2's scheme: layers that write to the residual stream start smaller in a deeper model."""
        if name.endswith(".bias"):
            return 0.0, 0.0
        if name.endswith("norm.weight"):
            return 1.0, 0.0
        writes_residual = name.endswith(("attention.output.weight", "mlp.down.weight", "experts.down"))
        return 0.0, _STD / math.sqrt(2 * len(self.blocks)) if writes_residual else _STD
