"""GPT-2 (Radford et al., 2019). Shapes: B samples, T positions, C channels, H heads of D channels."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.core.batches.documents import Documents
from shardtrain.core.plan import Plan
from shardtrain.dropout import dropped_features
from shardtrain.models.document_attention import attend_within
from shardtrain.models.transformer import Block, Head, Transformer, positions


class Embed(nn.Module):
    def __init__(self, vocab_size: int, context_length: int, width: int, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context_length, width)
        self.dropout = dropout

    def forward(self, input_ids: torch.Tensor, token_positions: torch.Tensor | None = None) -> torch.Tensor:
        x = self.tokens(input_ids) + self.positions(positions(input_ids, input_ids.size(1), token_positions))
        return dropped_features(x, self.dropout, self.training)


class Attention(nn.Module):
    def __init__(self, width: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.head_width, self.dropout = width // num_heads, dropout

    def forward(self, x: torch.Tensor, token_positions: object, documents: Documents | None) -> torch.Tensor:
        """The embedding has dealt with the positions."""
        heads = self.qkv(x).unflatten(2, (3, -1, self.head_width)).unbind(2)  # 3 × [B, T, H, D]
        q, k, v = (part.transpose(1, 2) for part in heads)  # [B, H, T, D]
        y = attend_within(documents, q, k, v, self.dropout * self.training).flatten(2)  # [B, T, C]
        output: torch.Tensor = self.output(y)
        return output


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.down(F.gelu(self.up(x), approximate="tanh"))
        return output


class GPT2(Transformer):
    def __init__(
        self,
        num_layers: int,
        num_heads: int,
        width: int,
        context_length: int,
        vocab_size: int,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.embed = Embed(vocab_size, context_length, width, dropout)
        norm = partial(nn.LayerNorm, width)
        self.blocks = nn.ModuleList(
            Block(norm, Attention(width, num_heads, dropout), MLP(width), dropout) for _ in range(num_layers)
        )
        self.head = Head(norm(), width, vocab_size)
        self.head.output.weight = self.embed.tokens.weight

    def embedded(self, input_ids: torch.Tensor, token_positions: torch.Tensor | None) -> Any:
        return self.embed(input_ids, token_positions)

    def plan(self) -> Plan:
        return Plan(
            blocks=["embed", "blocks.*", "head"],
            tensor={
                "embed.tokens": Plan.vocabulary(),
                "blocks.*.attention.qkv": Plan.column(heads=self.num_heads, fused=3),
                "blocks.*.attention.output": Plan.row(heads=self.num_heads),
                "blocks.*.mlp.up": Plan.column(),
                "blocks.*.mlp.down": Plan.row(),
                "head.output": Plan.vocabulary(),
            },
        )
