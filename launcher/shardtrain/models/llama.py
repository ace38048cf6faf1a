"""Llama (Touvron et al., 2023). Shapes: B samples, T positions, C channels, H heads of D channels."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.core.batches.documents import Documents
from shardtrain.core.plan import Plan, Style
from shardtrain.models.document_attention import attend_within
from shardtrain.models.hf.files.translation import default_mlp_width
from shardtrain.models.moe import MoE
from shardtrain.models.transformer import Block, Head, Transformer, positions


def rotate(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Rotary positions, from tables of [B, T, D]. Channel i pairs with channel i + D/2."""
    half = q.size(-1) // 2
    return tuple(
        x * cos[:, None] + torch.cat([-x[..., half:], x[..., :half]], -1) * sin[:, None] for x in (q, k)
    )


class Attention(nn.Module):
    def __init__(
        self, width: int, num_heads: int, num_kv_heads: int, rope_theta: float, dropout: float
    ) -> None:
        super().__init__()
        self.head_width, self.rope_theta, self.dropout = width // num_heads, rope_theta, dropout
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, num_kv_heads * self.head_width, bias=False)
        self.value = nn.Linear(width, num_kv_heads * self.head_width, bias=False)
        self.output = nn.Linear(width, width, bias=False)

    def forward(
        self, x: torch.Tensor, token_positions: torch.Tensor | None, documents: Documents | None
    ) -> torch.Tensor:
        q, k, v = (
            layer(x).unflatten(2, (-1, self.head_width)).transpose(1, 2)  # [B, H, T, D]
            for layer in (self.query, self.key, self.value)
        )
        # Not a buffer: it must stay fp32 whatever the model is cast to.
        exponents = torch.arange(0, self.head_width, 2, device=x.device) / self.head_width
        places = positions(x, q.size(2), token_positions)
        angles = (places[..., None] * (1 / self.rope_theta**exponents)).repeat(1, 1, 2)  # [B, T, D]
        q, k = rotate(q, k, angles.cos().to(q.dtype), angles.sin().to(q.dtype))
        y = attend_within(documents, q, k, v, self.dropout * self.training).flatten(2)  # [B, T, C]
        output: torch.Tensor = self.output(y)
        return output


class MLP(nn.Module):
    def __init__(self, width: int, mlp_width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, mlp_width, bias=False)
        self.up = nn.Linear(width, mlp_width, bias=False)
        self.down = nn.Linear(mlp_width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return output


class Llama(Transformer):
    def __init__(
        self,
        num_layers: int,
        num_heads: int,
        width: int,
        context_length: int,
        vocab_size: int,
        dropout: float = 0.0,
        num_kv_heads: int | None = None,
        mlp_width: int | None = None,
        rope_theta: float = 10_000.0,
        norm_eps: float = 1e-5,
        tie_embeddings: bool = False,
        pad_token_id: int | None = None,
        num_experts: int = 0,
        experts_per_token: int = 2,
    ) -> None:
        super().__init__()
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.context_length, self.num_experts = context_length, num_experts
        mlp_width, norm = mlp_width or default_mlp_width(width), partial(nn.RMSNorm, width, norm_eps)
        self.embed = nn.Embedding(vocab_size, width, padding_idx=pad_token_id)
        self.blocks = nn.ModuleList()
        for _ in range(num_layers):
            attention = Attention(width, num_heads, self.num_kv_heads, rope_theta, dropout)
            mlp = (
                MoE(width, mlp_width, num_experts, experts_per_token)
                if num_experts
                else MLP(width, mlp_width)
            )
            self.blocks.append(Block(norm, attention, mlp, dropout))
        self.head = Head(norm(), width, vocab_size)
        if tie_embeddings:
            self.head.output.weight = self.embed.weight

    def plan(self) -> Plan:
        mlp = {"mlp.gate": Plan.column(), "mlp.up": Plan.column(), "mlp.down": Plan.row()}
        if self.num_experts:
            stacks = {"gate_up": (1, Plan.column(fused=2)), "down": (2, Plan.row())}
            mlp = {"mlp": Style("whole"), "mlp.experts": Style("experts", weights=stacks)}
        return Plan(
            blocks=["embed", "blocks.*", "head"],
            tensor={
                "embed": Plan.vocabulary(),
                "blocks.*.attention.query": Plan.column(heads=self.num_heads),
                "blocks.*.attention.key": Plan.column(heads=self.num_kv_heads),
                "blocks.*.attention.value": Plan.column(heads=self.num_kv_heads),
                "blocks.*.attention.output": Plan.row(heads=self.num_heads),
                **{f"blocks.*.{name}": style for name, style in mlp.items()},
                "head.output": Plan.vocabulary(),
            },
        )
