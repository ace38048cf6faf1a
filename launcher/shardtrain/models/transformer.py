"""What GPT-2 and Llama have in common after their embeddings."""

import torch
from torch import nn

from shardtrain.models.initial import transformer_distribution


class Head(nn.Module):
    def __init__(self, norm: nn.Module, width: int, vocab_size: int) -> None:
        super().__init__()
        self.norm = norm
        self.output = nn.Linear(width, vocab_size, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.output(self.norm(x))  # [B, T, vocabulary]
        return logits


class Transformer(nn.Module):
    blocks: nn.ModuleList
    head: Head

    def logits_from(self, x: torch.Tensor, **entries: object) -> torch.Tensor:
        for block in self.blocks:
            x = block(x, **entries)
        logits: torch.Tensor = self.head(x)
        return logits

    def initial_distribution(self, name: str) -> tuple[float, float]:
        return transformer_distribution(name, len(self.blocks))
