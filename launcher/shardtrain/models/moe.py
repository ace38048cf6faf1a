"""A mixture of experts in place of Llama's MLP, as in Mixtral (Jiang et al., 2024).

Shapes: N tokens of C channels; E experts of F features, of which each token visits K.
"""

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.core.compiling import uncompiled
from shardtrain.core.layout import even_split
from shardtrain.models.layers import swiglu


class Router(nn.Module):
    """Not a Linear, so that LoRA leaves it alone, as it does the routers of transformers' models."""

    def __init__(self, width: int, num_experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_experts, width).normal_(0, 0.02))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight)


class Experts(nn.Module):
    """It has the interface that `core.experts.expert_layers` describes."""

    is_transposed = False

    def __init__(self, width: int, mlp_width: int, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.gate_up = nn.Parameter(torch.empty(num_experts, 2 * mlp_width, width).normal_(0, 0.02))
        self.down = nn.Parameter(torch.empty(num_experts, width, mlp_width).normal_(0, 0.02))

    @uncompiled
    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        order = chosen.flatten().argsort(stable=True)
        groups = x.index_select(0, order // chosen.size(1)).split(self._counts(chosen))
        outputs = [
            F.linear(swiglu(*F.linear(tokens, gate_up).chunk(2, -1)), down)
            for tokens, gate_up, down in zip(groups, self.gate_up.unbind(), self.down.unbind(), strict=True)
        ]
        by_token = torch.cat(outputs).index_select(0, order.argsort()).view(*chosen.shape, -1)  # [N, K, C]
        return (by_token * weights[..., None]).sum(1)

    def _counts(self, chosen: torch.Tensor) -> list[int]:
        if chosen.is_meta:
            # The planner has no values, and takes the experts to be used evenly.
            return [len(even_split(chosen.numel(), self.num_experts, n)) for n in range(self.num_experts)]
        return chosen.flatten().bincount(minlength=self.num_experts).tolist()


class MoE(nn.Module):
    def __init__(self, width: int, mlp_width: int, num_experts: int, experts_per_token: int) -> None:
        super().__init__()
        self.router = Router(width, num_experts)
        self.experts = Experts(width, mlp_width, num_experts)
        self.experts_per_token = experts_per_token

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).float().softmax(-1).topk(self.experts_per_token)  # [N, K]
        weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        output: torch.Tensor = self.experts(tokens, chosen, weights)
        return output.view(x.shape)
